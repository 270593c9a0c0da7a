"""Finding the parts of a block that a fused form can replace.

A name only suggests a candidate. Each one is then run on known numbers in fp32, and must give what ours does.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from lightning_lora._adapters.dora import DoRALinear
from lightning_lora._adapters.lora import LoRALinear
from lightning_lora._forward.kernels.experts import FusedExperts
from lightning_lora._forward.kernels.fused_lora import GATED_PARTS, FusedGatedMLP, SharedInput, is_gated
from lightning_lora._forward.kernels.gate import KINDS, gated
from lightning_lora._forward.kernels.norm import FusedNorm, rms_norm
from lightning_lora._forward.kernels.passes import PassPatch
from lightning_lora._forward.kernels.rope import FusedRotary, rotary
from lightning_lora._models.experts.forward import ExpertsForward
from lightning_lora._models.experts.weights import is_fused_experts
from lightning_lora._models.patching import FunctionPatch, attributes_set
from lightning_lora._models.trial import Failure, attempt
from lightning_lora._system.logging import notice
from lightning_lora._system.transformers_internals import stock_rotary

_FUSABLE = (LoRALinear, DoRALinear)


def find_fusions(block: nn.Module, failures: set[str] | None = None) -> list[PassPatch]:
    """A check that fails to run is reported, once for all the blocks that share `failures`."""
    passes = partial(_passes, next(block.parameters()).device, set() if failures is None else failures)
    return [patch for module in block.modules() if _may_patch(module) for patch in _fusions_of(module, passes)]


def _may_patch(module: nn.Module) -> bool:
    """A `forward` of its own may be a hook that must run. On a norm, a method is one of transformers' hub kernels."""
    own = vars(module).get("forward")
    return (
        own is None
        or isinstance(own, ExpertsForward)
        or (inspect.ismethod(own) and type(module).__name__.endswith("RMSNorm"))
    )


def _fusions_of(module: nn.Module, passes: Callable[..., bool]) -> Iterator[PassPatch]:
    kind = type(module).__name__
    if kind.endswith("RMSNorm") and _accepts(module.forward, 1):
        weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if isinstance(weight, Tensor) and weight.ndim == 1 and eps is not None:
            offset = next((offset for offset in (0, 1) if passes(_is_rms_norm, module, weight, offset, eps)), None)
            if offset is not None:
                yield FusedNorm(module, offset, eps)
    elif is_fused_experts(module):
        yield FusedExperts(module)
    elif is_gated(module) and type(module.down_proj) in _FUSABLE and _accepts(module.forward, 1):
        if passes(_is_plain_gate, module):
            yield FusedGatedMLP(module, next((kind for kind in KINDS if passes(_activates_as, module, kind)), None))
            yield from _shared_input(module, ("gate_proj", "up_proj"), "gated_mlp")
    elif kind.endswith("Attention"):
        yield from _shared_input(module, ("q_proj", "k_proj", "v_proj"), "qkv")
        stock = stock_rotary(type(module))
        if stock is not None and _rotates_query_and_key(stock) and passes(_is_plain_rotary, stock):
            yield FusedRotary(module)


def _shared_input(parent: nn.Module, names: Sequence[str], fusion: str) -> list[PassPatch]:
    children = (getattr(parent, name, None) for name in names)
    layers = [
        child for child in children if isinstance(child, LoRALinear) and type(child) in _FUSABLE and _may_patch(child)
    ]
    if len(layers) < 2 or len({layer.in_features for layer in layers}) > 1:
        return []
    return [SharedInput(layer, layers, fusion) for layer in layers]


def _accepts(function: Callable[..., object], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    return True


def _rotates_query_and_key(stock: Callable[..., object]) -> bool:
    """Some models rotate one tensor at a time."""
    function = stock.forward if isinstance(stock, nn.Module) else stock  # as transformers wraps it for its kernels
    return _accepts(function, 4) and list(inspect.signature(function).parameters)[2:4] == ["cos", "sin"]


def _is_rms_norm(module: nn.Module, weight: Tensor, offset: int, eps: float) -> bool:
    sizes = torch.tensor([1e-3, 1, 1e3])[:, None, None]  # the smallest reveals eps
    x = _random(3, 2, len(weight)) * sizes
    return _same(module.forward(x), rms_norm(x, weight, offset, eps)[0])


def _is_plain_gate(module: nn.Module) -> bool:
    """Whether it is `down(act(gate(x)) * up(x))` in training, with no clamp, scale or dropout."""
    *projections, act_fn = (getattr(module, name) for name in GATED_PARTS)
    if set(module.parameters()) != {parameter for layer in projections for parameter in layer.parameters()}:
        return False
    x, gate, up, down = _random(4, 1, 8, 256) * 10 ** torch.linspace(-1, 4, 256)
    with ExitStack() as undo:
        for layer, value in zip(projections, (gate, up, down), strict=True):
            undo.enter_context(FunctionPatch(layer, partial(torch.add, value)))
        for part in module.modules():
            undo.enter_context(attributes_set(part, training=True))
        return _same(module.forward(x), down + act_fn(gate + x) * (up + x))


def _activates_as(module: nn.Module, kind: str) -> bool:
    gate = _random(8, 256) * 10 ** torch.linspace(-1, 2, 256)
    return _same(gated(gate, torch.ones_like(gate), kind), module.act_fn(gate))  # type: ignore[operator]


def _is_plain_rotary(stock: Callable[..., tuple[Tensor, Tensor]]) -> bool:
    arguments = (*_random(2, 1, 2, 3, 8), *_random(2, 1, 3, 8).cos())
    try:
        expected = stock(*arguments)
    except RuntimeError:
        stock(*arguments[:2], *(table[..., :4] for table in arguments[2:]))  # gpt-oss takes tables of half the width
        return False
    return all(map(_same, expected, rotary(*arguments)))


def _passes(device: torch.device, failures: set[str], check: Callable[..., bool], part: object, *rest: object) -> bool:
    """The checks make their numbers on the default device, which is set here to the block's."""
    with torch.no_grad(), device:
        result = attempt(check, part, *rest)
    if not isinstance(result, Failure):
        return result
    name = getattr(part, "__name__", type(part).__name__)
    if name not in failures:
        failures.add(name)
        notice(f"{name} runs unfused, which is slower and takes more memory, since its check failed: {result.error}")
    return False


def _random(*shape: int) -> Tensor:
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return drawn.to(torch.get_default_device())


def _same(found: Tensor, expected: Tensor) -> bool:
    """Value by value. The inputs span many orders of magnitude, and a norm would show only the largest."""
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-5, atol=1e-6)
