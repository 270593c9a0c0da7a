"""Reading a model's inner states during a pass."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_lora._forward.kernels.attention import Attended
from lightning_lora._forward.kernels.gather import gather_tokens
from lightning_lora._forward.packing import Packing


@dataclass
class Taps:
    """Layers are counted from 0. What is read stays attached to the graph."""

    hidden_layers: Collection[int] = ()
    attention_layers: Collection[int] = ()
    hidden: dict[int, Tensor] = field(default_factory=dict)  # a block's output at the supervised positions
    attention: dict[int, Attended] = field(default_factory=dict)

    @contextmanager
    def listening(self, blocks: Sequence[nn.Module], scored: Tensor, packing: Packing | None) -> Iterator[None]:
        def before(index: int, *_: Any) -> None:
            if packing is not None and index in self.attention_layers:
                packing.listener = partial(self.attention.__setitem__, index)

        def after(index: int, _: nn.Module, __: Any, output: Any) -> None:
            if packing is not None:
                packing.listener = None  # also for when a checkpointed block runs again
            if index in self.hidden_layers:
                states = output[0] if isinstance(output, tuple | list) else output
                self.hidden[index] = gather_tokens(states.flatten(0, -2), 0, scored)

        with ExitStack() as hooks:
            for index in {*self.hidden_layers, *self.attention_layers}:
                hooks.enter_context(blocks[index].register_forward_pre_hook(partial(before, index)))
                hooks.enter_context(blocks[index].register_forward_hook(partial(after, index)))
            yield
