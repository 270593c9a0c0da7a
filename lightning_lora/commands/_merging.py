"""What the merge command does: write the merged weights, and the files that go with them."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from lightning_lora._export.bundle import Bundle
from lightning_lora._export.card_results import results_in, with_results
from lightning_lora._export.contents import own_contents
from lightning_lora._export.install import vocabulary_size
from lightning_lora._export.merge import MergedWeights, check_base
from lightning_lora._export.model_card import CARD_FILE, LoadOptions, merged_card
from lightning_lora._export.probe import PROBE_FILE
from lightning_lora._export.saved import GENERATION_FILE, SavedModel
from lightning_lora._export.shards import write_shards
from lightning_lora._export.stored_base import StoredBase
from lightning_lora._export.tokenizer_files import save_tokenizer, write_templates
from lightning_lora._hub.source import PROCESSOR_FILES, ModelSource
from lightning_lora._models.base import whole_weights
from lightning_lora._models.load import load_skeleton
from lightning_lora._models.nf4.quantize import quantizable
from lightning_lora._models.quantized.config import CONFIG_KEYS, stored_as_nf4, stored_method
from lightning_lora._models.structure import embedding_rows
from lightning_lora._stored.adapter_record import AdapterRecord, DtypeName, Merge
from lightning_lora._stored.lookup import remember_run
from lightning_lora._stored.run_record import RunRecord
from lightning_lora._system.devices import dtype_name, parse_dtype
from lightning_lora._system.files import (
    check_writable,
    new_folder,
    read_json,
    refuse_unless_empty,
    sha256,
    to_path,
    write_json,
)
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.commands._opening import open_saved
from lightning_lora.commands._options import Name, Opening
from lightning_lora.errors import UserError


def write_merged(
    adapter: Name, out: Name, opening: Opening, *, into: str, dtype: str, shard_mb: float, max_rounding: float
) -> Json:
    given_dtype, target = parse_dtype(dtype), to_path(out)
    check_writable(target)
    refuse_unless_empty(target)
    saved = open_saved(adapter, opening, with_probe=True)
    if not saved.is_adapter:
        raise UserError(f"{saved.name} is a whole model, not an adapter folder, so there is nothing to merge.")
    bundle, record = Bundle.load(saved.folder), saved.record
    config = saved.base.config()
    source = replace(saved.base, revision=saved.base.commit())
    skeleton, base_is_nf4 = load_skeleton(source, config), stored_as_nf4(config)
    check_base(bundle, record, skeleton, source.name)
    saved.check_base()
    base_rows, rows = embedding_rows(skeleton), vocabulary_size(bundle, skeleton)
    if into == "original" and base_is_nf4:
        raise UserError(
            f"{source.name} is stored in NF4. For the original weights, give that model with {setting('base')}."
        )
    if into == "dequantized" and not record.quantize and stored_method(config) is None:
        if record.dtype:
            raise UserError(
                f"This adapter was trained on the original weights, not on NF4. Leave {setting('into')} out."
            )
        record = replace(record, quantize="nf4", nf4_layers=quantizable(skeleton))  # another tool's QLoRA
    nf4 = record if record.quantize and into != "original" else None
    was_stored_quantized = base_is_nf4 or (stored_method(config) is not None and not record.quantize)

    trained_in = parse_dtype(record.dtype or "auto")
    stored = StoredBase(source, skeleton, trained_in or torch.float32)
    out_dtype = given_dtype or trained_in or stored.dtype
    with new_folder(target, last="config.json") as scratch:
        _copy_companions(saved, source, scratch)
        while True:
            weights = MergedWeights(stored, bundle, nf4, out_dtype)
            vocab_size = rows if rows > base_rows else None
            _write_config(source, scratch, dtype_name(out_dtype), vocab_size, untie=weights.unties)
            shards = write_shards(weights, scratch, int(shard_mb * 1e6))
            if given_dtype or out_dtype == torch.float32 or weights.rounding <= max_rounding:
                break
            notice(f"{dtype_name(out_dtype)} would round much of the adapter's update away, so float32 is written.")
            out_dtype = torch.float32
            for file in scratch.glob("model*.safetensors*"):
                file.unlink()
        facts = Merge(
            weights="dequantized" if nf4 or was_stored_quantized else "original",
            dtype=cast(DtypeName, dtype_name(out_dtype)),
            base=None if source.is_folder else source.name,
            revision=source.revision,
            shards={shard.name: sha256(shard) for shard in shards},
            has_other_base=not (saved.has_own_base or (record.quantize and into == "original")),
        )
        size = sum(shard.stat().st_size for shard in shards)
        record = _merged_record(saved, replace(record, merge=facts), source)
        record.write(scratch)
        is_as_trained = opening.base is None and not (record.quantize and into == "original")
        _write_card(saved, bundle, record, source, scratch, with_scores=is_as_trained)
    return {
        "out": str(target),
        "base": os.path.abspath(source.name) if source.is_folder else source.name,
        "revision": source.revision,
        "weights": facts.weights,
        "dtype": facts.dtype,
        "layers": len(bundle),
        "untied": weights.unties,
        "rounding": weights.rounding,
        "bytes": size,
        "shards": len(shards),
        "trained_on_nf4": bool(record.quantize or base_is_nf4),
        "includes": own_contents(record),
    }


def _merged_record(saved: SavedModel, record: AdapterRecord, base: ModelSource) -> AdapterRecord:
    """A base's folder is named only in the run's record, which stays on this machine."""
    run = saved.run
    if base.is_folder:
        run = replace(run or RunRecord(), base=os.path.abspath(base.name))
    weights = whole_weights(base)
    return replace(record, base_weights=weights, run=remember_run(run), writer=None, template_has_defaults=True)


def _write_card(
    saved: SavedModel,
    bundle: Bundle,
    record: AdapterRecord,
    base: ModelSource,
    folder: Path,
    *,
    with_scores: bool,
) -> None:
    base.fetch_companions()  # for its licence
    options = LoadOptions.of(base.config(), saved.tokenizer is not None)
    card = merged_card(bundle.peft_config(), record, options, base, rslora=bundle.rslora)
    if with_scores and (adapters_card := saved.source.fetch(CARD_FILE)):
        card = with_results(card, results_in(adapters_card.read_text(encoding="utf-8", errors="replace")))
    (folder / CARD_FILE).write_text(card, encoding="utf-8")


def _write_config(source: ModelSource, folder: Path, dtype: str, vocab_size: int | None, *, untie: bool) -> None:
    """The base's own file, changed as little as possible, so that older readers still read it."""
    config = read_json(Path(str(source.fetch("config.json"))))
    for part in (config, *(inner for inner in config.values() if isinstance(inner, dict))):
        part.update({key: dtype for key in ("dtype", "torch_dtype") if key in part})
        part.pop("_name_or_path", None)  # which may be a folder of the user's
        for key in CONFIG_KEYS:
            part.pop(key, None)
        if untie and (part is config or part is config.get("text_config")):
            part["tie_word_embeddings"] = False
    if vocab_size is not None:
        config.get("text_config", config)["vocab_size"] = vocab_size
    config["dtype"] = dtype
    if not source.is_folder and "auto_map" in config:  # the code stays in the base's repository
        for auto_class, code in config["auto_map"].items():
            if isinstance(code, str) and "--" not in code:
                config["auto_map"][auto_class] = f"{source.name}--{code}"
    write_json(folder / "config.json", config)


def _copy_companions(saved: SavedModel, source: ModelSource, folder: Path) -> None:
    files = [saved.source.fetch(PROBE_FILE), saved.source.fetch(GENERATION_FILE) or source.fetch(GENERATION_FILE)]
    files += saved.source.fetch_all(PROCESSOR_FILES) or source.fetch_all(PROCESSOR_FILES)
    if source.is_folder and source.trust_remote_code:
        files += Path(source.name).glob("*.py")
    for file in filter(None, files):
        shutil.copyfile(file, folder / file.name)
    if saved.tokenizer is not None:
        save_tokenizer(saved.tokenizer, folder, config=source.config(), base=source)
        write_templates(folder, saved.tokenizer, saved.record.prompt)
