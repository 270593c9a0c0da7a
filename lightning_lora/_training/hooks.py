"""The three hooks of a module that no callback can stand in for. A subclass may override them without `super()`."""

from collections.abc import Callable
from functools import partial

from lightning import LightningModule

_HOOKS = ("configure_model", "on_save_checkpoint", "on_load_checkpoint")


class Overrides:
    """Has our part of a hook run after an override that has not called it."""

    def __init__(self, module: LightningModule, base: type[LightningModule]) -> None:
        self._has_run: set[str] = set()
        for name in _HOOKS:
            override, ours = getattr(type(module), name), getattr(base, name)
            if override is not ours:
                setattr(module, name, partial(self._run_both, module, override, ours))

    def note(self, hook: str) -> None:
        self._has_run.add(hook)

    def _run_both(
        self, module: LightningModule, override: Callable[..., None], ours: Callable[..., None], *args: object
    ) -> None:
        self._has_run.discard(ours.__name__)
        override(module, *args)
        if ours.__name__ not in self._has_run:
            ours(module, *args)
