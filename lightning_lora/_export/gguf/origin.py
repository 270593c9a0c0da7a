"""A quick check that a GGUF file was made from the run that it is said to be from."""

from collections.abc import Iterator

import torch.nn.functional as F
from gguf import Keys

from lightning_lora._export.gguf.adapter import adapter_contents
from lightning_lora._export.gguf.compare_weights import check_comparable, compare_weights
from lightning_lora._export.gguf.family import UnsupportedError
from lightning_lora._export.gguf.file import F32, GGUFFile
from lightning_lora._export.gguf.weights import Weights
from lightning_lora._export.saved import SavedModel
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
from lightning_lora.errors import UserError

_MIN_COSINE = 0.999  # between an adapter's matrices: converters round them, and differ in where they keep the scale


def check_kind(file: GGUFFile, name: str, saved: SavedModel) -> None:
    if file.is_adapter and not saved.is_adapter:
        raise UserError(f"{name} is an adapter, and {saved.name} is a whole model. Give its run with {setting('run')}.")


def check_origin(file: GGUFFile, model: GGUFFile, saved: SavedModel) -> None:
    """Raises UserError if the weights are another model's. If `file` is an adapter, `model` is its base."""
    check_kind(file, str(file.path), saved)
    try:
        in_adapter = next(_adapter_problems(file, saved), None) if file.is_adapter else None
        in_model = None if in_adapter else _model_problem(model, saved, merged=not file.is_adapter)
    except UserError as error:
        reason = error.reason if isinstance(error, UnsupportedError) else str(error).rstrip(".")
        notice(f"It is not checked that {file.path} was made from {saved.name}, as {reason}.")
        return
    if in_model and file.is_adapter:
        raise UserError(
            f"{model.path} is not {saved.base.name}: {in_model}. Give a GGUF file of that with {setting('base')}."
        )
    if problem := in_adapter or in_model:
        raise UserError(
            f"{file.path} is not the model in {saved.name}: {problem}. "
            f"Name what it was made from with {setting('run')}, or check its conversion with verify."
        )


def _adapter_problems(file: GGUFFile, saved: SavedModel) -> Iterator[str]:
    contents = adapter_contents(Weights(saved), F32)
    if contents.shapes != file.shapes:
        yield "it adapts other layers, or has another rank"
    for name, tensor in contents.tensors:
        found, own = file.tensor(name).flatten(), tensor.float().flatten()
        if (found.any() or own.any()) and not F.cosine_similarity(found, own, dim=0, eps=1e-30) > _MIN_COSINE:
            yield f"its {name} is another"


def _model_problem(model: GGUFFile, saved: SavedModel, *, merged: bool) -> str | None:
    """Only the first and the last layer are read, which takes seconds where a large model would take minutes."""
    config = saved.whole_model.config().get_text_config()
    width, expected = model.get(Keys.LLM.EMBEDDING_LENGTH.format(arch=model.arch)), getattr(config, "hidden_size", None)
    if width and expected and width != expected:
        return f"its hidden size is {width}, not {expected}"
    weights = Weights(saved, merged=merged)
    check_comparable(model, weights)
    layers = {0, config.num_hidden_layers - 1}
    if (check := compare_weights(model, weights, layers)).passed:
        return None
    if weights.is_nf4 and compare_weights(model, Weights(saved, merged=merged, as_trained=False), layers).passed:
        notice(f"{model.path} lacks the NF4 rounding that training saw, so it is not quite the trained model.")
        return None
    return check.detail
