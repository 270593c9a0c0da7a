"""`lightning-lora fit`"""

import os
import shlex
from contextlib import nullcontext
from typing import Any

import yaml
from lightning import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_only
from rich.console import Console

from lightning_lora import commands
from lightning_lora._export.writer import exported_step
from lightning_lora._profiling.report import table
from lightning_lora._runs.folder import RunFolder
from lightning_lora._runs.metrics_file import MetricsFile
from lightning_lora._system.files import Place, exists
from lightning_lora._system.logging import notice
from lightning_lora._training.checkpoint import open_checkpoint
from lightning_lora.callbacks import (
    AdapterExport,
    GracefulCheckpoint,
    LossScaling,
    PhaseProfiler,
    SampleGenerations,
    WarmupCosine,
)
from lightning_lora.callbacks._run_record import RunRecord, config_digest
from lightning_lora.callbacks._validation_pace import ValidationPace
from lightning_lora.cli._console import say, size
from lightning_lora.cli._lightning import Command
from lightning_lora.cli._preview import print_data_summary
from lightning_lora.cli._process import keep_freed_memory, return_freed_memory
from lightning_lora.cli._progress import progress_bars
from lightning_lora.cli._run_config import config_text, parse_fit
from lightning_lora.cli._stopping import outliving_the_terminal
from lightning_lora.cli._torchrun import use_a_fresh_store
from lightning_lora.cli._trainer import make_trainer
from lightning_lora.errors import DivergedError


def run(args: list[str]) -> None:
    with outliving_the_terminal():
        _fit(parse_fit(args))


def _fit(cli: Command) -> None:
    folder, resuming = RunFolder(cli.config.out), cli.config.resume
    saved = folder.last_checkpoint if resuming and exists(folder.last_checkpoint) else cli.config.ckpt_path
    checkpoint, entry = open_checkpoint(saved) if saved else (None, {})
    config = config_text(cli)
    export = AdapterExport(**_placed(cli.section("export"), folder.adapter))
    if resuming and _is_finished(folder, config, export):
        _leave_finished(folder)
        return
    if resuming and not checkpoint and exists(folder.config):
        notice(f"{folder.path} has no checkpoint yet, so its run starts from the beginning.")
    if entry and entry["base"] == cli.config.model.base and cli.config.model.revision == _saved_revision(folder):
        cli.config.model.revision = entry["revision"]  # the branch may have moved on since
    cli.build()

    profiler = PhaseProfiler(**_placed(cli.section("profile"), folder.profile))
    record = RunRecord(folder, config, MetricsFile(folder.metrics), profiler, export)
    samples = SampleGenerations(str(folder.path), **cli.section("samples"))  # after the export, which matters more
    trainer = make_trainer(_trainer_options(cli, folder, record, [export, profiler, samples]))
    use_a_fresh_store()
    with folder.claimed(resuming=resuming) if trainer.is_global_zero else nullcontext():
        try:
            trainer.fit(cli.model, cli.datamodule, ckpt_path=checkpoint, weights_only=True)
        except DivergedError:
            _draw_report(trainer.is_global_zero, folder)  # it shows how that came about
            raise
        except OSError:
            if trainer.global_step and trainer.checkpoint_callback is not None:
                notice(f"Once files can be written again, this goes on from the last save:\n  {_resume_hint(folder)}")
            raise
        finally:
            _remove_requeue_checkpoints(trainer, folder)
        if record.lacks_last_validation:  # stopped by a signal at the last step
            trainer.validate(cli.model, cli.datamodule, verbose=False)
        _draw_report(trainer.is_global_zero, folder)
    if trainer.is_global_zero:
        _print_closing(folder.read_summary(), folder, with_profile=bool(profiler.report_interval))


def _is_finished(folder: RunFolder, config: str, export: AdapterExport) -> bool:
    """With these very settings, and with its adapter still there."""
    summary = folder.read_summary() if exists(folder.summary) else {}
    if not summary.get("finished") or summary.get("config_sha256") != config_digest(config):
        return False
    return exported_step(export.dirpath) == (summary["best_step"] or summary["steps"])


def _resume_hint(folder: RunFolder) -> str:
    return f"lightning-lora fit --out {shlex.quote(str(folder.path))} --resume"


def _saved_revision(folder: RunFolder) -> str | None:
    return yaml.safe_load(folder.config.read_bytes())["model"].get("revision") if exists(folder.config) else None


def _leave_finished(folder: RunFolder) -> None:
    is_first_rank = getattr(rank_zero_only, "rank", 0) == 0
    _draw_report(is_first_rank and not exists(folder.report), folder)
    if is_first_rank:
        say(Console(), f"The run in {folder.path} has finished already.")
        _print_closing(folder.read_summary(), folder, with_profile=False)


def _remove_requeue_checkpoints(trainer: Trainer, folder: RunFolder) -> None:
    """Lightning saves one as it requeues a SLURM job. It is a copy of last.ckpt, and would soon be an old one."""
    if trainer.is_global_zero and "SLURM_JOB_ID" in os.environ and exists(folder.last_checkpoint):
        for file in folder.path.glob("hpc_ckpt_*.ckpt"):
            file.unlink()


def _draw_report(wanted: bool, folder: RunFolder) -> None:
    try:
        if wanted:
            commands.report(str(folder.path))
    except Exception as error:  # the run itself is safe by now
        notice(
            f"The report could not be drawn ({error!r}). Try `lightning-lora report {shlex.quote(str(folder.path))}`."
        )


def _placed(arguments: dict[str, Any], default: Place) -> dict[str, Any]:
    return arguments | {"dirpath": arguments["dirpath"] or str(default)}


def _trainer_options(cli: Command, folder: RunFolder, record: RunRecord, ours: list[Callback]) -> dict[str, Any]:
    options = cli.trainer_options()
    ours = [LossScaling(**cli.section("loss_scaling")), WarmupCosine(**cli.section("schedule")), *ours, record]
    ours += [_Opening(), _Allocator(), *progress_bars(options, Console())]
    if options["enable_checkpointing"] is not False:
        hint = _resume_hint(folder)
        ours.append(
            GracefulCheckpoint(str(folder.last_checkpoint.parent), resume_hint=hint, **cli.section("checkpoint"))
        )
    if options["val_check_interval"] is None and options["check_val_every_n_epoch"] == 1:
        options |= {"val_check_interval": 1, "check_val_every_n_epoch": None}
        ours.append(ValidationPace(times=4))
    else:
        ours.append(ValidationPace(times=None))
    if options["max_epochs"] is None and options["max_steps"] == -1:
        options["max_epochs"] = 1
    if options["num_sanity_val_steps"] is None:
        options["num_sanity_val_steps"] = -1  # the validation before training
    options["default_root_dir"] = options["default_root_dir"] or str(folder.path)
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
        **({"Report": str(folder.report)} if exists(folder.report) else {}),
        "Adapter": summary["adapter"] + " (no step has changed it)" * (summary["steps"] == summary["skipped_steps"]),
    }
    profile = f"\n{table(summary['profile'])}\n" if with_profile else ""
    say(Console(), profile + "\n" + "\n".join(f"{name:<17}{text}" for name, text in rows.items()))
