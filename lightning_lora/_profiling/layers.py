"""Hooks that tell the timeline which layer is running."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lora._profiling.timeline import Timeline


def watch_layers(layers: dict[str, nn.Module], timeline: Timeline) -> list[Any]:
    """Returns the hooks' handles. A layer that is recomputed in the backward pass has that counted as backward."""

    def in_phase(phase: str) -> bool:
        return next((p for p in reversed(timeline.open) if p in ("forward", "backward")), None) == phase

    def start_backward(name: str, _: Tensor | None) -> None:
        if in_phase("backward"):
            timeline.switch_layer((name, "backward"))

    def before(name: str, *_: Any) -> None:
        if in_phase("forward"):
            timeline.switch_layer((name, "forward"))
        start_backward(name, None)

    def after(name: str, _: nn.Module, __: Any, output: Any) -> None:
        if not in_phase("forward"):
            return
        timeline.switch_layer(None)
        # A module's own backward hook fires too early where its inputs are frozen.
        first = output[0] if isinstance(output, tuple | list) and output else output
        if isinstance(first, torch.Tensor) and first.requires_grad:
            first.register_hook(partial(start_backward, name))

    return [
        handle
        for name, layer in layers.items()
        for handle in (
            layer.register_forward_pre_hook(partial(before, name), prepend=True),
            layer.register_forward_hook(partial(after, name)),
        )
    ]
