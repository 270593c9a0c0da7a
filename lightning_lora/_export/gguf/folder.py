"""Writing the folder of a GGUF export, whole or not at all."""

import os
import re
from pathlib import Path

from gguf import GGMLQuantizationType

from lightning_lora._export.gguf.adapter import (
    NEEDS_NF4,
    TEMPLATE_FILE,
    adapter_contents,
    adapter_flags,
    write_template,
)
from lightning_lora._export.gguf.file import F16, write_gguf
from lightning_lora._export.gguf.model import model_contents, serving_context
from lightning_lora._export.gguf.modelfile import MODELFILE, modelfile
from lightning_lora._export.gguf.programs import find_program, quantize_file
from lightning_lora._export.gguf.prompting import Prompting
from lightning_lora._export.gguf.weights import Weights
from lightning_lora._export.saved import ADAPTER_FOLDER, SavedModel
from lightning_lora._generation.grammar import grammar_of
from lightning_lora._stored.adapter_record import AnswerForm, DataSummary
from lightning_lora._system import shell
from lightning_lora._system.files import AnyPath, new_folder, write_json, write_text
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError, check_choice

GRAMMAR_FILE = "answers.gbnf"
SCHEMA_FILE = "answers.schema.json"
_FLOATS = ("f32", "f16", "bf16")
_WRITTEN_HERE = (*_FLOATS, "q8_0", "q4_0")
_K_QUANTS = ("q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k")


def choose_storage(quantize: str | None, *, is_adapter: bool) -> str:
    storage = str(quantize or ("f32" if is_adapter else "f16")).lower()
    if is_adapter:
        check_choice("quantize for an adapter:", storage, _FLOATS)
    check_choice("quantize", storage, (*_WRITTEN_HERE, *_K_QUANTS))
    if storage in _K_QUANTS:
        _quantizer(storage)
    return storage


def write_model(saved: SavedModel, target: AnyPath, storage: str, form: AnswerForm | None) -> Json:
    """The merged model, a Modelfile, and the adapter that `verify` and `evaluate` compare them with."""
    weights, prompting = Weights(saved), Prompting(saved)
    kind = F16 if storage in _K_QUANTS else GGMLQuantizationType[storage.upper()]
    contents = model_contents(weights, prompting, kind)
    context, name = serving_context(weights, (saved.record.data or DataSummary()).longest), _short_name(saved)
    file = target / f"{name}-{storage}.gguf"
    serve = [shell.command("llama-server", "--model", file, "--jinja", "--ctx-size", context)]
    try:
        for_ollama = modelfile(prompting, file.name, context)
        tagged = f"{name}:{storage}"
        serve += [shell.command("ollama", "create", tagged, "-f", target / MODELFILE), f"ollama run {tagged}"]
    except UserError as error:
        for_ollama = None
        notice(f"No Modelfile is written, since Ollama would not prompt as training did: {error}.")

    with new_folder(target, last=file.name) as scratch:
        write_gguf(written := scratch / file.name, contents, kind)
        if storage in _K_QUANTS:
            floats = written.rename(scratch / "floats")
            quantize_file(_quantizer(storage), floats, written, storage)
            floats.unlink()
        if for_ollama is not None:
            (scratch / MODELFILE).write_text(for_ollama, encoding="utf-8", newline="")
        size = written.stat().st_size
        _keep_adapter(saved, scratch)
        _write_constraint(form, scratch)
    facts = {"modelfile": for_ollama and str(target / MODELFILE), "serve": serve}
    return _describe(weights, file, size, storage) | facts | _constrained(form, serve[0], target)


def write_adapter(saved: SavedModel, target: AnyPath, storage: str, form: AnswerForm | None) -> Json:
    weights, prompting, kind = Weights(saved), Prompting(saved), GGMLQuantizationType[storage.upper()]
    contents = adapter_contents(weights, kind)
    if weights.rounds_to_nf4:
        raise UserError(
            f"{saved.name} cannot be served as a GGUF adapter: {NEEDS_NF4}. "
            f"{setting('format', 'gguf')} gives the trained one."
        )
    context = serving_context(weights, (saved.record.data or DataSummary()).longest)
    file = target / f"{_short_name(saved)}-lora-{storage}.gguf"
    with new_folder(target, last=file.name) as scratch:
        write_gguf(scratch / file.name, contents, kind)
        write_template(scratch, prompting)
        size = (scratch / file.name).stat().st_size
        _keep_adapter(saved, scratch)
        _write_constraint(form, scratch)
    flags = adapter_flags("BASE.gguf", file, target / TEMPLATE_FILE, prompting)
    serve = shell.command("llama-server", *flags, "--jinja", "--ctx-size", context)
    facts = {"modelfile": None, "serve": [serve]}
    return _describe(weights, file, size, storage) | facts | _constrained(form, serve, target)


def _write_constraint(form: AnswerForm | None, folder: Path) -> None:
    if form is not None:
        write_text(folder / GRAMMAR_FILE, grammar_of(form))
    if form is not None and form.schema is not None:
        write_json(folder / SCHEMA_FILE, form.schema)


def _constrained(form: AnswerForm | None, serve: str, target: AnyPath) -> Json:
    if form is None:
        return {"grammar": None, "serve_constrained": None}
    file = target / GRAMMAR_FILE
    return {"grammar": str(file), "serve_constrained": f"{serve} {shell.command('--grammar-file', file)}"}


def _describe(weights: Weights, file: AnyPath, size: int, storage: str) -> Json:
    facts = {"layers": len(weights.bundle), "base": weights.source.name, "trained_on_nf4": weights.is_nf4}
    return facts | {"file": str(file), "bytes": size, "quantize": storage}


def _keep_adapter(saved: SavedModel, folder: Path) -> None:
    if saved.is_adapter:
        saved.copy_to(folder / ADAPTER_FOLDER, hide_base_folder=True)


def _quantizer(storage: str) -> str:
    return find_program("llama-quantize", f"Unlike {', '.join(_WRITTEN_HERE)}, {setting('quantize', storage)}")


def _short_name(saved: SavedModel) -> str:
    """The run's, in the letters that Ollama allows."""
    path = Path(os.path.abspath(saved.name))
    parts = [path.name.removesuffix(".ckpt"), *(parent.name for parent in path.parents)]
    name = next((part for part in parts if part not in (ADAPTER_FOLDER, "checkpoints", "last")), "")
    return re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-.")[:60] or "model"
