"""Linear layers whose weight the model's own code reads, as in `self.dt_proj.weight @ x`.

Such a read passes an adapter by, and would see NF4's packed bytes. It may sit in a branch that only one device or only
training takes, and must be known before any weights load, so it is found in the bytecode and not by a trial run.
"""

import dis
import inspect
from functools import cache
from typing import NamedTuple

from torch import nn

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class WeightReads(NamedTuple):
    """Layers by their attribute's name."""

    read: frozenset[str]  # whose weight is read somewhere
    called: frozenset[str]  # that are called, or passed on, somewhere
    dtype_read: frozenset[str]  # whose weight's dtype is read, as a rule to cast something to it

    @property
    def never_called(self) -> frozenset[str]:
        return self.read - self.called


def weight_reads(model: nn.Module) -> WeightReads:
    classes = {kind for module in model.modules() for kind in type(module).__mro__}
    found = [_scan(kind) for kind in classes if not kind.__module__.startswith(("torch.", "lightning_lora."))]
    return WeightReads(*(frozenset(name for reads in found for name in reads[part]) for part in range(3)))


@cache
def _scan(kind: type) -> WeightReads:
    read, called, dtype_read = set(), set(), set()
    for name, method in vars(kind).items():
        if not inspect.isfunction(method) or "init" in name:
            continue
        steps = dis.get_instructions(inspect.unwrap(method))
        loads = [step.argval if step.opname in _ATTRIBUTE_LOADS else None for step in steps]
        for layer, attribute, following in zip(loads, loads[1:], [*loads[2:], None], strict=False):
            if layer and attribute == "weight":
                read.add(layer)
                dtype_read.update([layer] if following == "dtype" else [])
            elif layer and attribute != "bias":
                called.add(layer)
    return WeightReads(frozenset(read), frozenset(called), frozenset(dtype_read))
