"""Whether a model would still do what it did, so that a recording of its kernels may stand in for its code."""

import operator
from collections.abc import Mapping
from itertools import chain

from torch import nn

from lightning_lora._system.torch_internals import Hooks, global_hooks, hooks_of, members_of

# Their layers and hooks only compute tensors. Anyone else's may count, log, or read a schedule.
_KNOWN_LAYERS = ("torch.", "transformers.", "lightning_lora.")
_KNOWN_HOOKS = ("transformers.", "lightning_lora._adapters.")


class Snapshot:
    """Of every layer's attributes, members and hooks, and of where its tensors are. Their values may change."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        hooks = _hook_tables(modules)
        members = chain.from_iterable(map(members_of, modules))
        self._tables: list[Mapping[str, object] | Mapping[int, object]] = [*map(vars, modules), *members, *hooks]
        self._tensors = [*model.parameters(), *model.buffers()]
        self._objects = self._current_objects()
        self._places = self._current_places()

    def still_holds(self) -> bool:
        objects = self._current_objects()
        if len(objects) != len(self._objects) or not all(map(operator.is_, objects, self._objects)):
            return False
        return self._current_places() == self._places

    def _current_objects(self) -> list[object]:
        return [value for table in self._tables if table for value in table.values()]

    def _current_places(self) -> list[tuple[int, bool]]:
        return [(tensor.data_ptr(), tensor.requires_grad) for tensor in self._tensors]


def runs_only_known_code(model: nn.Module) -> bool:
    modules = list(model.modules())
    hooks = [hook for table in _hook_tables(modules) for hook in table.values()]
    return all(_home(hook).startswith(_KNOWN_HOOKS) for hook in hooks) and all(map(_is_known, modules))


def _hook_tables(modules: list[nn.Module]) -> list[Hooks]:
    return [*global_hooks(), *chain.from_iterable(map(hooks_of, modules))]


def _is_known(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    while _home(forward).startswith("lightning_lora.") and hasattr(forward, "own_forward"):
        forward = forward.own_forward  # type: ignore[union-attr]
    return forward is None and _home(type(module).forward).startswith(_KNOWN_LAYERS)


def _home(function: object) -> str:
    return getattr(function, "__module__", None) or ""
