"""Before training: whether our passes give plain autograd's gradients on the device that the run uses.

It guards backends that no test has run on. Only the first blocks take part, one or more of each kind: all blocks of a
kind run the same kernels, and through all of them 16-bit rounding would grow to look like a fault.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_lora._adapters.lora import LoRALinear
from lightning_lora._adapters.tokens import token_rows
from lightning_lora._forward.batch import Row, next_tokens
from lightning_lora._forward.kernels.compiling import EAGER
from lightning_lora._forward.runner import Runner
from lightning_lora._models.experts.forward import ExpertsForward
from lightning_lora._models.experts.plain import plain_experts
from lightning_lora._models.modes import evaluating
from lightning_lora._models.nf4.quantize import base_dtype
from lightning_lora._models.patching import FunctionPatch
from lightning_lora._models.structure import adapter_layers, device_of, leaf
from lightning_lora._models.trial import Failure, attempt, trial_tokens
from lightning_lora._models.visiting import moved
from lightning_lora._objectives.chunked import token_scores
from lightning_lora._system.activity import activity
from lightning_lora._system.devices import dtype_name
from lightning_lora._system.logging import notice, quietly
from lightning_lora.errors import UserError

Gradients = dict[str, Tensor]

_LENGTHS = (9, 6)  # of the rows
_DRAWS = 4  # rounding can send a token to another expert, but a fault shows in the same tensor with any tokens
_TOLERANCE, _TOLERANCE_IN_16_BITS = 0.05, 0.25  # a GPU may multiply float32 as TF32
_NEGLIGIBLE = 0.02  # of the largest gradient of its kind


@activity("Checking the gradients")
def check_gradients(model: nn.Module, runner: Runner, device: torch.device) -> None:
    """Raises UserError if they differ. The model is left as it was, also if it is not yet on `device`."""
    first, skipped = _first_of_each_kind(runner.blocks)
    if not _trained_tensors(model, skipped):
        return
    with (
        moved(model, device, without=skipped),
        evaluating(model),
        quietly(),
        _ending_after(first, skipped),
        _without_zeros(trained := _trained_tensors(model, skipped)),
        torch.enable_grad(),
    ):
        suspects = dict.fromkeys(trained, 0.0)
        for draw in range(_DRAWS):
            wrong = _wrong_gradients(model, runner, trained, _rows(model, draw))
            suspects = {name: wrong[name] for name in suspects if name in wrong}
            if not suspects:
                return
    name = max(suspects, key=suspects.__getitem__)
    raise UserError(
        f"On {device.type} in {dtype_name(base_dtype(model))}, the gradient of {name} is {suspects[name]:.0%} away "
        f"from that of plain torch {torch.__version__}, so training would go wrong. Upgrade torch and the system, or "
        "train with another dtype or accelerator."
    )


def _wrong_gradients(
    model: nn.Module, runner: Runner, trained: Mapping[str, Tensor], rows: Sequence[Row]
) -> dict[str, float]:
    """The errors that rounding does not explain, each as a share of the plain gradient."""
    expected = attempt(_plain_gradients, model, trained, rows)
    if isinstance(expected, Failure):
        notice(f"The gradients are not checked on this device, since plain torch fails on the model: {expected.error}")
        return {}
    tolerance = _TOLERANCE if base_dtype(model) == torch.float32 else _TOLERANCE_IN_16_BITS
    head = runner.head if runner.head and runner.head.is_intact else None
    wrong: dict[str, float] = {}
    for checkpointing in (False, True):
        trial = replace(runner, head=head, compiler=EAGER, replayer=None, attention_kernels=set())
        trial.checkpointing = checkpointing
        states = trial.run(model, rows, share=trial.layout == "packed")
        scores = token_scores(states, head, next_tokens(rows, states.device))
        found = _gradients(-scores.log_probs.sum(), trained)
        wrong |= {name: error for name, error in _errors(found, expected) if error > tolerance}
    if not wrong:
        return {}
    with model.get_input_embeddings().register_forward_hook(_with_rounding_noise):  # type: ignore[operator]
        noise = dict(_errors(_plain_gradients(model, trained, rows), expected))
    return {name: error for name, error in wrong.items() if error > tolerance + 2 * noise[name]}


def _plain_gradients(model: nn.Module, trained: Mapping[str, Tensor], rows: Sequence[Row]) -> Gradients:
    with _plain_layers(model):
        return _gradients(sum(_plain_loss(model, row) for row in rows), trained)


def _with_rounding_noise(_: nn.Module, __: object, embedded: Tensor) -> Tensor:
    """How far this moves a plain gradient shows how sensitive the model is, as with very sharp attention."""
    noise = torch.randn(embedded.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(embedded)
    return embedded + embedded * noise * torch.finfo(embedded.dtype).eps


def _errors(found: Gradients, expected: Gradients) -> Iterator[tuple[str, float]]:
    sizes = {name: float(gradient.norm()) for name, gradient in expected.items()}
    if not all(map(math.isfinite, sizes.values())):  # an overflow in fp16 shows nothing
        return
    largest: dict[str, float] = {}
    for name, size in sizes.items():
        largest[_kind(name)] = max(size, largest.get(_kind(name), 0.0))
    for name, gradient in expected.items():
        if size := max(sizes[name], _NEGLIGIBLE * largest[_kind(name)]):
            yield name, float((found[name] - gradient).norm().nan_to_num(torch.inf)) / size


def _kind(name: str) -> str:
    return leaf(name.removesuffix(".weight"))


def _gradients(loss: Tensor | int, trained: Mapping[str, Tensor]) -> Gradients:
    """On the host, so that the device has no part in comparing them."""
    if not (isinstance(loss, Tensor) and loss.requires_grad):
        return {name: torch.zeros(tensor.shape) for name, tensor in trained.items()}
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return {name: gradient.cpu() for name, gradient in zip(trained, gradients, strict=True)}


def _plain_loss(model: nn.Module, row: Row) -> Tensor:
    ids = torch.from_numpy(row.ids).to(device_of(model))
    logits = model(input_ids=ids[None], use_cache=False, return_dict=True).logits
    return F.cross_entropy(logits[0, :-1].float(), ids[1:], reduction="sum")


def _rows(model: nn.Module, draw: int) -> list[Row]:
    """They begin with the same two tokens."""
    rows = np.split(trial_tokens(model, sum(_LENGTHS), seed=draw), [_LENGTHS[0]])
    rows[1][:2] = rows[0][:2]
    return [Row(ids, ids) for ids in rows]


def _first_of_each_kind(blocks: Sequence[nn.Module]) -> tuple[Sequence[nn.Module], Sequence[nn.Module]]:
    """The blocks up to the last that is of a new kind, and the rest. Two show what one passes back to another."""
    kinds = [frozenset(map(type, block.modules())) for block in blocks]
    count = max([2, *(kinds.index(kind) + 1 for kind in set(kinds))])
    return blocks[:count], blocks[count:]


def _trained_tensors(model: nn.Module, skipped: Sequence[nn.Module]) -> dict[str, Tensor]:
    idle = {part for block in skipped for part in block.modules()}
    tensors: dict[str, Tensor] = {f"{path}.rows": rows.values for path, rows in token_rows(model).items()}
    for path, layer in adapter_layers(model).items():
        if layer not in idle:
            tensors |= {f"{path}.{name}": tensor for name, tensor in layer.tensors().items()}
    return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}


@contextmanager
def _ending_after(first: Sequence[nn.Module], skipped: Sequence[nn.Module]) -> Iterator[None]:
    """Each skipped block repeats the output of the last one that runs, in whatever form the model wants it."""
    outputs: list[object] = [None]

    def keep(_: nn.Module, __: object, output: object) -> None:
        outputs[0] = output

    with ExitStack() as undo:
        for block in skipped:
            undo.enter_context(FunctionPatch(block, lambda *_, **__: outputs[0]))
        if skipped:
            undo.enter_context(first[-1].register_forward_hook(keep))
        yield


@contextmanager
def _without_zeros(trained: Mapping[str, Tensor]) -> Iterator[None]:
    """B starts at zero, where A gets no gradient."""
    generator = torch.Generator().manual_seed(0)
    zeros = [tensor.detach() for tensor in trained.values() if not tensor.detach().any()]
    try:
        for tensor in zeros:
            tensor.copy_(0.01 * torch.randn(tensor.shape, generator=generator, device="cpu"))
        yield
    finally:
        for tensor in zeros:
            tensor.zero_()


@contextmanager
def _plain_layers(model: nn.Module) -> Iterator[None]:
    """A LoRA layer takes no shortcut around a base layer that has a `forward` of its own."""
    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, LoRALinear):
                undo.enter_context(FunctionPatch(module.base_layer, module.base_layer.forward))
            elif isinstance(getattr(module.forward, "own_forward", module.forward), ExpertsForward):
                undo.enter_context(FunctionPatch(module, partial(plain_experts, module)))
        yield
