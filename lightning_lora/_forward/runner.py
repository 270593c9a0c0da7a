"""Running the model on the rows of one pass, up to its LM head, and reading its inner states."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from lightning_lora._forward.batch import Row, to_device
from lightning_lora._forward.image_inputs import image_inputs
from lightning_lora._forward.kernels.attention_log import AttentionInputs, AttentionLog
from lightning_lora._forward.kernels.compiling import EAGER, Compiler
from lightning_lora._forward.kernels.passes import Pass, PassPatch, inside
from lightning_lora._forward.kernels.recompute import recomputed
from lightning_lora._forward.kernels.tiling import TiledMLP
from lightning_lora._forward.lm_head import LMHead
from lightning_lora._forward.microbatches import Layout
from lightning_lora._forward.packing import Packing, gather_tokens, shared_prefixes
from lightning_lora._forward.replay import PassReplayer
from lightning_lora._models.sharding import is_sharded
from lightning_lora._models.structure import device_of, embedding_weight
from lightning_lora._models.vision import layers_that_see_both_ways
from lightning_lora._system import cuda_graphs
from lightning_lora._system.attention_backends import without_cudnn_attention
from lightning_lora._system.buffers import Buffers
from lightning_lora._system.devices import compiles_each_shape, matmul_dtype
from lightning_lora._system.heap import HEAP
from lightning_lora._system.logging import notice
from lightning_lora._system.products import goes_to_onednn
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

_TOKEN_MULTIPLE = 32  # token counts are rounded up to this where each new shape is compiled
_WORTH_SHARING_ON_CUDA = 0.02  # of a pass's tokens. Gathering each row's keys takes about as much time


Listen = Callable[[AttentionLog], Callable[[int, object], None]]  # returns what to call after each block


@dataclass
class Capture:
    """Names the blocks to read, counted from 0, and receives their states, which stay attached to the graph."""

    hidden_layers: Collection[int] = ()
    attention_layers: Collection[int] = ()
    hidden: dict[int, Tensor] = field(default_factory=dict)  # a block's output at the supervised positions
    attention: dict[int, AttentionInputs] = field(default_factory=dict)  # absent for a block that has no attention

    def listen(self, supervised: Tensor, log: AttentionLog) -> Callable[[int, object], None]:
        """Returns what to call after each block of the pass."""
        attended: list[AttentionInputs] = []
        log.inputs = attended

        def after_block(index: int, output: object) -> None:
            states = output[0] if isinstance(output, tuple | list) else output
            if index in self.hidden_layers and isinstance(states, Tensor):
                self.hidden[index] = gather_tokens(states.flatten(0, -2), 0, supervised)
            if index in self.attention_layers and attended:
                self.attention[index] = attended[-1]
            attended.clear()

        return after_block


@dataclass
class Runner:
    """The path that `select_path` found for a model."""

    layout: Layout
    head: LMHead | None  # None where only the model can make its logits
    alone_above: float = math.inf  # a longer row changes the whole pass, as with LongRoPE
    slower_because: str | None = None
    blocks: Sequence[nn.Module] = ()
    mlps: Sequence[nn.Module] = ()  # those that can be tiled
    fused: Sequence[str] = ()
    patches: Sequence[PassPatch] = ()  # in the order of their installation
    has_attention: bool = False  # whether a packed pass goes through ours
    has_mixers: bool = False  # layers that take the rows of a packed pass apart, each with its whole prefix
    checkpointing: bool = False
    tiled: bool = False
    offloading: bool = False
    compiler: Compiler = EAGER
    replayer: PassReplayer | None = None
    buffers: Buffers = field(default_factory=Buffers)
    attention_kernels: set[str] = field(default_factory=set)  # those that packed passes have used

    def run(
        self,
        model: nn.Module,
        rows: Sequence[Row],
        *,
        share: bool,
        capture: Capture | None = None,
        router_losses: list[Tensor] | None = None,
    ) -> Tensor:
        """The head's input at each supervised position, (positions, hidden); the logits where `head` is None.

        `router_losses` receives the model's auxiliary loss times the rows' tokens, once for each call of the model.
        """
        device = device_of(model)
        tokens = sum(len(row.ids) for row in rows)
        has_images = any(row.images for row in rows)
        if has_images and (self.layout != "packed" or is_sharded(model)):
            why = "it is sharded by FSDP2" if is_sharded(model) else self.slower_because
            raise UserError(f"This model cannot be trained on images, because {why}.")
        if len(rows) > 1 and (self.layout == "rows" or any(len(row.ids) > self.alone_above for row in rows)):
            if is_sharded(model):  # all ranks must call the model equally often
                raise UserError("This model takes one row at a time, so under FSDP2 it cannot take groups of rows.")
            return torch.cat([self.run(model, [row], share=False, router_losses=router_losses) for row in rows])

        if self.layout != "packed":
            input_ids, mask, supervised = _pad(rows, device)
            inputs = {"input_ids": input_ids, "attention_mask": mask}
            listen = None if capture is None else partial(capture.listen, supervised)
            states = self._states(model, inputs, None, listen, router_losses)
        else:
            rounds = compiles_each_shape(device, matmul_dtype(embedding_weight(model)))
            rounds |= goes_to_onednn(embedding_weight(model))
            may_fill = router_losses is None  # the routers' loss would count the filler rows
            if share and device.type == "cuda":
                share = sum(shared_prefixes(rows, share=True)) >= _WORTH_SHARING_ON_CUDA * tokens
            packing = Packing(rows, device, share=share, multiple=_TOKEN_MULTIPLE if rounds and may_fill else 1)
            supervised = packing.supervised
            reads_blocks = capture is not None and bool(capture.hidden_layers or capture.attention_layers)
            is_plain = not (reads_blocks or has_images) and router_losses is None
            if self.replayer is not None and torch.is_grad_enabled() and is_plain:
                states = self.replayer.run(model, packing, partial(self._packed_states, model))
            else:
                listen = None if capture is None else partial(capture.listen, supervised)
                states = self._packed_states(model, packing, listen, router_losses)
        if router_losses is not None:
            router_losses[-1] = router_losses[-1] * tokens
        return gather_tokens(states, 0, supervised)

    def _packed_states(
        self,
        model: nn.Module,
        packing: Packing,
        listen: Listen | None = None,
        router_losses: list[Tensor] | None = None,
    ) -> Tensor:
        inputs: dict[str, object] = {"input_ids": packing.input_ids, "position_ids": packing.position_ids}
        if not packing.is_fixed and any(row.images for row in packing.rows):
            inputs |= image_inputs(model, packing, checkpointing=self.checkpointing)
            packing.both_ways = layers_that_see_both_ways(model)
        inputs["attention_mask"] = torch.ones_like(packing.input_ids)  # or transformers looks for the rows again
        return self._states(model, inputs, packing, listen, router_losses)

    def _states(
        self,
        model: nn.Module,
        inputs: Mapping[str, object],
        packing: Packing | None,
        listen: Listen | None,
        router_losses: list[Tensor] | None,
    ) -> Tensor:
        """At every position."""
        for patch in self.patches:
            patch.restore()
        if self.compiler.has_failed:
            self.compiler = EAGER
        head = self.head.layer if self.head else None
        checkpointing = self.checkpointing and torch.is_grad_enabled()
        offloading = checkpointing and self.offloading
        log = AttentionLog()
        this_pass = Pass(packing, self.compiler, checkpointing, self.tiled, offloading, log, head)
        if listen is not None:
            this_pass.after_block = listen(log)
        trains_on_cpu = device_of(model).type == "cpu" and torch.is_grad_enabled()
        with inside(this_pass), without_cudnn_attention(), self.buffers.in_use() if trains_on_cpu else nullcontext():
            output = model(**inputs, use_cache=False, return_dict=True)

        if router_losses is not None:
            router_losses.append(output.aux_loss.float())
        if packing is not None:
            if self.has_attention and not log.kernels:
                raise UserError(
                    "The model's attention implementation was changed after it was loaded, so packed rows would see "
                    "each other. Remove the call of set_attn_implementation."
                )
            self.attention_kernels |= log.kernels
            log.inputs = None  # a checkpointed block attends again in the backward pass
        states = output.logits if this_pass.head_input is None else this_pass.head_input
        return states.flatten(0, 1)

    def use_graphs(self, model: nn.Module, wanted: bool) -> None:
        """Call it once the memory settings are in place."""
        is_whole = self.layout == "packed" and self.head is not None and not self.has_mixers and not is_sharded(model)
        has_room = not (self.checkpointing or self.tiled)
        self.replayer = None
        if wanted and is_whole and has_room and self.blocks and cuda_graphs.has_graphs(device_of(model)):
            self.replayer = PassReplayer(_weight_count(self.blocks[-1]))

    def release(self) -> None:
        """The memory that only a fit needs."""
        self.buffers.release()
        if self.replayer is not None:
            self.replayer.stop()

    def use_tiles(self, tiled: bool) -> None:
        """Few runs need them, so the MLPs are patched only now."""
        if tiled and not self.mlps:
            notice("This model has no MLP that can be tiled, so long rows take more memory than planned.")
        if tiled and not any(isinstance(patch, TiledMLP) for patch in self.patches):
            self.patches = [*self.patches, *map(TiledMLP, self.mlps)]  # the next pass installs them
        self.tiled = tiled

    def take_over_checkpointing(self) -> bool:
        """Whether transformers' own checkpointing was on. It would recompute a block outside its pass, unfused."""
        blocks = [block for block in self.blocks if getattr(block, "gradient_checkpointing", False)]
        for block in blocks:
            block.gradient_checkpointing = False  # type: ignore[assignment]
        return bool(blocks)

    def describe(self) -> Json:
        return {
            "layout": self.layout,
            "attention": sorted(self.attention_kernels) if self.layout == "packed" else ["transformers"],
            "fused": list(self.fused),
            "chunked_loss": self.head is not None,
            "replayed_passes": 0 if self.replayer is None else self.replayer.replayed,
            "slower_because": self.slower_because,
        }


class BlockPatch(PassPatch):
    """On each block, for activation checkpointing and for a `Capture`."""

    def __init__(self, block: nn.Module, index: int) -> None:
        super().__init__(block)
        self.index = index

    def patched(self, this_pass: Pass, /, *args: object, **kwargs: object) -> object:
        if this_pass.checkpointing:
            output = self._checkpointed(this_pass, args, kwargs)
        else:
            with inside(this_pass.in_block()):
                output = self.stock(*args, **kwargs)
        if this_pass.after_block is not None:
            this_pass.after_block(self.index, output)
        return output

    def _checkpointed(self, this_pass: Pass, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        settings = this_pass.in_block()  # a checkpoint keeps what `run` refers to, which must be no activation

        def run(*args: object) -> object:
            """The backward pass calls this again, on any thread."""
            if any(isinstance(arg, Tensor) and arg.is_cpu for arg in args[:1]):
                HEAP.trim_if_grown()
            with inside(settings.in_block()):
                return self.stock(*args, **kwargs)

        # Not pinned: torch would round each buffer up to a power of two, and keep it after the run.
        with torch.autograd.graph.save_on_cpu() if this_pass.offloading else nullcontext():
            return recomputed(run, *args)


def _weight_count(block: nn.Module) -> int:
    """A byte of NF4 holds two."""
    return sum(weight.numel() * (2 if weight.dtype == torch.uint8 else 1) for weight in block.parameters())


def _pad(rows: Sequence[Row], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """On the right, where a causal model's real tokens never see it. Returns ids, mask and supervised positions."""
    width = max(len(row.ids) for row in rows)
    ids, mask = np.zeros((2, len(rows), width), np.int64)
    for line, row in enumerate(rows):
        ids[line, : len(row.ids)] = row.ids
        mask[line, : len(row.ids)] = 1
    supervised = np.concatenate([row.supervised + line * width for line, row in enumerate(rows)])
    return to_device(ids, device), to_device(mask, device), to_device(supervised, device)
