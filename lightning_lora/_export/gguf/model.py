"""A whole model as the contents of a GGUF file, and the context length with which it answers as trained."""

import os

import gguf
from gguf import GGMLQuantizationType, Keys
from transformers import PreTrainedConfig

from lightning_lora._export.gguf.families import lost_window
from lightning_lora._export.gguf.family import Family
from lightning_lora._export.gguf.file import F32, Contents, Metadata
from lightning_lora._export.gguf.prompting import Prompting
from lightning_lora._export.gguf.vocabulary import vocabulary_metadata
from lightning_lora._export.gguf.weights import Weights
from lightning_lora._hub.source import max_positions
from lightning_lora._system.logging import notice
from lightning_lora.errors import UserError

_USUAL_CONTEXT = 4096
_LACKS_WINDOW = "llama.cpp does not apply this model's sliding window of {:,} tokens"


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
    tensors = ((name, tensor) for name, tensor, _ in weights.tensors())
    return Contents(weights.family.name, metadata, weights.shapes, tensors)


def storage_metadata(kind: GGMLQuantizationType) -> Metadata:
    file_type = gguf.LlamaFileType["ALL_F32" if kind == F32 else f"MOSTLY_{kind.name}"]
    return {Keys.General.FILE_TYPE: int(file_type), Keys.General.QUANTIZATION_VERSION: gguf.GGML_QUANT_VERSION}


def usual_context(config: PreTrainedConfig, longest: int) -> int:
    """Room for the `longest` row of training, and as much again."""
    wanted = max(_USUAL_CONTEXT, 2 * longest)
    return min(wanted, max_positions(config) or wanted)


def check_window(family: Family, config: PreTrainedConfig, longest: int) -> None:
    window = lost_window(family, config)
    if window is not None and longest - 1 > window:  # a row's last token is no input
        raise UserError(
            f"{_LACKS_WINDOW.format(window)}, and training had rows of {longest:,}. It would answer those differently."
        )


def serving_context(weights: Weights, longest: int) -> int:
    """The usual one, within what llama.cpp computes as training did."""
    context = usual_context(weights.config, longest)
    check_window(weights.family, weights.config, longest)
    if (window := lost_window(weights.family, weights.config)) is not None:
        notice(f"{_LACKS_WINDOW.format(window)}, so it answers as trained only up to that length.")
        context = min(context, window)
    if weights.rope.is_rounded:
        notice("llama.cpp rounds the ends of this model's YaRN ramp, so it drifts from training as a chat grows.")
    if (switch := weights.rope.switches_above) is not None and longest <= switch:
        notice(f"With a context above {switch:,}, llama.cpp uses LongRoPE factors that training never did.")
        context = min(context, switch)
    return context
