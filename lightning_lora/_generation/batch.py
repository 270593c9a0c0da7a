"""The sequences that are being decoded together, and the forward pass that gives each its next token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lightning_lora._generation.attention import DecodeStep, Prefill, current_step
from lightning_lora._generation.kv_cache import KVCache, common_length
from lightning_lora._models.structure import device_of
from lightning_lora._models.traits import ModelTraits


@dataclass(eq=False)
class TokenSequence:
    ids: list[int]  # the prompt, and the answer so far


class RunningBatch:
    """The model must have `DECODING_ATTENTION`. Every sequence must begin with `prefix`, and be longer than it."""

    def __init__(self, model: PreTrainedModel, prefix: Sequence[int] = ()) -> None:
        self.sequences: list[TokenSequence] = []  # by slot
        self.cache = KVCache()
        self._model = model
        self._device = device_of(model)
        self._extra_outputs_off = ModelTraits(model).extra_outputs_off
        self._prompts: dict[int, list[int]] = {}  # by slot, the tokens that another sequence can copy from it
        if prefix:
            self.step([], [TokenSequence(list(prefix))])
            self.cache.share_first_slot(len(prefix))
            self.sequences = []
            self._prompts = {}

    def step(self, staying: Sequence[TokenSequence], joining: Sequence[TokenSequence]) -> Tensor:
        """The logits of each one's next token, in the new order of `sequences`. Append it to one that is to stay."""
        shared = self.cache.prefix_length
        prefills = self._assign_slots(staying, joining)
        newest = [len(sequence.ids) - 1 - shared for sequence in self.sequences]
        self.cache.reserve(len(self.sequences), max(newest) + 1)

        ids: list[int] = []
        indices: list[int] = []
        for slot, _, start, end in prefills:
            ids += self._prompts[slot][start:end]
            indices += range(start, end)
        ids += [sequence.ids[-1] for sequence in self.sequences]
        inputs = torch.tensor([ids, indices + newest], device=self._device)  # (2, tokens)

        token = current_step.set(DecodeStep(self.cache, prefills, inputs[1, -len(newest) :], max(newest) + 1))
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

    def _assign_slots(self, staying: Sequence[TokenSequence], joining: Sequence[TokenSequence]) -> list[Prefill]:
        """The sequences fill the first slots, without a gap."""
        count = len(staying) + len(joining)
        by_slot = {slot: sequence for slot, sequence in enumerate(self.sequences) if sequence in staying}
        free = (slot for slot in range(count) if slot not in by_slot)
        for source in [slot for slot in by_slot if slot >= count]:
            target = next(free)
            self.cache.move(source, target)
            by_slot[target] = by_slot.pop(source)
            self._prompts[target] = self._prompts[source]
        self._prompts = {slot: prompt for slot, prompt in self._prompts.items() if slot < count}

        prefills = []
        for sequence, slot in zip(joining, free, strict=True):
            prompt = sequence.ids[self.cache.prefix_length : -1]
            matches = ((common_length(prompt, other), source) for source, other in self._prompts.items())
            copied, source = max(matches, default=(0, slot))
            prefills.append(Prefill(slot, source, copied, len(prompt)))
            by_slot[slot] = sequence
            self._prompts[slot] = prompt
        self.sequences = [by_slot[slot] for slot in range(count)]
        return prefills
