"""Answers from a model, through transformers' `generate`."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from transformers.generation import BaseStreamer

from lightning_lora._chat.prompting import Prompt, Prompter
from lightning_lora._hub.source import max_positions
from lightning_lora._models.modes import device_of, undisturbed
from lightning_lora._models.sharding import is_sharded
from lightning_lora._models.structure import stop_ids
from lightning_lora._system.logging import quietly
from lightning_lora.errors import UserError, check_choice, check_number

_COLDEST = 1e-6  # a lower temperature takes the likeliest token too, or overflows on the way
# A config may ask for these for training's sake. The router's loss fails on a cached step, and the rest cost memory.
_EXTRA_OUTPUTS = ("output_router_logits", "output_attentions", "output_hidden_states")


@dataclass(frozen=True)
class Sampling:
    """Greedy, unless `temperature` is above 0 or `top_k` or `top_p` is given."""

    max_new_tokens: int = 256
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("max_new_tokens", self.max_new_tokens, at_least=1, whole=True)
        if self.temperature is not None:
            check_number("temperature", self.temperature, at_least=0)
        if self.top_k is not None:
            check_number("top_k", self.top_k, at_least=1, whole=True)
        if self.top_p not in (None, 1):
            check_number("top_p", self.top_p, above=0, below=1)
        if self.seed is not None:
            check_number("seed", self.seed, at_least=0, below=2**63, whole=True)

    def arguments(self) -> dict[str, Any]:
        is_greedy = self.temperature is not None and self.temperature < _COLDEST
        if is_greedy or (self.temperature, self.top_k, self.top_p) == (None, None, None):
            return {"do_sample": False}
        limits = {"top_k": self.top_k or 0, "top_p": float(self.top_p or 1)}
        return {"do_sample": True, "temperature": float(self.temperature or 1), **limits}


class Completion(NamedTuple):
    text: str
    finished: bool  # by a stop token, and not for lack of room


def answer(
    model: Any,
    tokenizer: Any,
    data: Mapping[str, Any],
    prompt: Prompt,
    *,
    system: str | None = None,
    tools: Any = None,
    raw: bool | None = None,
    on_text: Callable[[str], Any] | None = None,
    **options: Any,
) -> str:
    """`data` describes what was trained on; `options` are `Sampling`'s. If sharded, every rank must call this."""
    for name in options:
        check_choice("option", name, [*(field.name for field in fields(Sampling)), "system", "tools", "raw", "on_text"])
    prompter = Prompter.as_trained(tokenizer, data, raw=raw)
    ids = prompter.encode(prompt, system=system, tools=tools)
    return complete(model, prompter, [ids], Sampling(**options), on_text)[0].text


def complete(
    model: Any,
    prompter: Prompter,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    on_text: Callable[[str], Any] | None = None,
) -> list[Completion]:
    """One batch. `on_text` gets a single prompt's answer piece by piece."""
    room = min(room_after(model, ids, sampling.max_new_tokens) for ids in prompts)
    if room < sampling.max_new_tokens and len(prompts) > 1:  # a long prompt must not cut its neighbours' answers
        return [complete(model, prompter, [ids], sampling)[0] for ids in prompts]
    stops = prompter.stops | (set(stop_ids(model.generation_config)) if prompter.tokenizer is not None else set())
    device, width, pad = device_of(model), max(map(len, prompts)), min(stops, default=0)
    padded = torch.tensor([[pad] * (width - len(ids)) + ids for ids in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device)
    with undisturbed(model), quietly():
        _seed(device, secrets.randbits(63) if sampling.seed is None else sampling.seed)
        output = model.generate(
            input_ids=padded,
            attention_mask=mask,
            max_new_tokens=room,
            eos_token_id=sorted(stops) or None,
            pad_token_id=pad,
            use_cache=True,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            synced_gpus=is_sharded(model),
            streamer=on_text and _Pieces(prompter, prompts[0], stops, on_text),
            **sampling.arguments(),
            **{name: False for name in _EXTRA_OUTPUTS if getattr(model.config.get_text_config(), name, False)},
        )
    completions = []
    for ids, tokens in zip(prompts, output[:, width:].tolist(), strict=True):
        end = next((index for index, token in enumerate(tokens) if token in stops), len(tokens))
        completions.append(Completion(prompter.decode(tokens[:end], after=ids), end < len(tokens)))
    return completions


def room_after(model: Any, ids: Sequence[int], wanted: int) -> int:
    """How many of the wanted tokens fit after this prompt."""
    positions, vocabulary = max_positions(model.config), model.get_input_embeddings().weight.shape[0]
    if max(ids) >= vocabulary:
        raise UserError(f"The prompt holds token id {max(ids)}, but the model's vocabulary has {vocabulary} tokens.")
    if positions is not None and len(ids) >= positions:
        raise UserError(
            f"The prompt has {len(ids):,} tokens, which leaves none of the model's {positions:,} to answer."
        )
    return wanted if positions is None else min(wanted, positions - len(ids))


def _seed(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` would also reseed devices whose state is not put back."""
    state = torch.Generator(device).manual_seed(seed).get_state()
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


class _Pieces(BaseStreamer):
    """The pieces add up to the completion's text, which has no stop token and no half of a character."""

    def __init__(self, prompter: Prompter, prompt: list[int], stops: set[int], send: Callable[[str], Any]) -> None:
        self._prompter, self._prompt, self._stops, self._send = prompter, prompt, stops, send
        self._tokens: list[int] | None = None
        self._sent = 0

    def put(self, value: torch.Tensor) -> None:
        if self._tokens is None:  # the prompt comes first
            self._tokens = []
            return
        self._tokens += [token for token in value.flatten().tolist() if token not in self._stops]
        self._send_new(self._prompter.decode(self._tokens, self._prompt).rstrip("\ufffd"))

    def end(self) -> None:
        self._send_new(self._prompter.decode(self._tokens or [], self._prompt))

    def _send_new(self, text: str) -> None:
        if len(text) > self._sent:
            self._send(text[self._sent :])
            self._sent = len(text)
