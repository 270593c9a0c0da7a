"""Each private name of torch that we use still does what we need."""

import torch
from torch import nn

from lightning_lora._system.torch_internals import global_hooks, hooks_of, mark_static, members_of


def test_the_tables_show_hooks_that_come_later():
    layer, hooks = nn.Linear(2, 2), torch.nn.modules.module
    own, everyones = hooks_of(layer), global_hooks()
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        with getattr(layer, f"register_{kind}_hook")(print):
            assert [hook for table in own for hook in table.values()] == [print]
        with getattr(hooks, f"register_module_{kind}_hook")(print):
            assert [hook for table in everyones for hook in table.values()] == [print]


def test_the_tables_show_members_that_come_later():
    module = nn.Module()
    tables = members_of(module)
    module.weight, module.mean, module.child = nn.Parameter(torch.ones(1)), nn.Buffer(torch.ones(1)), nn.ReLU()
    assert [name for table in tables for name in table] == ["weight", "mean", "child"]


def test_a_static_size_is_a_constant_to_the_compiler():
    kinds = []

    def backend(graph, _):
        kinds.extend(
            type(size) for size in next(iter(graph.graph.find_nodes(op="call_method"))).meta["example_value"].shape
        )
        return graph

    mark_static(tensor := torch.ones(5, 7), [1])
    torch.compile(lambda x: x.sin(), dynamic=True, backend=backend)(tensor)
    assert kinds == [torch.SymInt, int]
