"""Which slot of the KV cache each row or group has, as they come and go."""

from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from lightning_lora._generation.kv_cache import Slots, common_length

_Holder = TypeVar("_Holder", bound=Hashable)


class Prefill(NamedTuple):
    """A prompt that joins the batch. Its tokens up to `start` are copied, and the rest are computed."""

    slot: int
    source: int  # the slot to copy from
    start: int
    ids: list[int]


class Seating(Generic[_Holder]):
    """The holders fill the first slots, without a gap."""

    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        self.holders: list[_Holder] = []
        self._prompts: dict[int, list[int]] = {}  # by slot, the tokens that another holder can copy from it

    def change(self, staying: Sequence[_Holder], joining: Sequence[_Holder]) -> list[int]:
        """Returns the slots of those that join."""
        count = len(staying) + len(joining)
        stays = set(staying)
        by_slot = {slot: holder for slot, holder in enumerate(self.holders) if holder in stays}
        free = (slot for slot in range(count) if slot not in by_slot)
        for source in [slot for slot in by_slot if slot >= count]:
            target = next(free)
            self.slots.move(source, target)
            by_slot[target] = by_slot.pop(source)
            self._prompts[target] = self._prompts.get(source, [])
        self._prompts = {slot: prompt for slot, prompt in self._prompts.items() if slot < count}
        taken = list(free)
        by_slot.update(zip(taken, joining, strict=True))
        self.holders = [by_slot[slot] for slot in range(count)]
        return taken

    def prefill(self, slot: int, prompt: list[int]) -> Prefill:
        """They must be carried out in the order in which they were made."""
        matches = ((common_length(prompt, other), source) for source, other in self._prompts.items())
        copied, source = max(matches, default=(0, slot))
        self._prompts[slot] = prompt
        return Prefill(slot, source, copied, prompt)
