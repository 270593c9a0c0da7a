"""What the export command does: find the adapter, and write it in one of the formats."""

import os
from dataclasses import replace

from lightning_lora._evaluation.run_data import RunData
from lightning_lora._export.bundle import Bundle
from lightning_lora._export.contents import own_contents
from lightning_lora._export.gguf import folder as gguf_folder
from lightning_lora._export.gguf.converter import find_converter
from lightning_lora._export.gguf.images import refuse_images
from lightning_lora._export.peft_config import CONFIG_FILE
from lightning_lora._export.saved import refuse_failed_run
from lightning_lora._runs.folder import RunFolder
from lightning_lora._stored.adapter_record import DataSummary
from lightning_lora._system.files import check_writable, exists, new_folder, refuse_unless_empty, to_path
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.commands._converting import converter_for
from lightning_lora.commands._opening import open_saved
from lightning_lora.commands._options import Name, Opening
from lightning_lora.errors import UserError


def write_export(
    source: Name, out: Name, format: str, quantize: str | None, converter: Name | None, opening: Opening
) -> Json:
    script = None if converter is None else find_converter(converter)
    storage = gguf_folder.choose_storage(quantize, is_adapter=format == "gguf-adapter", by_converter=bool(script))
    check_writable(target := to_path(out))
    if target.suffix.lower() == ".gguf":
        way_out = f"Try {target.with_suffix('')}" + (f", with {setting('format', 'gguf')}" if format == "peft" else "")
        raise UserError(f"{setting('out')} names a folder, since other files go with the GGUF file. {way_out}.")
    refuse_unless_empty(target)
    run = RunFolder(os.path.expanduser(source))
    if exists(run.last_checkpoint) and not exists(run.adapter / CONFIG_FILE):
        refuse_failed_run(run.path)
        notice(f"{run.path} has no adapter yet, so its last checkpoint is exported.")
        source = str(run.last_checkpoint)
    saved = open_saved(source, opening, with_probe=True)
    if not saved.is_adapter and format != "gguf":
        raise UserError(f"{saved.name} is a whole model. Give a checkpoint, or the folder of a fit.")
    if not saved.is_adapter and opening.base is not None:
        raise UserError(f"{saved.name} is a whole model, and is converted as it is. Leave {setting('base')} out.")
    result: Json = {"out": str(target), "format": format, "step": saved.record.step}
    result["includes"] = own_contents(saved.record, saved.named_base[0] if format == "peft" else None)
    if format != "peft":
        refuse_images(saved.record.prompt)
        if saved.is_adapter:
            saved.check_base()
        write = gguf_folder.write_model if format == "gguf" else gguf_folder.write_adapter
        form = RunData(saved).answer_form
        with_form = replace(saved.record, data=replace(saved.record.data or DataSummary(), answers=form))
        result["includes"] = own_contents(with_form)
        if script is not None:
            return result | gguf_folder.write_converted(converter_for(script, saved, opening), target, storage, form)
        return result | write(saved, target, storage, form)
    if opening.base is not None and not saved.is_checkpoint:
        raise UserError(f"{saved.name} is an adapter already, and is copied as it is. Leave {setting('base')} out.")
    layers = len(Bundle.load(saved.folder))
    with new_folder(target, last=CONFIG_FILE) as scratch:
        saved.copy_to(scratch)
    return result | {"layers": layers}
