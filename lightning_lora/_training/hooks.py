"""Lightning's hooks are empty by default, so a subclass seldom calls `super()` in one. Ours must still run."""

from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import TypeAlias, TypeVar, cast

from lightning import LightningModule

Hook: TypeAlias = Callable[..., object]
_Hook = TypeVar("_Hook", bound=Hook)
_WRAP = "wrap_override"  # an attribute of our hooks, and of overrides that are wrapped already


def always(hook: _Hook) -> _Hook:
    """The hook runs once: where an override calls it, or else after the override."""
    key = hook.__name__

    @wraps(hook)
    def counted(module: LightningModule, /, *args: object, **kwargs: object) -> object:
        _calls(module)[key] += 1
        return hook(module, *args, **kwargs)

    def wrap(override: Hook) -> Hook:
        def then_ours(module: LightningModule, /, *args: object, **kwargs: object) -> object:
            before = _calls(module)[key]
            result = override(module, *args, **kwargs)
            if _calls(module)[key] == before:
                counted(module, *args, **kwargs)
            return result

        return then_ours

    vars(counted)[_WRAP] = wrap
    return cast(_Hook, counted)


def around(outer: Hook) -> Callable[[_Hook], _Hook]:
    """`outer(module, hook, *args)` is called in place of the hook or of its override, and calls that itself."""

    def wrap(hook: Hook) -> Hook:
        def inside_ours(module: LightningModule, /, *args: object, **kwargs: object) -> object:
            running = _calls(module)
            if running[outer.__name__]:  # an override has called `super()`
                return hook(module, *args, **kwargs)
            running[outer.__name__] = 1
            try:
                return outer(module, hook, *args, **kwargs)
            finally:
                running[outer.__name__] = 0

        return inside_ours

    def decorate(hook: _Hook) -> _Hook:
        return cast(_Hook, _wrapped(hook, wrap))

    return decorate


def keep_hooks(subclass: type[LightningModule], base: type[LightningModule]) -> None:
    """Wrap the overrides of those hooks of `base` that are marked `always` or `around`."""
    for name, hook in vars(base).items():
        if (wrap := getattr(hook, _WRAP, None)) and not hasattr(override := getattr(subclass, name), _WRAP):
            setattr(subclass, name, _wrapped(override, wrap))


def _wrapped(hook: Hook, wrap: Callable[[Hook], Hook]) -> Hook:
    wrapper = wraps(hook)(wrap(hook))
    vars(wrapper)[_WRAP] = wrap
    return wrapper


def _calls(module: LightningModule) -> Counter[str]:
    return vars(module).setdefault("_hook_calls", Counter())
