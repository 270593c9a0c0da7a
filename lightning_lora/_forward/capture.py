"""Reading a model's inner states during a pass."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from torch import Tensor

from lightning_lora._forward.kernels.attention import AttentionInputs
from lightning_lora._forward.packing import Packing, gather_tokens


@dataclass
class Capture:
    """Names the blocks to read, counted from 0, and receives their states, which stay attached to the graph."""

    hidden_layers: Collection[int] = ()
    attention_layers: Collection[int] = ()
    hidden: dict[int, Tensor] = field(default_factory=dict)  # a block's output at the supervised positions
    attention: dict[int, AttentionInputs] = field(default_factory=dict)  # absent for a block that has no attention

    def listen(self, supervised: Tensor, packing: Packing | None) -> Callable[[int, object], None]:
        """Returns what to call after each block of the pass."""
        log: list[AttentionInputs] = []
        if packing is not None:
            packing.attention_log = log

        def after_block(index: int, output: object) -> None:
            states = output[0] if isinstance(output, tuple | list) else output
            if index in self.hidden_layers and isinstance(states, Tensor):
                self.hidden[index] = gather_tokens(states.flatten(0, -2), 0, supervised)
            if index in self.attention_layers and log:
                self.attention[index] = log[-1]
            log.clear()

        return after_block
