"""A whole model as the contents of a GGUF file, and the context length with which it answers as trained."""

import os
from typing import NamedTuple

import gguf
from gguf import GGMLQuantizationType, Keys
from transformers import PreTrainedConfig

from lightning_lora._export.gguf.families import family_of, lost_window
from lightning_lora._export.gguf.family import Family, UnsupportedError
from lightning_lora._export.gguf.file import F32, Contents, Metadata
from lightning_lora._export.gguf.prompting import Prompting
from lightning_lora._export.gguf.rope import rope_of
from lightning_lora._export.gguf.vocabulary import vocabulary_metadata
from lightning_lora._export.gguf.weights import Weights
from lightning_lora._hub.source import max_positions
from lightning_lora._system.logging import notice
from lightning_lora.errors import UserError

_USUAL_CONTEXT = 4096


def model_contents(weights: Weights, prompting: Prompting, kind: GGMLQuantizationType) -> Contents:
    """No weight is read until the tensors are."""
    trained = {token for rows in weights.bundle.tokens.values() for token in rows.ids}
    special = {number for number, token in prompting.tokenizer.added_tokens_decoder.items() if token.special}
    vocabulary = vocabulary_metadata(
        prompting.tokenizer,
        weights.rows,
        os.path.basename(os.path.normpath(weights.source.name)),
        hidden=special - trained | set(prompting.stops),  # a special token that was trained may be part of an answer
        starts_with_marker=prompting.starts_with_marker,
    )
    metadata: Metadata = {Keys.General.TYPE: gguf.GGUFType.MODEL, **storage_metadata(kind)}
    metadata |= weights.settings | prompting.metadata() | vocabulary
    if (limit := _length_limit(weights.family, weights.config)) is not None:  # for a server that is given no context
        positions = max_positions(weights.config) or limit.tokens
        metadata[Keys.LLM.CONTEXT_LENGTH.format(arch=weights.arch)] = min(positions, limit.tokens)
    tensors = ((name, tensor) for name, tensor, _ in weights.tensors())
    return Contents(weights.family.name, metadata, weights.shapes, tensors)


def storage_metadata(kind: GGMLQuantizationType) -> Metadata:
    file_type = gguf.LlamaFileType["ALL_F32" if kind == F32 else f"MOSTLY_{kind.name}"]
    return {Keys.General.FILE_TYPE: int(file_type), Keys.General.QUANTIZATION_VERSION: gguf.GGML_QUANT_VERSION}


class _Limit(NamedTuple):
    """The length up to which llama.cpp computes as training did."""

    tokens: int
    cause: str


def check_length(family: Family, config: PreTrainedConfig, longest: int) -> None:
    limit = _length_limit(family, config)
    if limit is not None and longest - 1 > limit.tokens:  # a row's last token is no input
        raise UserError(
            f"{limit.cause}, and training had rows of {longest:,}. It would answer those differently. "
            "Serve the output of merge, or train on shorter rows."
        )


def serving_context(whole: PreTrainedConfig, longest: int) -> int:
    """Room for the `longest` row of training and as much again, within what llama.cpp computes as training did."""
    config = whole.get_text_config()
    wanted = max(_USUAL_CONTEXT, 2 * longest)
    context = min(wanted, max_positions(config) or wanted)
    try:
        family = family_of(whole)
        rope = rope_of(family, config)
    except UnsupportedError:  # llama.cpp's converter writes it
        return context
    check_length(family, config, longest)
    if (limit := _length_limit(family, config)) is not None:
        notice(f"{limit.cause}, so keep the context within that length.")
        context = min(context, limit.tokens)
    if (switch := rope.switches_above) is not None and longest <= switch:
        notice(f"With a context above {switch:,}, llama.cpp uses LongRoPE factors that training never did.")
        context = min(context, switch)
    return context


def _length_limit(family: Family, config: PreTrainedConfig) -> _Limit | None:
    limits = []
    if (window := lost_window(family, config)) is not None:
        limits.append(_Limit(window, f"llama.cpp does not apply this model's sliding window of {window:,} tokens"))
    if (length := rope_of(family, config).drifts_above) is not None:
        limits.append(_Limit(length, f"llama.cpp's YaRN is close to this model's only up to {length:,} tokens"))
    return min(limits, default=None)
