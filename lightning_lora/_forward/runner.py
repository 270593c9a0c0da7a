"""Running a model on the rows of one pass, as far as the supervised positions."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_lora._forward.batch import Row
from lightning_lora._forward.capture import Taps
from lightning_lora._forward.kernels.attention import packed
from lightning_lora._forward.kernels.find_fusions import fused_forms
from lightning_lora._forward.kernels.gather import gather_tokens
from lightning_lora._forward.kernels.patching import Swap, running
from lightning_lora._forward.lm_head import Head, head_input
from lightning_lora._forward.microbatches import Layout
from lightning_lora._forward.packing import Packing, to_device
from lightning_lora._system.devices import matmul_dtype

_KERNEL_ROWS = 32  # a CPU compiles its bf16 products anew for each shape, so token counts are rounded up to this


@dataclass
class Runner:
    layout: Layout
    head: Head | None  # None where only the model can make its logits
    alone_above: float = float("inf")  # a longer row changes the whole pass, as with LongRoPE
    why_plain: str | None = None
    blocks: dict[nn.Module, list[Swap]] = field(default_factory=dict)
    checkpointing: bool = False
    attention_kernels: set[str] = field(default_factory=set)  # those that packed passes have used

    def run(
        self, model: Any, rows: Sequence[Row], device: torch.device, *, share: bool, taps: Taps | None = None
    ) -> Tensor:
        """For each supervised position, the head's input, or the logits where `head` is None."""
        with ExitStack() as stack:
            stack.enter_context(running(self.blocks, recompute=self.checkpointing and torch.is_grad_enabled()))
            if self.layout == "packed":
                in_bf16 = matmul_dtype(model.get_input_embeddings().weight) == torch.bfloat16
                packing = Packing(
                    rows, device, share=share, multiple=_KERNEL_ROWS if in_bf16 and device.type == "cpu" else 1
                )
                stack.enter_context(packed(packing))
                ids, scored = packing.input_ids, packing.scored
                # With a mask of ones, transformers does not work the rows out again from the positions.
                inputs = {"attention_mask": torch.ones_like(ids), "position_ids": packing.position_ids}
            else:
                ids, mask, scored = _pad(rows, device)
                packing, inputs = None, {"attention_mask": mask}
            if taps is not None:
                stack.enter_context(taps.listening(list(self.blocks), scored, packing))
            states = self._call(model, ids, **inputs).flatten(0, 1)
            if packing is not None:
                self.attention_kernels |= packing.attention_kernels
            return gather_tokens(states, 0, scored)

    def describe(self) -> dict[str, object]:
        """The path that passes take, as JSON-ready data."""
        return {
            "layout": self.layout,
            "attention": sorted(self.attention_kernels) if self.layout == "packed" else ["transformers"],
            "fused": fused_forms(swap for swaps in self.blocks.values() for swap in swaps),
            "chunked_loss": self.head is not None,
            "slower_because": self.why_plain,
        }

    def _call(self, model: Any, input_ids: Tensor, **inputs: Tensor) -> Tensor:
        forward = partial(model, input_ids=input_ids, use_cache=False, return_dict=True, **inputs)
        if self.head is None:
            return forward().logits
        with head_input(self.head.layer) as taken:
            forward()
        return taken[0]


def next_tokens(rows: Sequence[Row], device: torch.device) -> Tensor:
    """What each supervised position should predict."""
    return to_device(np.concatenate([row.labels[row.scored + 1] for row in rows]), device)


def _pad(rows: Sequence[Row], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """On the right, where a causal model's real tokens never see it."""
    width = max(len(row.ids) for row in rows)
    ids, mask = np.zeros((2, len(rows), width), np.int64)
    for line, row in enumerate(rows):
        ids[line, : len(row.ids)], mask[line, : len(row.ids)] = row.ids, 1
    scored = np.concatenate([row.scored + line * width for line, row in enumerate(rows)])
    return to_device(ids, device), to_device(mask, device), to_device(scored, device)
