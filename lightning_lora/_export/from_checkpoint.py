"""A LoRAModule's checkpoint, or a run's folder, in the place of an adapter's folder."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lightning_lora._adapters.experts import PARAMETER_KINDS
from lightning_lora._adapters.kinds import ADAPTER_KINDS
from lightning_lora._adapters.tokens import IDS, ROWS
from lightning_lora._chat.preamble import remove_preamble
from lightning_lora._export.bundle import Bundle, LayerWeights
from lightning_lora._export.install import attach
from lightning_lora._export.peft_config import CONFIG_FILE
from lightning_lora._export.peft_weights import Rows
from lightning_lora._export.tokenizer_files import tokenizer_files, write_files
from lightning_lora._export.writer import Export
from lightning_lora._hub.source import ModelSource
from lightning_lora._models.load import load_weights
from lightning_lora._models.structure import leaf, plain_path
from lightning_lora._stored.adapter_record import AdapterRecord
from lightning_lora._stored.checkpoint import PROMPTING_KEY, open_checkpoint
from lightning_lora._stored.lookup import find_run, read_record, write_run
from lightning_lora._stored.parsing import parse
from lightning_lora._stored.run_record import RUN_FILE, DataRecords
from lightning_lora._system.checkpoint_io import KEY
from lightning_lora._system.devices import DTYPES
from lightning_lora._system.files import exists, is_url, local_copy, to_path
from lightning_lora._system.logging import notice
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

_SAME_IN_BOTH = ("quantize", "dtype", "nf4_experts", "base_weights", "rebuilt_tokenizer", "training", "writer")


class PeftAdapterBundle(Bundle):
    """Collects LoRA matrices by layer path, and saves or loads them as a folder that stock PEFT reads."""

    @classmethod
    def load(cls, dir: str | os.PathLike[str]) -> Self:
        """An adapter that we or stock PEFT saved, a run's folder or a checkpoint."""
        return super().load(adapter_folder(dir))


def is_checkpoint(name: str) -> bool:
    return name.endswith(".ckpt") and not os.path.isdir(name)


def adapter_folder(name: str | os.PathLike[str]) -> str:
    """For a run, its adapter's folder, and for a checkpoint a temporary one. Any other name is returned as it is."""
    name = os.path.expanduser(name)
    if is_checkpoint(name):
        return str(_unpack(name))
    if exists(to_path(name) / "config.yaml") and exists(to_path(name) / "adapter" / CONFIG_FILE):
        return f"{name.rstrip('/')}/adapter" if is_url(name) else os.path.join(name, "adapter")
    return name


def add_probe(folder: Path, base: ModelSource, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Load a checkpoint's model on the CPU, and write its `folder` again as AdapterExport would have."""
    bundle, record = Bundle.load(folder), read_record(folder)
    dtype, cpu = DTYPES[record.dtype or "float32"], torch.device("cpu")
    model = load_weights(base, record.quantize, dtype, cpu, float_experts=record.has_float_experts)
    attach(bundle, model)
    name = os.path.abspath(base.name) if base.is_folder else base.name
    files = tokenizer_files(tokenizer, model.config)
    Export(model, name, base.commit(), tokenizer, files, record, find_run(folder, folder.parent)).write(folder)


def _unpack(name: str) -> Path:
    """It needs no base, and lasts as long as this process."""
    _, checkpoint = open_checkpoint(name, "cpu")
    entry, scratch = checkpoint[KEY], Path(tempfile.mkdtemp(prefix="lightning-lora-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    _bundle(name, entry, checkpoint["state_dict"]).save(folder := scratch / "adapter")
    if prompting := entry[PROMPTING_KEY]:
        records, files = parse(DataRecords, prompting["records"], name), prompting["tokenizer_files"]
    else:
        records, files = _prompting_of_run(name)
    write_files(files, folder)
    if records.run is not None:
        write_run(records.run, scratch / RUN_FILE)
    stored = {key: entry[key] for key in _SAME_IN_BOTH} | {"step": checkpoint["global_step"]}
    record = parse(AdapterRecord, stored, name)
    run_id = None if records.run is None else records.run.id
    replace(record, prompt=records.prompt, data=records.summary, run=run_id).write(folder)
    return folder


def _bundle(name: str, entry: Json, state: Mapping[str, Tensor]) -> Bundle:
    common = ADAPTER_KINDS[entry["adapter_kind"]](entry["rank"], entry["alpha"], entry["dropout"], entry["rslora"])
    options = {"revision": entry["revision"], "rslora": common.rslora, "dropout": common.dropout}
    bundle = Bundle(common.rank, common.alpha, entry["base"], **options)
    left = {plain_path(key).removeprefix("model."): tensor for key, tensor in state.items() if key.startswith("model.")}
    for path, (rank, alpha) in entry["layers"].items():
        tensors = {part: left.pop(f"{path}.{part}") for part in common.tensor_names if f"{path}.{part}" in left}
        kind = PARAMETER_KINDS.get(entry["parameter_kinds"].get(path), type(common))
        bundle.layers[path] = LayerWeights(kind(int(rank), alpha, common.dropout, common.rslora), tensors)
    for path in [key.removesuffix(f".{ROWS}") for key in left if key.endswith(f".{ROWS}")]:
        bundle.tokens[path] = Rows(left.pop(f"{path}.{IDS}").tolist(), left.pop(f"{path}.{ROWS}"))
    for path in entry["stored_weights"]:
        bundle.stored[path] = {leaf(key): left.pop(key) for key in list(left) if key.startswith(f"{path}.")}
    for path in entry["modules_to_save"]:
        keys = [key for key in left if key.startswith(f"{path}.")]
        bundle.modules[path] = {key.removeprefix(f"{path}."): left.pop(key) for key in keys}
    if left:
        raise UserError(f"{name} also holds {min(left)}, which an adapter would lose. Use load_from_checkpoint.")
    return bundle


def _prompting_of_run(name: str) -> tuple[DataRecords, dict[str, bytes]]:
    """For a checkpoint that does not hold its tokenizer's settings. Its run's adapter does."""
    run = to_path(name).absolute().parent.parent
    if not (exists(run / "config.yaml") and exists(run / "adapter" / CONFIG_FILE)):
        notice(f"{name} does not say how its data was prompted, so the base's own tokenizer and template are used.")
        return DataRecords(), {}
    adapter = local_copy(str(run / "adapter"))
    record, tokenizer = read_record(adapter), ModelSource(str(adapter)).tokenizer()
    remove_preamble(tokenizer)
    return DataRecords(record.prompt, record.data, find_run(adapter, run)), tokenizer_files(tokenizer)
