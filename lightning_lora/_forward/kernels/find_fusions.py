"""Finding the parts of a block that a fused form can stand in for.

A name only suggests a candidate. Each one is then run on known numbers in fp32, and must give what ours does.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lora._adapters.lora import LoRALinear
from lightning_lora._forward.kernels import norm as _fused
from lightning_lora._forward.kernels.fused_lora import joined
from lightning_lora._forward.kernels.patching import Swap, swapped
from lightning_lora._system.logging import notice

_ROTARY = "apply_rotary_pos_emb"
_QKV = ("q_proj", "k_proj", "v_proj")


def find_shortcuts(block: nn.Module, failures: set[str] | None = None) -> list[Swap]:
    """A check that fails to run is told to the user, once for all the blocks that share `failures`."""
    holds = partial(_holds, next(block.parameters()).device, set() if failures is None else failures)
    return [swap for module in block.modules() if _may_replace(module) for swap in _shortcuts_of(module, holds)]


def fused_forms(swaps: Iterable[Swap]) -> list[str]:
    """The names of the forms among `swaps`."""
    names = {_norm: "rms_norm", _gated: "gated_mlp", _rotary: "rotary", _attending: "qkv"}
    return sorted({names[swap.value.func] for swap in swaps})


def is_gated(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("gate_proj", "up_proj", "down_proj", "act_fn"))


def _may_replace(module: nn.Module) -> bool:
    """A `forward` of its own may be a hook that must run. On a norm, a method is one of transformers' hub kernels."""
    own = vars(module).get("forward")
    return own is None or (inspect.ismethod(own) and type(module).__name__.endswith("RMSNorm"))


def _shortcuts_of(module: Any, holds: Callable[..., bool]) -> Iterator[Swap]:
    name, home = type(module).__name__, sys.modules.get(type(module).__module__)
    if name.endswith("RMSNorm") and _has_weight_and_eps(module) and _takes(module.forward, 1):
        for offset in (0, 1):  # Gemma stores the weight less one
            if holds(_is_rms_norm, module, offset):
                yield Swap(module, "forward", partial(_norm, module, offset))
                break
    elif is_gated(module) and isinstance(module.down_proj, LoRALinear) and _takes(module.forward, 1):
        if holds(_is_plain_gate, module):
            yield Swap(module, "forward", partial(_gated, module))
    elif name.endswith("Attention"):
        if sum(isinstance(getattr(module, part, None), LoRALinear) for part in _QKV) > 1:
            yield Swap(module, "forward", partial(_attending, module))
        stock = getattr(home, _ROTARY, None)
        if stock is not None and _takes_query_and_key(stock) and holds(_is_plain_rotary, stock):
            yield Swap(type(module).__module__, _ROTARY, partial(_rotary, stock))


def _norm(module: Any, offset: int, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if (
        args
        or kwargs
        or module.weight.requires_grad
        or (module.weight.dtype, module.weight.shape) != (x.dtype, x.shape[-1:])
    ):
        return type(module).forward(module, x, *args, **kwargs)
    return _fused.rms_norm(x, module.weight.float() + offset if offset else module.weight, _eps(module))


def _gated(module: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs:
        return type(module).forward(module, x, *args, **kwargs)
    with joined(module.gate_proj, module.up_proj):
        gate, up = module.gate_proj(x), module.up_proj(x)
    return module.down_proj(up, gate=gate, activation=module.act_fn)


def _attending(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    with joined(*(getattr(module, name, None) for name in _QKV)):
        return type(module).forward(module, *args, **kwargs)


def _rotary(stock: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs:
        query, key, cos, _ = args
        same_kind = query.dtype == key.dtype == cos.dtype and query.shape[-1] == cos.shape[-1]
        if same_kind and (query.ndim, key.ndim, cos.ndim) == (4, 4, 3) and not cos.requires_grad:
            return _fused.rotary(*args)
    return stock(*args, **kwargs)


def _has_weight_and_eps(norm: nn.Module) -> bool:
    has_eps = hasattr(norm, "variance_epsilon") or hasattr(norm, "eps")
    return has_eps and isinstance(weight := getattr(norm, "weight", None), Tensor) and weight.ndim == 1


def _takes(function: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def _takes_query_and_key(rotary: Callable[..., object]) -> bool:
    """Some models rotate one tensor at a time."""
    rotary = rotary.forward if isinstance(rotary, nn.Module) else rotary  # as transformers wraps it for its kernels
    return _takes(rotary, 4) and list(inspect.signature(rotary).parameters)[2:4] == ["cos", "sin"]


def _is_rms_norm(module: Any, offset: int) -> bool:
    weight = module.weight.float()
    sizes = torch.tensor([1e-3, 1, 1e3])[:, None, None]  # the smallest shows up eps
    x = _numbers(3, 2, len(weight)) * sizes
    return _same(module.forward(x), _fused.rms_norm(x, weight + offset, _eps(module)))


def _is_plain_gate(module: Any) -> bool:
    """Whether it is `down(act(gate(x)) * up(x))` in training, with no clamp, scale or dropout."""
    if any(not name.startswith(("gate_proj.", "up_proj.", "down_proj.")) for name, _ in module.named_parameters()):
        return False
    x, gate, up, out = _numbers(4, 1, 8, 256) * 10 ** torch.linspace(-1, 4, 256)
    stand_ins = {"gate_proj": gate, "up_proj": up, "down_proj": out}
    swaps = [Swap(getattr(module, name), "forward", partial(torch.add, value)) for name, value in stand_ins.items()]
    with swapped([*swaps, *(Swap(part, "training", True) for part in module.modules())]):
        return _same(module.forward(x), out + module.act_fn(gate + x) * (up + x))


def _is_plain_rotary(stock: Callable[..., Any]) -> bool:
    arguments = (*_numbers(2, 1, 2, 3, 8), *_numbers(2, 1, 3, 8).cos())
    return all(map(_same, stock(*arguments), _fused.rotary(*arguments)))


def _holds(device: torch.device, failures: set[str], check: Callable[..., bool], part: object, *rest: int) -> bool:
    """The checks make their numbers on the default device, which is set here to the block's."""
    try:
        with torch.no_grad(), device:
            return check(part, *rest)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model's own code can fail in any way
        name = getattr(part, "__name__", type(part).__name__)
        if name not in failures:
            failures.add(name)
            notice(f"{name} runs unfused, which is slower and takes more memory, since its check failed: {error!r}")
        return False


def _eps(module: Any) -> float:
    return module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps


def _numbers(*shape: int) -> Tensor:
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return drawn.to(torch.get_default_device())


def _same(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-5, atol=1e-6)
