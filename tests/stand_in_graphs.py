"""CUDA graphs and variable-length attention, on the CPU."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_lora._forward.kernels import varlen
from lightning_lora._system import cuda_graphs


class Graph(TorchDispatchMode):
    """As on a GPU, a replay runs no Python and uses the recorded tensors' memory, and the host can read no result."""

    def __init__(self, faulty):
        super().__init__()
        self.operations, self.faulty = [], faulty

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "item", "is_nonzero"):
            raise RuntimeError("called a synchronizing operation")
        result = func(*args, **kwargs or {})
        if torch.Tag.inplace_view not in func.tags:
            self.operations.append((func, args, kwargs or {}, result))
        return result

    @torch.inference_mode()
    def replay(self):
        for func, args, kwargs, result in self.operations:
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new * 2 if self.faulty and new.is_floating_point() else new)


def attend(query, key, value, spans, scaling, window):
    def rows_and_distances_from_the_end(ends, count, most):
        tokens = torch.arange(count)
        rows = torch.bucketize(tokens, ends[1:], right=True)
        return rows, ends[rows + 1] - tokens, ends.diff().max() <= most

    query_rows, query_places, queries_fit = rows_and_distances_from_the_end(spans.query_ends, len(query), spans[2])
    key_rows, key_places, keys_fit = rows_and_distances_from_the_end(spans.key_ends, len(key), spans[3])
    back = key_places - query_places[:, None]
    seen = (key_rows == query_rows[:, None]) & (back >= 0) & (back < (window or len(key))) & queries_fit & keys_fit
    query, key, value = (x.nan_to_num().transpose(0, 1)[None] for x in (query, key, value))  # or NaN would cross rows
    return F.scaled_dot_product_attention(query, key, value, seen, scale=scaling, enable_gqa=True)[0].transpose(0, 1)


def turn_on(monkeypatch, faulty=False):
    counts = Counter()

    class Pool:
        def __init__(self, device):
            self.reserve = lambda size: None

        def record(self, run, may_wait=True):
            counts["recorded"] += 1
            with Graph(faulty) as graph:
                run()
            return lambda: counts.update(["replayed"]) or graph.replay()

    monkeypatch.setattr(cuda_graphs, "has_graphs", lambda _: True)
    monkeypatch.setattr(cuda_graphs, "GraphPool", Pool)
    monkeypatch.setattr(varlen, "is_usable", lambda *_: True)
    monkeypatch.setattr(varlen, "attend", attend)
    return counts
