"""`lightning-lora fit`"""

import argparse
import glob
import os
import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from rich.console import Console

from lightning_lora import commands
from lightning_lora._notices import notice
from lightning_lora._profiling.report import table
from lightning_lora._training.record import check_checkpoint_file
from lightning_lora.artifacts._metrics_file import MetricsFile
from lightning_lora.artifacts._run_folder import RunFolder
from lightning_lora.callbacks import (
    AdapterExport,
    GracefulCheckpoint,
    LossScaling,
    PhaseProfiler,
    SampleGenerations,
    WarmupCosine,
)
from lightning_lora.callbacks._run_record import RunRecord
from lightning_lora.callbacks._validation_pace import ValidationPace
from lightning_lora.cli._console import say, size
from lightning_lora.cli._lightning import Command, make_trainer
from lightning_lora.cli._preview import print_data_summary
from lightning_lora.cli._process import keep_freed_memory, return_freed_memory
from lightning_lora.cli._progress import progress_bars
from lightning_lora.errors import DivergedError, UserError

_PATHS = (
    "out",
    "ckpt_path",
    "model.base",
    "model.adapter",
    "model.teacher",
    "model.tokenizer",
    "export.dirpath",
    "profile.dirpath",
    "data.train",
    "data.val",
    "data.tokenizer",
    "data.chat_template",
)


def run(args: list[str]) -> None:
    resume = {"action": "store_true", "help": "Go on with the run in --out, with its saved settings."}
    cli = Command("fit", _with_saved_config(args), "Train an adapter.", resume=resume)
    if not cli.config.out:
        raise UserError("fit needs --out, a folder for the adapter and the run's records.")
    folder, resuming = RunFolder(cli.config.out), cli.config.resume
    checkpoint = folder.last_checkpoint if resuming and folder.last_checkpoint.exists() else cli.config.ckpt_path
    if checkpoint:
        check_checkpoint_file(checkpoint)
    elif resuming:
        notice(f"{folder.path} has no checkpoint yet, so its run starts from the beginning.")
    config = _config_text(cli)
    cli.build()

    export = AdapterExport(**_placed(cli.section("export"), folder.adapter))
    profiler = PhaseProfiler(**_placed(cli.section("profile"), folder.profile))
    record = RunRecord(folder, config, MetricsFile(folder.metrics), profiler, export)
    samples = SampleGenerations(folder.path, **cli.section("samples"))  # after the export, which matters more
    trainer = make_trainer(_trainer_options(cli, folder, record, [export, profiler, samples]))
    with folder.claimed(resuming=resuming) if trainer.is_global_zero else nullcontext():
        try:
            trainer.fit(cli.model, cli.datamodule, ckpt_path=checkpoint, weights_only=True)
        except DivergedError:
            _draw_report(trainer, folder)  # it shows how that came about
            raise
        if record.lacks_last_validation:  # stopped by a signal at the last step
            trainer.validate(cli.model, cli.datamodule, verbose=False)
        _draw_report(trainer, folder)
    if trainer.is_global_zero:
        _print_closing(folder.read_summary(), folder, with_profile=bool(profiler.report_interval))


def _draw_report(trainer: Trainer, folder: RunFolder) -> None:
    try:
        if trainer.is_global_zero:
            commands.report(folder.path)
    except Exception as error:  # the run itself is safe by now
        notice(
            f"The report could not be drawn ({error!r}). Try `lightning-lora report {shlex.quote(str(folder.path))}`."
        )


def _with_saved_config(args: list[str]) -> list[str]:
    """On `--resume`, the run's own config comes first, and any other flags after it."""
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--out", nargs="?")
    early.add_argument("--resume", action="store_true")
    known = early.parse_known_args(args)[0]
    if not (known.resume and known.out):
        return args
    config = RunFolder(known.out).config
    if not config.is_file():
        raise UserError(f"{known.out} holds no run to resume. Check --out, or leave out --resume to start one.")
    return ["--config", str(config), *args]


def _config_text(cli: Command) -> str:
    """With absolute paths, so that the run resumes from any working directory."""

    def absolute(value: Any) -> Any:
        if isinstance(value, list):
            return [absolute(item) for item in value]
        is_path = isinstance(value, str | Path) and (os.path.exists(value) or next(glob.iglob(str(value)), None))
        return os.path.abspath(value) if is_path else value

    for key in ("trainer.callbacks", "trainer.logger"):  # `+=` on a resume adds what the saved config has already
        if isinstance(items := cli.config[key], list):
            cli.config[key] = [item for index, item in enumerate(items) if item not in items[:index]]
    config = cli.config.clone()
    for key in _PATHS:
        config[key] = absolute(config[key])
    del config["resume"]
    try:
        return cli.parser.dump(config, skip_unset=False)
    except TypeError:  # its name before jsonargparse 4.49
        return cli.parser.dump(config, skip_none=False)


def _placed(arguments: dict[str, Any], default: Path) -> dict[str, Any]:
    return arguments | {"dirpath": arguments["dirpath"] or default}


def _trainer_options(cli: Command, folder: RunFolder, record: RunRecord, ours: list[Callback]) -> dict[str, Any]:
    options = cli.trainer_options()
    ours = [LossScaling(**cli.section("loss_scaling")), WarmupCosine(**cli.section("schedule")), *ours, record]
    ours += [_Opening(), _Allocator(), *progress_bars(options, Console())]
    if options["enable_checkpointing"] is not False:
        hint = f"lightning-lora fit --out {shlex.quote(str(folder.path))} --resume"
        ours.append(GracefulCheckpoint(folder.last_checkpoint.parent, resume_hint=hint, **cli.section("checkpoint")))
    if options["val_check_interval"] is None and options["check_val_every_n_epoch"] == 1:
        options |= {"val_check_interval": 1, "check_val_every_n_epoch": None}
        ours.append(ValidationPace(times=4))
    else:
        ours.append(ValidationPace(times=None))
    if options["max_epochs"] is None and options["max_steps"] == -1:
        options["max_epochs"] = 1
    if options["num_sanity_val_steps"] is None:
        options["num_sanity_val_steps"] = -1  # the validation before training
    options["default_root_dir"] = options["default_root_dir"] or folder.path
    return options | {"callbacks": options["callbacks"] + ours, "logger": [*options["logger"], record.metrics]}


class _Allocator(Callback):
    """Lean while the weights load, and with activation checkpointing, which asks for memory before time."""

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            return_freed_memory()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not pl_module.memory_settings["activation_checkpointing"]:
            keep_freed_memory()

    on_sanity_check_start = on_train_start


class _Opening(Callback):
    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage != "fit" or not trainer.is_global_zero:
            return
        console, model = Console(), pl_module.summary()
        device = pl_module.gpu_name or trainer.strategy.root_device.type
        devices = f"{trainer.world_size} x {device}" if trainer.world_size > 1 else device
        say(
            console,
            f"{model['base']}: {model['total_parameters']:,} parameters, {size(model['memory_bytes'])} in "
            f"{'NF4 and ' * model['nf4']}{model['dtype']} on {devices}\n"
            f"Adapter: rank {model['rank']}, alpha {model['alpha']:g}, {model['adapted_layers']} layers, "
            f"{model['trainable_parameters']:,} parameters",
        )
        print_data_summary(trainer.datamodule.describe(), console)  # type: ignore[attr-defined]


def _print_closing(summary: dict[str, Any], folder: RunFolder, *, with_profile: bool) -> None:
    losses = " -> ".join(f"{summary[key]:.4f}" for key in ("val_loss_before", "val_loss") if summary[key] is not None)
    rows = {
        "Steps": f"{summary['steps']:,} ({summary['skipped_steps']:,} skipped), {summary['tokens']:,} tokens",
        "Validation loss": losses or "not measured",
        "Speed": f"{summary['tokens_per_second']:,.0f} tokens/s, peak memory {size(summary['peak_memory_bytes'])}",
        "Records": str(folder.path),
        **({"Report": str(folder.report)} if folder.report.exists() else {}),
        "Adapter": summary["adapter"],
    }
    profile = f"\n{table(summary['profile'])}\n" if with_profile else ""
    say(Console(), profile + "\n" + "\n".join(f"{name:<17}{text}" for name, text in rows.items()))
