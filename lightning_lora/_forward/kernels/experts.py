"""Frozen fused experts on our forward pass, which saves about a third of what transformers' does."""

from torch import Tensor

from lightning_lora._forward.kernels.passes import Pass, PassPatch
from lightning_lora._models.experts.forward import run_experts


class FusedExperts(PassPatch):
    name = "experts"

    def patched(self, _: Pass, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
        is_trained_whole = any(parameter.requires_grad for parameter in self.module.parameters(recurse=False))
        if kwargs or is_trained_whole:
            return self.stock(*args, **kwargs)
        return run_experts(self.module, *args)
