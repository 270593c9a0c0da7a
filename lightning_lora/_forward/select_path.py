"""Finding out, by running it on a few tokens, how fast a path a model can take and still be exact."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_lora._forward.batch import Row
from lightning_lora._forward.kernels import attention
from lightning_lora._forward.kernels.find_fusions import find_shortcuts
from lightning_lora._forward.lm_head import Head, identify_head
from lightning_lora._forward.runner import Runner
from lightning_lora._models.modes import device_of, undisturbed
from lightning_lora._models.nf4.quantize import base_dtype
from lightning_lora._models.structure import blocks, output_head, text_decoder
from lightning_lora._models.upcast import Widened
from lightning_lora._system.logging import quietly
from lightning_lora.errors import UserError

_LENGTH = 6
# Settings that tie a token's result to the length of the whole sequence, which no short trial would show.
_LONG_RANGE = ("attn_temperature_tuning", "index_topk", "use_dynamic_ntk", "use_logn_attn")


def choose_runner(model: Any) -> Runner:
    """Leaves the model with the attention implementation that the runner needs."""
    runner = _try_paths(model)
    runner.attention_kernels.clear()  # the trial's own, in fp32 on a few tokens
    return runner


def _try_paths(model: Any) -> Runner:
    config = model.config.get_text_config()
    with undisturbed(model), quietly():
        capped = getattr(config, "attn_logit_softcapping", None) is not None
        stock = "eager" if capped else model.get_correct_attn_implementation(None)
        model.set_attn_implementation(stock)
        trial = _Trial(model)
        try:
            alone = Runner("rows", trial.find_head(), rope_limit(config))
            expected = trial.last_row(alone, [trial.row])
        except RuntimeError as error:
            if base_dtype(model) == torch.float32 or "type" not in str(error):
                raise
            raise UserError(f"The model does not run in {base_dtype(model)}: {error}. Set dtype to float32.") from error
        if not expected.isfinite().all():
            raise UserError(f"The model's output is not finite in {base_dtype(model)}. Try dtype bfloat16 or float32.")
        expected = trial.widen(alone, expected)
        trial.refuse_bidirectional(alone, expected)
        failures: set[str] = set()
        alone.blocks = {block: find_shortcuts(block, failures) for block in blocks(text_decoder(model)).values()}

        # Where a model has no SDPA form, its own attention may do more than it passes on to ours.
        why = "it has no standard attention" if stock == "eager" and not capped else None
        why = why or next((f"it sets {key}" for key in _LONG_RANGE if getattr(config, key, None)), None)
        why = why or trial.try_packed(replace(alone, layout="packed"), expected)
        if why is None:
            return replace(alone, layout="packed", why_plain=None if alone.head else "its head is not a plain product")
        model.set_attn_implementation(stock)
        padded = replace(alone, layout="padded", why_plain=why)
        return padded if trial.agrees(padded, expected) else replace(alone, why_plain=why)


class _Trial:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.device = device_of(model)
        rounds = self.device.type != "cpu" or torch.get_float32_matmul_precision() != "highest"  # as with TF32
        depth = max(1, len(blocks(text_decoder(model))) / 4)
        self.tolerance = 0.05 if base_dtype(model) != torch.float32 else 0.01 if rounds else 1e-4 * depth
        self.arithmetic: Callable[[], AbstractContextManager[Any]] = nullcontext
        vocabulary = model.get_input_embeddings().weight.shape[0]
        ids = np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 2 + 1, 2 * _LENGTH + 3)
        self.row, self.other = Row(ids[:_LENGTH], ids[:_LENGTH]), Row(ids[_LENGTH:], ids[_LENGTH:])

    def last_row(self, runner: Runner, rows: list[Row]) -> Tensor:
        with self.arithmetic():
            return runner.run(self.model, rows, self.device, share=False)[1 - _LENGTH :].float()

    def widen(self, runner: Runner, narrow: Tensor) -> Tensor:
        """Go on in fp32 where the model can. In a trained model, 16-bit rounding alone grows to look like a fault."""
        if base_dtype(self.model) == torch.float32:
            return narrow
        try:
            with Widened():
                wide = self.last_row(runner, [self.row])
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError):
            return narrow
        self.arithmetic, self.tolerance = Widened, 0.02
        return wide

    def close(self, found: Tensor, expected: Tensor) -> bool:
        return bool((found - expected).norm() <= self.tolerance * expected.norm())

    def find_head(self) -> Head | None:
        """Feed known numbers through whatever follows the head's layer."""
        layer = output_head(self.model)
        if not isinstance(layer, nn.Linear):
            return None
        fed: list[Tensor] = []

        def feed(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            fed.append(torch.linspace(-100, 100, output.numel(), device=output.device).view(output.shape))
            return fed[-1].clone()

        with layer.register_forward_hook(feed):
            logits = self.model(input_ids=torch.from_numpy(self.row.ids)[None].to(self.device), use_cache=False).logits
        return identify_head(layer, self.model.config.get_text_config(), fed[0], logits) if len(fed) == 1 else None

    def refuse_bidirectional(self, runner: Runner, expected: Tensor) -> None:
        ids = np.append(self.row.ids[:-1], self.other.ids[0])
        changed = self.last_row(runner, [Row(ids, ids)])
        if not self.close(changed, expected):
            raise UserError(f"{type(self.model).__name__} lets a token see later ones, so it is not a causal model.")

    def try_packed(self, runner: Runner, expected: Tensor) -> str | None:
        """Why the model cannot take packed rows, or None if it can."""
        try:
            self.model.set_attn_implementation(attention.NAME)
            # NaN spreads along every path from one row to the next, however faint, in any dtype.
            with self._poisoned(len(self.other.ids)):
                found = self.last_row(runner, [self.other, self.row])
        except attention.Unsupported as reason:
            return str(reason)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return "it mixes tokens outside standard attention"
        if found.isnan().any():
            return "it mixes tokens outside standard attention"
        return None if self.close(found, expected) else "its result depends on a row's place in the batch"

    def agrees(self, runner: Runner, expected: Tensor) -> bool:
        try:
            return self.close(self.last_row(runner, [self.other, self.row]), expected)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return False

    def _poisoned(self, tokens: int) -> Any:
        def poison(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
            return embedded.index_fill(1, torch.arange(tokens, device=embedded.device), torch.nan)

        return self.model.get_input_embeddings().register_forward_hook(poison)


def rope_limit(config: Any) -> float:
    """The length past which the model rescales its rotary frequencies for everything in the pass."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [
        kind.get("original_max_position_embeddings") or config.max_position_embeddings
        for kind in (rope, *rope.values())
        if isinstance(kind, dict) and kind.get("rope_type") in ("dynamic", "longrope")
    ]
    return min(limits, default=float("inf"))
