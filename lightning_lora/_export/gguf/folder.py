"""Writing the folder of a GGUF export, whole or not at all."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gguf import GGMLQuantizationType

from lightning_lora._export.bundle import Bundle
from lightning_lora._export.gguf.adapter import (
    NEEDS_NF4,
    TEMPLATE_FILE,
    adapter_contents,
    adapter_flags,
    write_template,
)
from lightning_lora._export.gguf.converter import Converter
from lightning_lora._export.gguf.file import F16, F32, write_gguf
from lightning_lora._export.gguf.locate import Located
from lightning_lora._export.gguf.model import model_contents, serving_context
from lightning_lora._export.gguf.modelfile import MODELFILE, modelfile
from lightning_lora._export.gguf.programs import find_program, find_server, quantize_file
from lightning_lora._export.gguf.prompting import Prompting
from lightning_lora._export.gguf.verify import GGUFVerifier
from lightning_lora._export.gguf.weights import Weights
from lightning_lora._export.saved import ADAPTER_FOLDER, SavedModel
from lightning_lora._export.verify import Check
from lightning_lora._generation.grammar import grammar_of
from lightning_lora._models.quantized.config import stored_as_nf4
from lightning_lora._stored.adapter_record import AnswerForm, DataSummary
from lightning_lora._system import shell
from lightning_lora._system.files import AnyPath, large_scratch_folder, new_folder, write_json, write_text
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError, check_choice

GRAMMAR_FILE = "answers.gbnf"
SCHEMA_FILE = "answers.schema.json"
_FLOATS = ("f32", "f16", "bf16")
_WRITTEN_HERE = (*_FLOATS, "q8_0", "q4_0")
_K_QUANTS = ("q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k")


@dataclass(frozen=True)
class _Model:
    write: Callable[[Path], None]
    storage: str
    arch: str
    prompting: Prompting
    context: int


def choose_storage(quantize: str | None, *, is_adapter: bool, by_converter: bool) -> str:
    storage = str(quantize or ("f32" if is_adapter else "f16")).lower()
    if is_adapter:
        check_choice("quantize for an adapter:", storage, _FLOATS)
    check_choice("quantize", storage, (*_WRITTEN_HERE, *_K_QUANTS))
    if by_converter:
        find_server()
        _converters_quantizer()
    elif storage in _K_QUANTS:
        _quantizer(storage)
    return storage


def write_model(saved: SavedModel, target: AnyPath, storage: str, form: AnswerForm | None) -> Json:
    weights, prompting = Weights(saved), Prompting.of(saved)
    kind = F16 if storage in _K_QUANTS else GGMLQuantizationType[storage.upper()]
    contents = model_contents(weights, prompting, kind)

    def write(path: Path) -> None:
        write_gguf(path, contents, kind)
        if storage in _K_QUANTS:
            floats = path.rename(path.with_name("floats"))
            quantize_file(_quantizer(storage), floats, path, storage)
            floats.unlink()

    model = _Model(write, storage, weights.arch, prompting, _context(saved))
    return _describe(saved) | _write_folder(saved, target, model, form)


def write_converted(converter: Converter, target: AnyPath, storage: str, form: AnswerForm | None) -> Json:
    """As `write_model`. Nothing is written unless llama.cpp runs the converter's unrounded file as it was trained."""
    saved = converter.saved
    prompting = Prompting.of(saved)
    context = _context(saved)
    with large_scratch_folder() as scratch:
        converted = converter.convert(scratch, in_f32=storage in ("f32", "bf16"))
        arch, exact = converted.arch, scratch / "exact.gguf"
        write_gguf(exact, converted.contents(prompting), F32)
        checks = _verify_converted(exact, saved)

        def write(path: Path) -> None:  # llama-quantize knows which tensors of an architecture must stay as they are
            quantize_file(_converters_quantizer(), exact, path, storage)

        facts = _write_folder(saved, target, _Model(write, storage, arch, prompting, context), form)
    return _describe(saved) | facts | {"checks": [check._asdict() for check in checks]}


def _verify_converted(path: Path, saved: SavedModel) -> list[Check]:
    verifier = GGUFVerifier(Located(path.name, path, saved.name, None), saved, None)
    checks = [check for check in verifier.run() if check.name != "weights"]  # the converter is their only source
    # An effect that is lost is a matter of training or of rounding, and not of the conversion.
    wrong = [check for check in checks if check.passed is False and check.name != "effect"]
    wrong = wrong or [check for check in checks if check.name == "outputs" and not check.passed]
    if wrong:
        details = "".join(f"\n  {check.name}: {check.detail}" for check in wrong)
        raise UserError(
            f"In llama.cpp, the converter's file is not the model that was trained, so nothing is written:{details}\n"
            "Use a converter and a llama-server of one recent version, or serve the output of merge."
        )
    return checks


def _write_folder(saved: SavedModel, target: AnyPath, model: _Model, form: AnswerForm | None) -> Json:
    """The merged model, a Modelfile, and the adapter that `verify` and `evaluate` compare them with."""
    name = _short_name(saved)
    file = target / f"{name}-{model.storage}.gguf"
    serve = [shell.command("llama-server", "--model", file, "--jinja", "--ctx-size", model.context)]
    try:
        for_ollama = modelfile(model.prompting, model.arch, file.name, model.context)
        tagged = f"{name}:{model.storage}"
        serve += [shell.command("ollama", "create", tagged, "-f", target / MODELFILE), f"ollama run {tagged}"]
    except UserError as error:
        for_ollama = None
        notice(f"No Modelfile is written, since Ollama would not answer as in training: {error}.")

    with new_folder(target, last=file.name) as scratch:
        model.write(written := scratch / file.name)
        if for_ollama is not None:
            (scratch / MODELFILE).write_text(for_ollama, encoding="utf-8", newline="")
        size = written.stat().st_size
        _keep_adapter(saved, scratch)
        _write_constraint(form, scratch)
    facts = {"modelfile": for_ollama and str(target / MODELFILE), "serve": serve}
    return _describe_file(file, size, model.storage) | facts | _constrained(form, serve[0], target)


def write_adapter(saved: SavedModel, target: AnyPath, storage: str, form: AnswerForm | None) -> Json:
    weights, prompting, kind = Weights(saved), Prompting.of(saved), GGMLQuantizationType[storage.upper()]
    contents = adapter_contents(weights, kind)
    if weights.rounds_to_nf4:
        raise UserError(
            f"{saved.name} cannot be served as a GGUF adapter: {NEEDS_NF4}. "
            f"{setting('format', 'gguf')} gives the trained one."
        )
    context = _context(saved)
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
    return _describe(saved) | _describe_file(file, size, storage) | facts | _constrained(form, serve, target)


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


def _describe(saved: SavedModel) -> Json:
    base = saved.whole_model
    is_nf4 = stored_as_nf4(base.config()) or (saved.is_adapter and bool(saved.record.quantize))
    layers = len(Bundle.load(saved.folder)) if saved.is_adapter else 0
    return {"layers": layers, "base": base.name, "trained_on_nf4": is_nf4}


def _describe_file(file: AnyPath, size: int, storage: str) -> Json:
    return {"file": str(file), "bytes": size, "quantize": storage}


def _context(saved: SavedModel) -> int:
    return serving_context(saved.whole_model.config(), (saved.record.data or DataSummary()).longest)


def _keep_adapter(saved: SavedModel, folder: Path) -> None:
    if saved.is_adapter:
        saved.copy_to(folder / ADAPTER_FOLDER, hide_base_folder=True)


def _quantizer(storage: str) -> str:
    return find_program("llama-quantize", f"Unlike {', '.join(_WRITTEN_HERE)}, {setting('quantize', storage)}")


def _converters_quantizer() -> str:
    return find_program("llama-quantize", setting("converter"))


def _short_name(saved: SavedModel) -> str:
    """The run's, in the letters that Ollama allows."""
    path = Path(os.path.abspath(saved.name))
    parts = [path.name.removesuffix(".ckpt"), *(parent.name for parent in path.parents)]
    name = next((part for part in parts if part not in (ADAPTER_FOLDER, "checkpoints", "last")), "")
    return re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-.")[:60] or "model"
