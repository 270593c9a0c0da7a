"""Finding the parts of a block that a fused form can stand in for.

A name only suggests a candidate. Each one is then run on known numbers in fp32, and must give what ours does.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lora.model import _fused
from lightning_lora.model._lora import LoRALinear
from lightning_lora.model._siblings import joined
from lightning_lora.model._swaps import Swap, swapped

_ROTARY = "apply_rotary_pos_emb"


def find_shortcuts(block: nn.Module) -> list[Swap]:
    return [swap for module in block.modules() if "forward" not in vars(module) for swap in _shortcuts_of(module)]


def is_gated(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("gate_proj", "up_proj", "down_proj", "act_fn"))


def _shortcuts_of(module: Any) -> Iterator[Swap]:
    name, home = type(module).__name__, sys.modules.get(type(module).__module__)
    if name.endswith("RMSNorm"):
        for offset in (0, 1):  # Gemma stores the weight less one
            if _holds(_is_rms_norm, module, offset):
                yield Swap(module, "forward", partial(_norm, module, offset))
                break
    elif is_gated(module) and isinstance(module.down_proj, LoRALinear) and _holds(_is_plain_gate, module):
        yield Swap(module, "forward", partial(_gated, module))
    elif name.endswith("Attention"):
        yield Swap(module, "forward", partial(_attending, module))
        if _holds(_is_plain_rotary, stock := getattr(home, _ROTARY, None)):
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
    with joined(*(getattr(module, name, None) for name in ("q_proj", "k_proj", "v_proj"))):
        return type(module).forward(module, *args, **kwargs)


def _rotary(stock: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs:
        query, key, cos, _ = args
        same_kind = query.dtype == key.dtype == cos.dtype and query.shape[-1] == cos.shape[-1]
        if same_kind and (query.ndim, key.ndim, cos.ndim) == (4, 4, 3) and not cos.requires_grad:
            return _fused.rotary(*args)
    return stock(*args, **kwargs)


def _is_rms_norm(module: Any, offset: int) -> bool:
    weight = module.weight.float()
    sizes = torch.tensor([1e-3, 1, 1e3])[:, None, None]  # the smallest shows up eps
    x = (_numbers(3, 2, len(weight)) * sizes).to(weight.device)
    return _same(module.forward(x), _fused.rms_norm(x, weight + offset, _eps(module)))


def _is_plain_gate(module: Any) -> bool:
    """Whether it is `down(act(gate(x)) * up(x))` in training, with no clamp, scale or dropout."""
    if isinstance(module.act_fn, nn.Module) and list(module.act_fn.parameters()):
        return False
    x, gate, up, out = _numbers(4, 1, 8, 256) * torch.logspace(-1, 4, 256)
    stand_ins = {"gate_proj": gate, "up_proj": up, "down_proj": out}
    swaps = [Swap(getattr(module, name), "forward", partial(torch.add, value)) for name, value in stand_ins.items()]
    with swapped([*swaps, *(Swap(part, "training", True) for part in module.modules())]):
        return _same(module.forward(x), out + module.act_fn(gate + x) * (up + x))


def _is_plain_rotary(stock: Callable[..., Any]) -> bool:
    arguments = (*_numbers(2, 1, 2, 3, 8), *_numbers(2, 1, 3, 8).cos())
    return all(map(_same, stock(*arguments), _fused.rotary(*arguments)))


def _holds(check: Callable[..., bool], *arguments: Any) -> bool:
    try:
        with torch.no_grad():
            return check(*arguments)
    except Exception:  # it takes other arguments or shapes, so it is something else
        return False


def _eps(module: Any) -> float:
    return module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps


def _numbers(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def _same(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-5, atol=1e-6)
