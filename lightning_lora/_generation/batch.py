"""The rows that are being decoded together, and the forward pass that gives each its next token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lightning_lora._generation.attention import Prefill, Step, current_step
from lightning_lora._generation.kv_cache import KVCache, common_length
from lightning_lora._models.structure import device_of
from lightning_lora._models.traits import ModelTraits


@dataclass(eq=False)
class Row:
    ids: list[int]  # the prompt, and the answer so far


class Batch:
    """The model must have `DECODING_ATTENTION`. Every row must begin with `prefix`, and be longer than it."""

    def __init__(self, model: PreTrainedModel, prefix: Sequence[int] = ()) -> None:
        self.rows: list[Row] = []  # by slot
        self.cache = KVCache()
        self._model = model
        self._device = device_of(model)
        self._extra_outputs_off = ModelTraits(model).extra_outputs_off
        self._prompts: dict[int, list[int]] = {}  # by slot, the tokens that another row can copy from it
        if prefix:
            self.step([], [Row(list(prefix))])
            self.cache.share_first_slot(len(prefix))
            self.rows, self._prompts = [], {}

    def step(self, staying: Sequence[Row], joining: Sequence[Row]) -> Tensor:
        """The logits of each row's next token, in the new order of `rows`. Append it to a row that is to stay."""
        shared = self.cache.prefix_length
        prefills = self._assign_slots(staying, joining)
        newest = [len(row.ids) - 1 - shared for row in self.rows]
        self.cache.reserve(len(self.rows), max(newest) + 1)

        ids: list[int] = []
        indices: list[int] = []
        for slot, _, start, end in prefills:
            ids += self._prompts[slot][start:end]
            indices += range(start, end)
        ids += [row.ids[-1] for row in self.rows]
        inputs = torch.tensor([ids, indices + newest], device=self._device)  # (2, tokens)

        token = current_step.set(Step(self.cache, prefills, inputs[1, -len(newest) :], max(newest) + 1))
        try:
            output = self._model(
                input_ids=inputs[:1],
                position_ids=inputs[1:] + shared,
                attention_mask=torch.ones_like(inputs[:1]),  # or transformers would look for packed rows in it
                use_cache=False,
                logits_to_keep=len(newest),
                return_dict=True,
                **self._extra_outputs_off,
            )
        finally:
            current_step.reset(token)
        return output.logits[0, -len(newest) :].float()

    def _assign_slots(self, staying: Sequence[Row], joining: Sequence[Row]) -> list[Prefill]:
        """The rows fill the first slots, without a gap."""
        count = len(staying) + len(joining)
        by_slot = {slot: row for slot, row in enumerate(self.rows) if row in staying}
        free = (slot for slot in range(count) if slot not in by_slot)
        for source in [slot for slot in by_slot if slot >= count]:
            target = next(free)
            self.cache.move(source, target)
            by_slot[target], self._prompts[target] = by_slot.pop(source), self._prompts[source]
        self._prompts = {slot: prompt for slot, prompt in self._prompts.items() if slot < count}

        prefills = []
        for row, slot in zip(joining, free, strict=True):
            prompt = row.ids[self.cache.prefix_length : -1]
            matches = ((common_length(prompt, other), source) for source, other in self._prompts.items())
            copied, source = max(matches, default=(0, slot))
            prefills.append(Prefill(slot, source, copied, len(prompt)))
            by_slot[slot], self._prompts[slot] = row, prompt
        self.rows = [by_slot[slot] for slot in range(count)]
        return prefills
