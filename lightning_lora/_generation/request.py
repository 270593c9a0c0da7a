"""One prompt to answer, and how: its length limit, its stop tokens and its sampling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transformers import LogitsProcessor, PreTrainedModel

from lightning_lora._hub.source import max_positions
from lightning_lora._models.structure import embedding_rows
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError, check_number

_ONE_ANSWER = {"use_cache": True, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
_SEED_STRIDE = 0x1E3779B97F4A7C15  # odd, and far from any small multiple of itself
_MIN_TEMPERATURE = 1e-6  # below this, sampling is greedy anyway, or overflows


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
            check_number("top_k", self.top_k, at_least=0, whole=True)
        if self.top_p not in (None, 1):
            check_number("top_p", self.top_p, above=0, below=1)
        if self.seed is not None:
            check_number("seed", self.seed, at_least=0, below=2**63, whole=True)

    def arguments(self) -> Json:
        is_greedy = self.temperature is not None and self.temperature < _MIN_TEMPERATURE
        if is_greedy or (self.temperature, self.top_k or None, self.top_p) == (None, None, None):
            return {"do_sample": False}
        limits = {"top_k": self.top_k or 0, "top_p": float(self.top_p or 1)}
        return {"do_sample": True, "temperature": float(self.temperature or 1), **limits}


class PolicySampling(Sampling):
    """From the softmax at `temperature` and nothing else, as a policy gradient assumes, whatever the model's config."""

    def arguments(self) -> Json:
        off = dict.fromkeys(("min_p", "top_h", "min_new_tokens", "sequence_bias", "exponential_decay_length_penalty"))
        off |= dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "typical_p"), 1.0)
        off |= dict.fromkeys(("no_repeat_ngram_size", "min_length", "epsilon_cutoff", "eta_cutoff"), 0)
        return super().arguments() | off


def seed_of_prompt(seed: int, index: int) -> int:
    """With `seed + index`, the next seed would give repeated prompts the same samples again, one row earlier."""
    return (seed + index * _SEED_STRIDE) % 2**63


class Request(NamedTuple):
    number: int  # of the prompt, among those that were given
    ids: list[int]
    budget: int  # the most tokens in its answer
    seed: int
    guide: LogitsProcessor | None = None  # it comes after the others


# Gets the new tokens, which may go on after a stop token, and their log-probabilities where those are known.
OnAnswer = Callable[[Request, list[int], list[float] | None], object]


def generate_arguments(sampling: Sampling, stops: set[int]) -> Json:
    """For transformers' `generate`. The model's generation config supplies the rest."""
    ends = {"eos_token_id": sorted(stops) or None, "pad_token_id": min(stops, default=0)}
    return _ONE_ANSWER | sampling.arguments() | ends


def as_greedy(arguments: Json) -> Json:
    kept = {name: value for name, value in arguments.items() if name not in ("temperature", "top_k", "top_p")}
    return kept | {"do_sample": False}


def answer_budget(model: PreTrainedModel, ids: Sequence[int], wanted: int) -> int:
    """How many of the wanted tokens fit after this prompt."""
    positions, vocabulary = max_positions(model.config), embedding_rows(model)
    if max(ids) >= vocabulary:
        raise UserError(f"The prompt holds token id {max(ids)}, but the model's vocabulary has {vocabulary} tokens.")
    if positions is not None and len(ids) >= positions:
        raise UserError(f"The prompt has {len(ids):,} tokens, and fills all of the model's {positions:,} positions.")
    return wanted if positions is None else min(wanted, positions - len(ids))
