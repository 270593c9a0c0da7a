"""The export command: a PEFT folder or a GGUF file, from a checkpoint or a run."""

import os

from lightning_lora._export.bundle import PeftAdapterBundle
from lightning_lora._export.contents import own_contents
from lightning_lora._export.gguf import folder as gguf_folder
from lightning_lora._export.peft_config import CONFIG_FILE
from lightning_lora._export.saved import SavedModel, refuse_failed_run
from lightning_lora._runs.folder import RunFolder
from lightning_lora._system.files import check_writable, exists, new_folder, refuse_unless_empty, to_path
from lightning_lora._system.logging import notice
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError, check_choice


def export(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str = "peft",
    quantize: str | None = None,
    base: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> Json:
    """Write the export, whole or not at all. Returns `out`, `format`, `step`, `layers` and `includes`, for JSON.

    For GGUF it also returns `file`, `bytes`, `quantize`, `base`, `trained_on_nf4`, `modelfile`, and in `serve` the
    commands that serve it.

    Args:
        source: A checkpoint, or a run's folder. A run that has no adapter yet gives that of its last checkpoint.
            The format gguf also takes a whole model.
        out: A new or empty folder.
        format: peft, the folder that AdapterExport writes; gguf, the merged model; or gguf-adapter.
        quantize: How a GGUF file stores its weights, such as q8_0. Default: f16, and f32 for an adapter.
        base: Where the base is now, if not where it says.
        revision: The branch, tag or commit, where `source` is an adapter on the hub.
        trust_remote_code: Whether the base may run Python code of its own.
        allow_pickle: Whether to load a base that has only pytorch_model.bin.
    """
    check_choice("format", format, ("peft", "gguf", "gguf-adapter"))
    if format == "peft" and quantize is not None:
        raise UserError("--quantize is for GGUF files. Add --format gguf, or leave it out.")
    storage = gguf_folder.choose_storage(quantize, is_adapter=format == "gguf-adapter")
    check_writable(target := to_path(out))
    if format != "peft" and target.suffix.lower() == ".gguf":
        raise UserError(f"--out names a folder, since other files go with the GGUF file. Try {target.with_suffix('')}.")
    refuse_unless_empty(target)
    run = RunFolder(os.path.expanduser(source))
    if exists(run.last_checkpoint) and not exists(run.adapter / CONFIG_FILE):
        refuse_failed_run(run.path)
        notice(f"{run.path} has no adapter yet, so its last checkpoint is exported.")
        source = str(run.last_checkpoint)
    saved = SavedModel(source, base, revision, trust_remote_code, allow_pickle, with_probe=True)
    if not saved.is_adapter and format != "gguf":
        raise UserError(f"{saved.name} is a whole model. Give a checkpoint, or the --out of a fit.")
    if not saved.is_adapter and base is not None:
        raise UserError(f"{saved.name} is a whole model, and is converted as it is. Leave --base out.")
    result: Json = {"out": str(target), "format": format, "step": saved.record.step}
    result["includes"] = own_contents(saved.record, saved.named_base[0] if format == "peft" else None)
    if format != "peft":
        if saved.is_adapter:
            saved.check_base()
        write = gguf_folder.write_model if format == "gguf" else gguf_folder.write_adapter
        return result | write(saved, target, storage)
    if base is not None and not saved.is_checkpoint:
        raise UserError(f"{saved.name} is an adapter already, and is copied as it is. Leave --base out.")
    layers = len(PeftAdapterBundle.load(saved.folder))
    with new_folder(target, last=CONFIG_FILE) as scratch:
        saved.copy_to(scratch)
    return result | {"layers": layers}
