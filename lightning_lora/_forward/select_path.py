"""Choosing the fastest path on which a model is still exact, by running it on a few tokens."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lightning_lora._forward.batch import Row
from lightning_lora._forward.kernels import attention
from lightning_lora._forward.kernels.find_fusions import find_fusions
from lightning_lora._forward.kernels.mixers import MIXER_PATCHES, mixer_patches
from lightning_lora._forward.kernels.passes import PassPatch
from lightning_lora._forward.kernels.positions import (
    DynamicRopePatch,
    TemperaturePatch,
    is_dynamic_rope,
    tunes_temperature,
)
from lightning_lora._forward.kernels.tiling import checked_tiled
from lightning_lora._forward.lm_head import HeadPatch, LMHead, identify_head
from lightning_lora._forward.runner import BlockPatch, Runner
from lightning_lora._models.modes import UpcastMode, evaluating
from lightning_lora._models.nf4.quantize import base_dtype
from lightning_lora._models.patching import attributes_set, remove_patches
from lightning_lora._models.structure import blocks, device_of, output_head, text_decoder
from lightning_lora._models.traits import ModelTraits, find_mixers
from lightning_lora._models.trial import Failure, agree, attempt, has_exact_float32, trial_tokens
from lightning_lora._models.visiting import block_by_block, moved
from lightning_lora._system.activity import activity
from lightning_lora._system.logging import quietly
from lightning_lora.errors import UserError

_LENGTH = 6
_SAME_SHAPES_TOLERANCE = 1e-4
_OF_ROUTING = re.compile("expert|moe|router")


@activity("Checking the model's fast path")
def select_path(model: PreTrainedModel, device: torch.device | None = None) -> Runner:
    """Installs the attention function and the patches that the path needs.

    The trials run on `device`, if the model is yet to be moved there.
    """
    remove_patches(model, PassPatch)  # a teacher may have been through this before
    stack = list(blocks(text_decoder(model)).values())
    stock_attention = ModelTraits(model).stock_attention
    with block_by_block(model, stack, device or device_of(model)), evaluating(model), quietly(), _trial_settings(model):
        model.set_attn_implementation(stock_attention)
        reference = _Reference(model)
        runner = _patch_blocks(model, stack, reference.runner)

        why = why_never_packed(model)
        if why is None:
            packed = _patch_for_packing(runner)
            why = reference.why_not(packed)
            if why is None:
                why = None if runner.head else "its LM head is not a plain frozen linear layer"
                has_attention = bool(packed.attention_kernels)
                return replace(packed, slower_because=why, has_attention=has_attention, attention_kernels=set())
            remove_patches(model, (*MIXER_PATCHES, TemperaturePatch))

        model.set_attn_implementation(stock_attention)
        padded = replace(runner, layout="padded", slower_because=why)
        if reference.why_not(padded) is None:
            return padded
        return replace(runner, slower_because=why)


def why_never_packed(model: PreTrainedModel) -> str | None:
    """What rules packing out before any trial, so that it needs no weights."""
    traits = ModelTraits(model)
    # Where a model has no SDPA form, its own attention may do more than it passes on to ours. Sinks are passed on.
    if traits.is_eager_only and not traits.has_sinks and (traits.has_attention_layers or not traits.has_mixers):
        return "it has no standard attention"
    if traits.length_setting:
        return f"it sets {traits.length_setting}"
    return None


@contextmanager
def _trial_settings(model: PreTrainedModel) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in filter(tunes_temperature, model.modules()):  # or it would show only after thousands of tokens
            undo.enter_context(attributes_set(layer, floor_scale=2, attn_scale=4.0))
        config = model.config.get_text_config()
        if getattr(config, "output_router_logits", False):  # the hooks that collect them cannot be pickled
            undo.enter_context(attributes_set(config, output_router_logits=False))
        yield


def _patch_for_packing(runner: Runner) -> Runner:
    mixers = [mixer for block in runner.blocks for mixer in find_mixers(block)]
    tuned = [layer for block in runner.blocks for layer in block.modules() if tunes_temperature(layer)]
    patches = [*(patch for mixer in mixers for patch in mixer_patches(mixer)), *map(TemperaturePatch, tuned)]
    for patch in patches:
        patch.install()
    return replace(runner, layout="packed", patches=[*runner.patches, *patches], has_mixers=bool(mixers))


def _patch_blocks(model: PreTrainedModel, stack: list[nn.Module], runner: Runner) -> Runner:
    device = device_of(model)
    failures: set[str] = set()
    fusions = []
    for index, block in enumerate(stack):
        with moved(block, device):
            found = find_fusions(block, failures)
        for fusion in found:
            fusion.install()
            fusions.append(fusion)
        BlockPatch(block, index).install()
    ropes = [DynamicRopePatch(rope) for rope in text_decoder(model).modules() if is_dynamic_rope(rope)]
    for rope in ropes:
        rope.install()
    mlps, fused = checked_tiled(stack, base_dtype(model), device), sorted({fusion.name for fusion in fusions})
    return replace(runner, blocks=stack, mlps=mlps, fused=fused, patches=[*fusions, *ropes])


class _Reference:
    """The stock model's result on one row, which each faster path must reproduce beside another row."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.device = device_of(model)
        self.traits = ModelTraits(model)
        dtype = base_dtype(model)
        ids = trial_tokens(model, 2 * _LENGTH + 3)
        self.row = Row(ids[:_LENGTH], ids[:_LENGTH])
        self.other = Row(ids[_LENGTH:], ids[_LENGTH:])
        self.arithmetic: Callable[[], AbstractContextManager[object]] = nullcontext
        self.tolerance = _tolerance(model)
        alone_above = min(self.traits.longrope_limit, self.traits.dynamic_rope_limit)
        try:
            self.runner = Runner("rows", self._find_head(), alone_above)
            self.expected = self._last_row(self.runner, [self.row])
            if dtype != torch.float32:
                self._run_a_chunk()
        except RuntimeError as error:
            if dtype == torch.float32 or "type" not in str(error):  # torch has no class for an unsupported dtype
                raise
            raise UserError(f"The model does not run in {dtype}: {error}. Set dtype to float32.") from error
        if not self.expected.isfinite().all():
            raise UserError(f"The model's output is not finite in {dtype}. Try dtype bfloat16 or float32.")
        if dtype != torch.float32:
            self._upcast()
        if not self._is_causal():
            raise UserError(f"{type(model).__name__} lets a token see later ones, so it is not a causal model.")

    def _is_causal(self) -> bool:
        """Both passes have the same shapes, and so round alike, unless a router sends the last token elsewhere."""
        is_routed = any(_OF_ROUTING.search(name) for name, _ in self.model.named_parameters())
        tolerance = self.tolerance if is_routed else min(self.tolerance, _SAME_SHAPES_TOLERANCE)
        changed_end = np.append(self.row.ids[:-1], self.other.ids[0])
        return agree(self._last_row(self.runner, [Row(changed_end, changed_end)]), self.expected, tolerance)

    def why_not(self, runner: Runner) -> str | None:
        if runner.layout == "packed":
            found = attempt(self._packed_after_nan, runner)
        else:
            found = attempt(self._last_row, runner, [self.other, self.row])
        if isinstance(found, Failure):
            return found.reason(f"a {runner.layout} pass")
        if found.isnan().any():
            return "it mixes tokens outside standard attention"
        if not agree(found, self.expected, self.tolerance):
            return "its result depends on a row's place in the batch"
        return None

    def _packed_after_nan(self, runner: Runner) -> Tensor:
        """The other row is NaN, which spreads along every path between rows, however faint."""

        def poison(_: nn.Module, __: object, embedded: Tensor) -> Tensor:
            return embedded.index_fill(1, torch.arange(len(self.other.ids), device=embedded.device), torch.nan)

        if self.traits.is_eager_only:
            self.model.set_attn_implementation(attention.EAGER_NAME)
            self._last_row(self.runner, [self.row])  # outside a packed pass, it must find the model's own attention
        else:
            self.model.set_attn_implementation(attention.NAME)
        with self.model.get_input_embeddings().register_forward_hook(poison):
            return self._last_row(runner, [self.other, self.row])

    def _last_row(self, runner: Runner, rows: list[Row]) -> Tensor:
        with self.arithmetic():
            return runner.run(self.model, rows, share=False)[1 - _LENGTH :].float()

    def _run_a_chunk(self) -> None:
        """xLSTM has other code for rows of a chunk or more, which fails in 16 bits."""
        length = getattr(self.model.config.get_text_config(), "chunk_size", None)
        if isinstance(length, int) and why_never_packed(self.model):
            ids = trial_tokens(self.model, length + 1)
            self._last_row(self.runner, [Row(ids, ids)])

    def _find_head(self) -> LMHead | None:
        """Feeds known numbers through whatever follows the head's layer."""
        layer = output_head(self.model)
        if not isinstance(layer, nn.Linear):
            return None
        fed: list[Tensor] = []

        def feed(_: nn.Module, __: object, output: Tensor) -> Tensor:
            fed.append(torch.linspace(-100, 100, output.numel(), device=output.device).view(output.shape))
            return fed[-1].clone()

        with layer.register_forward_hook(feed):
            logits = self.model(input_ids=torch.from_numpy(self.row.ids)[None].to(self.device), use_cache=False).logits
        head = identify_head(layer, self.model.config.get_text_config(), fed[0], logits) if len(fed) == 1 else None
        if head is not None:
            HeadPatch(layer).install()
        return head

    def _upcast(self) -> None:
        """Compare in fp32 where the model can. In a trained model, 16-bit rounding alone grows to look like a fault."""
        with UpcastMode():
            expected = attempt(self._last_row, self.runner, [self.row])
        if not isinstance(expected, Failure):
            self.expected = expected
            self.arithmetic = UpcastMode
            self.tolerance = 0.02


def _tolerance(model: PreTrainedModel) -> float:
    if base_dtype(model) != torch.float32:
        return 0.05
    if not has_exact_float32(device_of(model)):
        return 0.01
    return 1e-4 * max(1, len(blocks(text_decoder(model))) / 4)
