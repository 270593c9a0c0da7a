"""Changing what one instance of a module does. No class or global of another library is touched."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


class Patch(ABC):
    """Takes the place of `module.forward`, for good with `install`, or for the length of a `with` block.

    Hooks on the module still run.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.own_forward: Callable[..., Any] | None = vars(module).get("forward")  # None for that of its class

    @abstractmethod
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def stock(self, /, *args: Any, **kwargs: Any) -> Any:
        """What the module does without this patch."""
        if self.own_forward is not None:
            return self.own_forward(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def install(self) -> None:
        vars(self.module)["forward"] = self

    def remove(self) -> None:
        del vars(self.module)["forward"]
        if self.own_forward is not None:
            vars(self.module)["forward"] = self.own_forward

    def __enter__(self) -> None:
        self.install()

    def __exit__(self, *_: object) -> None:
        self.remove()


class FunctionPatch(Patch):
    """Runs a function in the module's place."""

    def __init__(self, module: nn.Module, function: Callable[..., object]) -> None:
        super().__init__(module)
        self.function = function

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self.function(*args, **kwargs)


def remove_patches(model: nn.Module, kinds: type[Patch] | tuple[type[Patch], ...]) -> None:
    for module in model.modules():
        while isinstance(patch := vars(module).get("forward"), kinds):
            patch.remove()


@contextmanager
def attributes_set(target: object, **values: object) -> Iterator[None]:
    with ExitStack() as undo:
        for name, value in values.items():
            if hasattr(target, name):
                undo.callback(setattr, target, name, getattr(target, name))
            else:
                undo.callback(delattr, target, name)
            setattr(target, name, value)
        yield
