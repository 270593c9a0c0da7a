"""bitsandbytes' 8-bit AdamW, without its wait for the GPU after every parameter."""

from collections.abc import Callable

import torch
from bitsandbytes import optim
from torch import Tensor


class _WaitsOnce(optim.optimizer.Optimizer8bit):
    """The updates are queued on one stream, in order. Only paged state has to settle before anything reads it."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group_index, group in enumerate(self.param_groups):
            for index, parameter in enumerate(group["params"]):
                if parameter.grad is None:
                    continue
                if not self.state[parameter]:
                    self.init_state(group, parameter, group_index, index)
                self.prefetch_state(parameter)
                self.update_step(group, parameter, group_index, index)
        if self.is_paged and (device := self.param_groups[0]["params"][0].device).type == "cuda":
            torch.cuda.synchronize(device)
        return loss


class AdamW8bit(_WaitsOnce, optim.AdamW8bit):
    pass


class PagedAdamW8bit(_WaitsOnce, optim.PagedAdamW8bit):
    pass
