"""LoRA layers that run together: q, k and v, and the three of a gated MLP."""

from collections.abc import Sequence

from torch import Tensor, nn

from lightning_lora._adapters.gate import Gate
from lightning_lora._adapters.lora import LoRALinear, lora_linears
from lightning_lora._forward.kernels.gate import FusedGate
from lightning_lora._forward.kernels.passes import Pass, PassPatch
from lightning_lora._models.structure import is_plain_linear


class SharedInput(PassPatch):
    """On each of `siblings`. The first computes all, and the others take their result if given the very same input.

    The model still calls each layer, so hooks on them run.
    """

    def __init__(self, layer: LoRALinear, siblings: Sequence[LoRALinear], name: str) -> None:
        super().__init__(layer)
        self.siblings, self.name = siblings, name

    def patched(self, this_pass: Pass, /, x: Tensor) -> Tensor:
        given, output = this_pass.sibling_outputs.pop(self.module, (None, x))
        if given is x:
            return output
        layers = [layer for layer in self.siblings if is_plain_linear(layer.base_layer) and not layer.active_dropout]
        if not layers or self.module is not layers[0]:
            return self.stock(x)
        output, *others = lora_linears(x, layers, normalized=this_pass.take_normalized(x))
        for layer, other in zip(layers[1:], others, strict=True):
            this_pass.sibling_outputs[layer] = (x, other)
        return output


class FusedGatedMLP(PassPatch):
    """`down(act(gate(x)) * up(x))`, where the down projection recomputes the product in place of saving it."""

    name = "gated_mlp"

    def __init__(self, module: nn.Module, kind: str | None) -> None:
        super().__init__(module)
        self.kind = kind  # of the activation, where it is a known one

    def patched(self, this_pass: Pass, /, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        if args or kwargs:
            return self.stock(x, *args, **kwargs)
        gate_proj, up_proj, down_proj, act_fn = (getattr(self.module, name) for name in GATED_PARTS)
        gate = gate_proj(x)
        if self.kind is None:
            activation = Gate(act_fn, is_recomputed=this_pass.checkpointing)
        else:
            activation = FusedGate(act_fn, self.kind, this_pass.compiler, is_recomputed=this_pass.checkpointing)
        return down_proj(up_proj(x), gate=gate, activation=activation)


GATED_PARTS = ("gate_proj", "up_proj", "down_proj", "act_fn")


def is_gated(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in GATED_PARTS)
