"""The sequences that are being decoded together, and the forward pass that gives each its next token."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lightning_lora._generation.attention import DecodeStep, Lanes, current_step
from lightning_lora._generation.kv_cache import KVCache, Slots, SteadySlots, on_device
from lightning_lora._generation.replay import Replayer
from lightning_lora._generation.seating import Prefill, Seating
from lightning_lora._models.structure import device_of
from lightning_lora._models.traits import ModelTraits


@dataclass(eq=False)
class TokenSequence:
    ids: list[int]  # the prompt, and the answer so far


@dataclass(eq=False)
class _Group:
    """The samples of one prompt."""

    prompt: list[int]  # after the prefix, and without its last token
    members: list[TokenSequence] = field(default_factory=list)


class RunningBatch:
    """The model must have `DECODING_ATTENTION`. Every sequence must begin with `prefix`, and be longer than it.

    With a `group_size` above 1, up to so many sequences with the same prompt read one copy of it.
    """

    def __init__(self, model: PreTrainedModel, prefix: Sequence[int] = (), group_size: int = 1) -> None:
        self._model = model
        self._device = device_of(model)
        self._extra_outputs_off = ModelTraits(model).extra_outputs_off
        # Attention to shared tokens is in float32. A CPU would take longer to widen the cache than to read it.
        is_wide = self._device.type == "cpu" and (bool(prefix) or group_size > 1)
        self.replayer = Replayer(model)
        slots = SteadySlots if self.replayer.is_on else Slots
        self.cache = KVCache(torch.float32 if is_wide else None, slots(), slots())
        self._rows = Seating[TokenSequence](self.cache.rows)
        self._groups = Seating[_Group](self.cache.groups)
        self._group_size = 1
        if prefix:
            self.step([], [TokenSequence(list(prefix))])
            self.cache.share_first_row(len(prefix))
            self._rows = Seating(self.cache.rows)
        self._group_size = group_size

    @property
    def sequences(self) -> list[TokenSequence]:
        return self._rows.holders

    def step(self, staying: Sequence[TokenSequence], joining: Sequence[TokenSequence]) -> Tensor:
        """The logits of each one's next token, in the new order of `sequences`, and then those of any filler rows.

        Append the token to a sequence that is to stay.
        """
        shared = self.cache.prefix_length
        taken = self._rows.change(staying, joining)
        if self._group_size > 1:
            prefills = self._regroup(staying, joining)
        else:
            prefills = [self._rows.prefill(slot, self.sequences[slot].ids[shared:-1]) for slot in taken]
        in_group = {member: len(group.prompt) for group in self._groups.holders for member in group.members}
        starts = [shared + in_group.get(sequence, 0) for sequence in self.sequences]
        newest = [len(sequence.ids) - 1 - start for sequence, start in zip(self.sequences, starts, strict=True)]
        self.cache.rows.reserve(len(newest), max(newest) + 1)
        if self._group_size > 1:  # otherwise a prefill does it
            self.cache.rows.clear(taken)

        fillers = self.cache.rows.count - len(newest)
        last_ids = [sequence.ids[-1] for sequence in self.sequences]
        by_row = [last_ids + last_ids[:1] * fillers, starts + [shared] * fillers, newest + [0] * fillers]
        inputs = [on_device(by_row, self._device), *self._lanes()]
        if prefills:
            return self._forward(prefills, *inputs)
        key = self.cache.rows.version, self.cache.groups.version
        return self.replayer.run(key, partial(self._forward, []), inputs)

    def _forward(self, prefills: list[Prefill], by_row: Tensor, *lanes: Tensor) -> Tensor:
        shared = self.cache.prefix_length
        ids, starts, newest = by_row
        step = DecodeStep(self.cache, prefills, starts, newest, Lanes(lanes[0], *lanes[1].T) if lanes else None)
        positions = step.positions
        if new_ids := [token for prefill in prefills for token in prefill.ids[prefill.start :]]:
            places = [shared + index for prefill in prefills for index in range(prefill.start, len(prefill.ids))]
            ids, positions = torch.cat([on_device([new_ids, places], self._device), torch.stack([ids, positions])], 1)
        return self._logits(step, ids[None], positions[None])

    def _logits(self, step: DecodeStep, ids: Tensor, positions: Tensor) -> Tensor:
        rows = self.cache.rows.count
        token = current_step.set(step)
        try:
            output = self._model(
                input_ids=ids,
                position_ids=positions,
                attention_mask=torch.ones_like(ids),  # or transformers would look for packed rows in it
                use_cache=False,
                logits_to_keep=rows,
                return_dict=True,
                **self._extra_outputs_off,
            )
        finally:
            current_step.reset(token)
        return output.logits[0, -rows:].float()

    def _regroup(self, staying: Sequence[TokenSequence], joining: Sequence[TokenSequence]) -> list[Prefill]:
        stays = set(staying)
        old = self._groups.holders
        for group in old:
            group.members = [member for member in group.members if member in stays]
        new: list[_Group] = []
        for sequence in joining:
            prompt = sequence.ids[self.cache.prefix_length : -1]
            fitting = (one for one in (*old, *new) if len(one.members) < self._group_size and one.prompt == prompt)
            if (found := next(fitting, None)) is None:
                found = _Group(prompt)
                new.append(found)
            found.members.append(sequence)
        taken = self._groups.change([group for group in old if group.members], new)
        groups = self._groups.holders
        self.cache.groups.reserve(len(groups), max(len(group.prompt) for group in groups))
        return [self._groups.prefill(slot, groups[slot].prompt) for slot in taken]

    def _lanes(self) -> list[Tensor]:
        """The rows of each group, and each row's group and lane."""
        if self._group_size == 1:
            return []
        slot_of = {sequence: slot for slot, sequence in enumerate(self.sequences)}
        rows = [[0] * self._group_size for _ in range(self.cache.groups.count)]
        places = [(0, 0)] * self.cache.rows.count
        for number, group in enumerate(self._groups.holders):
            for lane, member in enumerate(group.members):
                rows[number][lane] = slot_of[member]
                places[slot_of[member]] = number, lane
        return [on_device(rows, self._device), on_device(places, self._device)]
