"""Which ways of batching give a prompt the answer that transformers' `generate` gives it alone."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from lightning_lora._generation.attention import DECODING_ATTENTION
from lightning_lora._generation.batch import RunningBatch, TokenSequence
from lightning_lora._generation.request import Sampling, generate_arguments
from lightning_lora._models.attention_interface import attention_set
from lightning_lora._models.sharding import is_sharded
from lightning_lora._models.structure import device_of
from lightning_lora._models.traits import ModelTraits
from lightning_lora._models.trial import Failure, agree, attempt, has_exact_float32, trial_tokens
from lightning_lora._system.logging import notice, quietly

# Settings of a generation config that do more than process one row's logits.
_OTHER_DECODING = {"guidance_scale", "max_time", "stop_strings", "token_healing", "prefill_chunk_size", "use_mtp"}
_OTHER_DECODING |= {"prompt_lookup_num_tokens", "assistant_early_exit", "penalty_alpha", "dola_layers"}
_OTHER_DECODING |= {"watermarking_config"}

# Each model is tried once.
_cache_bytes = WeakKeyDictionary[nn.Module, int | None]()
_ignores_padding = WeakKeyDictionary[nn.Module, bool]()


def cache_bytes_per_token(model: PreTrainedModel) -> int | None:
    """In continuous batching, or None if the model cannot use that. Call it in eval mode."""
    if not (decodes_as_usual(model) and _attends_as_usual(model)):
        return None
    if model not in _cache_bytes:
        _cache_bytes[model] = _try_continuous(model)
    return _cache_bytes[model]


def may_pad(model: PreTrainedModel, length: int) -> bool:
    """False if padding to this length is known to change answers, as it does RWKV's. Call it in eval mode."""
    if not decodes_as_usual(model):
        return True
    if length >= ModelTraits(model).temperature_limit:
        return False  # a query's index counts the padding
    if model not in _ignores_padding:
        _ignores_padding[model] = _try_padding(model)
    return _ignores_padding[model]


def decodes_as_usual(model: PreTrainedModel) -> bool:
    if not isinstance(model, PreTrainedModel) or is_sharded(model):
        return False
    if getattr(model.generate, "__func__", None) is not GenerationMixin.generate:
        return False
    config = model.generation_config
    has_usual_cache = config.cache_implementation in (None, "dynamic", "hybrid")
    return has_usual_cache and not any(getattr(config, name, None) for name in _OTHER_DECODING)


def _attends_as_usual(model: PreTrainedModel) -> bool:
    """Whether tokens meet only in transformers' attention interface, with keys and values as their only state."""
    traits = ModelTraits(model)
    if not model.is_backend_compatible() or traits.has_mixers:
        return False
    if traits.length_setting or traits.has_chunked_attention or traits.temperature_limit < math.inf:
        return False
    return traits.takes("position_ids", "logits_to_keep") and traits.caches_only_keys_and_values


def _try_continuous(model: PreTrainedModel) -> int | None:
    """Decodes two tokens of one prompt beside another, after a shared prefix, and compares them with it alone."""
    ids, other = _trial_prompts(model)
    first_token, expected = _stock_steps(model, [ids])
    result = attempt(_continuous_steps, model, ids, other, first_token)
    if isinstance(result, Failure):
        reason = result.reason("it")
    else:
        found, token_bytes = result
        if token_bytes and _logits_agree(model, found, expected):
            return token_bytes
        reason = "it changed the model's logits in a trial"
    notice(f"{type(model).__name__} answers in padded batches, which is slower than continuous batching: {reason}.")
    return None


def _try_padding(model: PreTrainedModel) -> bool:
    ids, longer = _trial_prompts(model)
    token, expected = _stock_steps(model, [ids])
    padded_token, found = _stock_steps(model, [ids, longer])
    steps = 2 if token == padded_token else 1  # rounding can decide between two likely tokens
    if _logits_agree(model, found[:steps], expected[:steps]):
        return True
    notice(f"A padded batch changes the answers of {type(model).__name__}, so it answers one prompt at a time.")
    return False


def padded_inputs(prompts: Sequence[list[int]], pad: int, device: torch.device) -> dict[str, Tensor]:
    width = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[pad] * (width - len(ids)) + ids for ids in prompts], device=device),
        "attention_mask": torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device),
    }


def _trial_prompts(model: PreTrainedModel) -> tuple[list[int], list[int]]:
    """They begin with the same two tokens, and the second is longer."""
    ids = trial_tokens(model, 13).tolist()
    return ids[:5], ids[:2] + ids[5:]


def _continuous_steps(model: PreTrainedModel, ids: list[int], other: list[int], first_token: int) -> tuple[Tensor, int]:
    """The logits of the first two steps of `ids`, and the cache's bytes for each token."""
    with quietly(), attention_set(model, DECODING_ATTENTION):
        batch = RunningBatch(model, prefix=ids[:2])
        sequence = TokenSequence(ids)
        first = batch.step([], [TokenSequence(other), sequence])[1]
        sequence.ids.append(first_token)
        second = batch.step([sequence], [])[0]
    return torch.stack([first, second]), batch.cache.rows.bytes_per_token


def _stock_steps(model: PreTrainedModel, prompts: Sequence[list[int]]) -> tuple[int, Tensor]:
    """For the first prompt, the first token that `generate` chooses, and the logits of its first two steps."""
    arguments = generate_arguments(Sampling(), set()) | {"return_dict_in_generate": True, "output_logits": True}
    arguments |= {"min_new_tokens": 2, "max_new_tokens": 2, **ModelTraits(model).extra_outputs_off}
    inputs = padded_inputs(prompts, 0, device_of(model))
    with quietly():
        output = model.generate(**inputs, **arguments)  # type: ignore[operator]
    return int(output.sequences[0, -2]), torch.stack([logits[0] for logits in output.logits])


def _logits_agree(model: PreTrainedModel, found: Tensor, expected: Tensor) -> bool:
    return agree(_centred(found), _centred(expected), _tolerance(model))


def _centred(logits: Tensor) -> Tensor:
    """A shift of all logits changes no answer."""
    log_probs = logits.log_softmax(-1).nan_to_num(nan=torch.nan, neginf=0)
    return log_probs - log_probs.mean(-1, keepdim=True)


def _tolerance(model: PreTrainedModel) -> float:
    device = device_of(model)
    has_16_bits = any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters())
    if has_16_bits or torch.is_autocast_enabled(device.type):
        return 0.1
    return 2e-4 if has_exact_float32(device) else 0.01
