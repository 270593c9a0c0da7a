"""Writing a module's adapter and our entry of its checkpoints, and taking up a checkpoint's run."""

from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path

import torch

from lightning_lora._adapters.kinds import name_of
from lightning_lora._config import RunConfig
from lightning_lora._export.ownership import Writer
from lightning_lora._export.peft_check import check_exportable
from lightning_lora._export.tokenizer_files import tokenizer_files
from lightning_lora._export.writer import Export
from lightning_lora._hub.tokenizer_rules import as_rebuilt
from lightning_lora._models.nf4.quantize import base_dtype
from lightning_lora._stored.adapter_record import AdapterRecord, Training
from lightning_lora._stored.checkpoint import PROMPTING_KEY, read_entry
from lightning_lora._stored.parsing import parse
from lightning_lora._stored.run_record import DataRecords
from lightning_lora._system.checkpoint_io import FORMAT_VERSION, KEY
from lightning_lora._system.devices import dtype_name
from lightning_lora._system.files import check_writable, to_path
from lightning_lora._system.lightning_internals import datamodule_of
from lightning_lora._system.types import Checkpoint, Json
from lightning_lora._training.checkpoint import compare, plain
from lightning_lora._training.engine import Engine
from lightning_lora._training.prompting import Prompting, stored_tokenizer
from lightning_lora._training.strategies import shards
from lightning_lora.data import InstructionDataModule

_OBJECTIVE_KEY = f"{KEY}_objective"  # in a checkpoint
_PLACE = "The checkpoint"


def save_adapter(engine: Engine, dirpath: str | PathLike[str]) -> None:
    engine.refuse_while_disabled("save_adapter")
    prompting = engine.trained_with or engine.prompting()
    base, revision = engine.named_base
    check_exportable(engine.model, base, revision, is_trained=True)
    record = AdapterRecord(
        step=engine.module.global_step if engine.is_fitting else engine.trained_steps,
        base_weights=engine.history.base_weights,
        prompt=prompting.records.prompt,
        data=prompting.records.summary,
        training=engine.training_record(),
        writer=engine.history.writer,
    )
    files = tokenizer_files(prompting.tokenizer)
    # Every rank takes part in gathering the weights.
    export = Export(engine.model, base, revision, prompting.tokenizer, files, record, prompting.records.run)
    if engine.trainer is None or engine.trainer.is_global_zero:
        folder = to_path(dirpath)
        check_writable(folder)
        writer = Writer(record.writer, base, record.data)
        writer.check(folder)
        writer.make_room(folder)
        export.write(folder)


def add_to_checkpoint(engine: Engine, checkpoint: Checkpoint) -> None:
    engine.refuse_while_disabled("Saving a checkpoint")
    if engine.stored_prompting is None:
        prompting = engine.trained_with or engine.prompting()
        engine.stored_prompting = prompting.checkpoint_entry(engine.builder.base.source)
    base_weights = engine.history.base_weights
    checkpoint[KEY] = _entry(engine) | {
        PROMPTING_KEY: engine.stored_prompting,
        "training": asdict(engine.training_record()),
        "base_weights": base_weights and asdict(base_weights),
        "rebuilt_tokenizer": False,
        "writer": engine.history.writer,
    }
    if state := engine.objective.state_dict():
        checkpoint[_OBJECTIVE_KEY] = state
    saved = checkpoint.setdefault(engine.module.CHECKPOINT_HYPER_PARAMS_KEY, {})
    pinned = engine.builder.hyperparameters() | engine.objective.hyperparameters()
    saved.update({name: value for name, value in pinned.items() if name in saved})


def take_from_checkpoint(engine: Engine, checkpoint: Checkpoint) -> None:
    """All but the weights, which Lightning loads next."""
    if KEY not in checkpoint and engine.overrides("on_save_checkpoint"):
        return  # a subclass's hook has written it in place of ours
    saved, resuming = read_entry(checkpoint), engine.is_fitting
    _prepare_model(engine, checkpoint, saved)
    if resuming and engine.given.lr is None and engine.optimizer.create is None:
        engine.optimizer = replace(engine.optimizer, lr=saved["lr"])  # a run keeps the rate that was chosen for it
    now = _entry(engine)
    changed = compare(saved, now, resuming=resuming)
    engine.objective.load_state_dict(checkpoint.get(_OBJECTIVE_KEY, {}), resuming=resuming)
    engine.trained_steps = checkpoint.get("global_step", 0)
    if engine.trained_steps:
        engine.begins_anew = False
    if "lr" not in changed:
        engine.state.peak_lr = saved["peak_lr"]
    engine.training = parse(Training, saved["training"], _PLACE)
    engine.history.writer = saved["writer"]
    _restore_prompting(engine, saved)
    if not resuming:
        return
    trainer = engine.module.trainer
    data = datamodule_of(trainer)
    data_state = checkpoint.get(type(data).__qualname__, {})
    if isinstance(data, InstructionDataModule) and {"settings", "tokens"} <= data_state.keys():
        InstructionDataModule.load_state_dict(data, data_state)  # Lightning would only after the position is set
    engine.state.restore(checkpoint, saved, trainer, changed)
    if saved["hardware"] not in (None, now["hardware"]):
        engine.state.memory = None


def _prepare_model(engine: Engine, checkpoint: Checkpoint, saved: Json) -> None:
    """To have the layers and the parameters that the checkpoint has."""
    if saved["quantize"] and not saved["nf4_experts"]:
        engine.builder.keep_float_experts(engine.model if engine.is_loaded else None)
    if engine.is_fitting and shards(engine.module.trainer.strategy):
        engine.shard()
    engine.objective.take_settings(saved, resuming=engine.is_fitting)
    if engine.is_fitting:
        engine.load_with_objective()  # to know a teacher by its weights
    else:  # an objective's parameters matter only to training
        weights = checkpoint["state_dict"]
        for name in set(saved["objective_parameters"]) - engine.objective.parameters.keys():
            weights.pop(name, None)
        for name in engine.objective.parameters:
            weights.setdefault(name, engine.module.get_parameter(name))
    engine.builder.add_layers_of(saved["layers"], engine.model)


def _restore_prompting(engine: Engine, saved: Json) -> None:
    builder = engine.builder
    if saved["rebuilt_tokenizer"] and isinstance(builder.given_tokenizer, str | Path | None):
        builder.tokenizer = as_rebuilt(engine.tokenizer)
    if not (prompting := saved[PROMPTING_KEY]):
        return
    records = parse(DataRecords, prompting["records"], _PLACE)
    engine.history.add_prompts_of(records.run)
    if engine.is_fitting:
        return
    engine.trained_with = Prompting(stored_tokenizer(prompting) or engine.tokenizer, records)
    if engine.trainer is None:  # by load_from_checkpoint, and so the start of whatever comes next
        engine.history.started_from = records
        if builder.given_tokenizer is None:
            builder.tokenizer = engine.trained_with.tokenizer


def _entry(engine: Engine) -> Json:
    device = engine.device
    entry = {
        "format_version": FORMAT_VERSION,
        **_config_in_use(engine).stored(engine.objective.settings),
        **engine.builder.checkpoint_entry(engine.model),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "teacher": None,
        "objective_parameters": list(engine.objective.parameters),
        **engine.objective.checkpoint_entry(),
        **engine.state.checkpoint_entry(),
    }
    return plain(entry)


def _config_in_use(engine: Engine) -> RunConfig:
    """With what the defaults, and any adapter that the run started from, have come to."""
    builder, optimizer, lora = engine.builder, engine.optimizer, engine.builder.config.lora
    return replace(
        engine.objective.config,
        quantize="nf4" if builder.is_nf4 else None,
        dtype=dtype_name(base_dtype(engine.model)),
        adapter_kind=name_of(lora),
        rank=lora.rank,
        alpha=lora.alpha,
        rslora=lora.rslora,
        modules_to_save=list(builder.whole),
        new_tokens=list(builder.token_config.new),
        optimizer=optimizer.description or optimizer.name,
        lr=optimizer.lr,
        weight_decay=optimizer.weight_decay,
    )
