"""`lightning-lora fit`, `validate` and `test`: their flags, and what they print."""

import argparse
import json
import math
import sys
import time
from contextlib import suppress
from typing import cast

from jsonargparse import Namespace
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

from lightning_lora._export.contents import contents_text, own_contents
from lightning_lora._export.peft_config import CONFIG_FILE
from lightning_lora._models.structure import has_fused_experts
from lightning_lora._objectives.preference.config import default_lr
from lightning_lora._profiling.report import table
from lightning_lora._runs.advice import advice, next_command
from lightning_lora._runs.folder import Metrics, RunFolder, series
from lightning_lora._runs.report.task_scores import during_training
from lightning_lora._stored.lookup import read_record
from lightning_lora._system.files import AnyPath, exists, read_json, to_path
from lightning_lora._system.lightning_internals import datamodule_of
from lightning_lora._system.pace import planned_steps
from lightning_lora._system.types import Json
from lightning_lora.callbacks._task_metrics import current_scores, overall_scores
from lightning_lora.cli._config import RunCLI
from lightning_lora.cli._console import say, size
from lightning_lora.cli._placeholders import OUTPUT_KEYS, SOURCE_KEYS
from lightning_lora.cli._preview import print_data_summary
from lightning_lora.cli._process import ignoring_closed_output, keep_few_kernels, keep_freed_memory, return_freed_memory
from lightning_lora.cli._subclasses import find_classes
from lightning_lora.commands._fit import fit, measure
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._readers.entries import with_absolute_paths
from lightning_lora.errors import UserError
from lightning_lora.module import LoRAModule, memory_planner

_SECONDS_BETWEEN_LINES = 15
_TASK_METRICS_SHOWN = 8
_VALIDATION_SHOWN = {
    "val/loss": "validation loss",
    "val/perplexity": "perplexity",
    "val/accuracy": "token accuracy",
    "val/reward_accuracy": "reward accuracy",
    "val/reward_margin": "margin",
}


def run_fit(args: list[str]) -> None:
    with ignoring_closed_output():
        cli = _FitCLI("fit", args, "resume")
        folder = RunFolder(cli.config.out)
        callbacks = [_PrintSetup(), _TuneAllocator(), StepProgressBar()]
        outcome = fit(cli.settings(), folder, cli.config_text(), resume=cli.config.resume, extra=callbacks)
        if outcome == "finished already":
            say(f"The run in {folder.path} has finished already.")
        if outcome is None:
            return
        summary = folder.read_summary()
        if not summary.get("finished"):
            say(f"The run in {folder.path} has finished, but its summary could not be written.")
            return
        if outcome == "trained" and cli.config.profile.report_interval:
            say(f"\n{table(summary['profile'])}")
        _print_results(folder, summary)


def run_validate(args: list[str]) -> None:
    _run_measuring("validate", args)


def run_test(args: list[str]) -> None:
    _run_measuring("test", args)


def _run_measuring(command: str, args: list[str]) -> None:
    cli = RunCLI(command, args, "json")
    metrics = measure(command, cli.settings(), [StepProgressBar()])
    if metrics and cli.config.json:
        print(json.dumps(metrics))
    elif metrics:
        width = max(16, *(len(name) + 2 for name in metrics))
        for name, value in metrics.items():
            is_accuracy = name.split("/")[1:2] == ["accuracy"]
            say(f"{name:<{width}}{value:.4f}" + ("  (token accuracy)" if is_accuracy else ""))


class _FitCLI(RunCLI):
    def earlier_configs(self) -> list[str]:
        typed, _ = _early_flags(self.args)
        config = RunFolder(typed.out).config if typed.resume and typed.out else None
        return ["--config", str(config)] if config and exists(config) else []

    def parse_arguments(self, *_: object) -> None:
        """With --resume, the run's own config.yaml comes first, and the other flags override it."""
        args = self.args
        typed, others = _early_flags(args)
        config = None if typed.resume and typed.out else self.parse(args)  # a config file may set them
        out, resume = (config or typed).out, (config or typed).resume
        if not out:
            raise UserError("fit needs --out, a folder for the adapter and the run's records.")
        if resume and exists(RunFolder(out).config):
            config = self._parse_over_saved(RunFolder(out), args)
        elif resume and not any(arg.startswith(("--model", "--config", "-c")) for arg in others):
            raise UserError(f"{out} holds no run to resume. Check --out, or add the run's flags to start it.")
        self.config = config or self.parse(args)
        for key in ("trainer.callbacks", "trainer.logger"):
            if isinstance(items := self.config[key], list):
                self.config[key] = [item for index, item in enumerate(items) if item not in items[:index]]

    def config_text(self) -> str:
        """With absolute paths, so that the run resumes from any working directory."""
        config = self.config.clone()
        for key in OUTPUT_KEYS:
            config[key] = config[key] and str(RunFolder(config[key]).path)
        for key in (*SOURCE_KEYS, "data.train", "data.val", "data.test", "data.chat_template"):
            if key in config:  # a subclass may not take it
                config[key] = with_absolute_paths(config[key])
        del config["resume"]
        return self.dump(config)

    def _parse_over_saved(self, folder: RunFolder, args: list[str]) -> Namespace:
        """A repeated command line must not append its `--key+` items again."""
        saved_args = ["--config", str(folder.config)]
        if find_classes([*saved_args, *args])[0] != self._class_paths:  # only a config file has said to resume
            raise UserError(f"The run in {folder.path} uses a subclass. Give --out and --resume as flags.")
        config = self.parse([*saved_args, *args])
        flags = [arg.partition("=")[0] for arg in args if arg.startswith("--")]
        for key in {flag[2:-1] for flag in flags if flag.endswith("+")}:
            before, now = self.parse(saved_args)[key], with_absolute_paths(config[key])
            if isinstance(before, list) and isinstance(now, list):
                added = now[len(before) :]
                if added and before[-len(added) :] == added:
                    config[key] = now[: len(before)]
        return config


def _early_flags(args: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The real parser would ask for --model.base, which a resume need not repeat."""
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--out", nargs="?")
    early.add_argument("--resume", action="store_true")
    return early.parse_known_args(args)


class _TuneAllocator(Callback):
    """Save memory while the weights load, and then time."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            return_freed_memory()
            if _has_experts(pl_module):
                keep_few_kernels()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not cast(LoRAModule, pl_module).memory_settings["activation_checkpointing"]:
            keep_freed_memory()
        else:
            return_freed_memory(above=2**25)  # where glibc's own threshold ends up

    on_sanity_check_start = on_train_start


def _has_experts(module: LightningModule) -> bool:
    return has_fused_experts(memory_planner(cast(LoRAModule, module)).builder.base.skeleton)


class _PrintSetup(Callback):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit" or not trainer.is_global_zero:
            return
        module = cast(LoRAModule, pl_module)
        model = module.summary()
        dtype = f"NF4 and {model['dtype']}" if model["nf4"] else model["dtype"]
        device = module.gpu_name or trainer.strategy.root_device.type
        devices = f"{trainer.world_size} x {device}" if trainer.world_size > 1 else device
        say(
            f"{model['base']}: {model['total_parameters']:,} parameters, "
            f"{size(model['memory_bytes'])} in {dtype} on {devices}\n"
            f"Adapter: rank {model['rank']}, alpha {model['alpha']:g}, {model['adapted_layers']} layers, "
            f"{model['trainable_parameters']:,} parameters"
        )
        if module.preference_kind:
            name, rate = model["objective"], module.learning_rate
            is_default = f", the default for {name}" * (rate == default_lr(name))
            say(f"Objective: {name}, beta {model['beta']:g}, learning rate {rate:g}{is_default}")
        print_data_summary(cast(InstructionDataModule, datamodule_of(trainer)).describe())


def _print_results(folder: RunFolder, summary: Json) -> None:
    metrics = folder.logged_metrics()
    losses = [f"{summary[key]:.4f}" for key in ("val_loss_before", "val_loss") if summary[key] is not None]
    best = f" (the best, from step {summary['best_step']:,})" if summary["best_step"] else ""
    unchanged = "" if summary["steps"] else " (no step has changed it)"
    rows = {
        "Steps": f"{summary['steps']:,} ({summary['skipped_steps']:,} skipped), {summary['tokens']:,} tokens",
        "Validation loss": " -> ".join(losses) or "not measured",
        "Reward accuracy": "".join(f"{share:.1%}" for share in series(metrics, "val/reward_accuracy")[1][-1:]),
        "Reward margin": "".join(f"{margin:.4f}" for margin in series(metrics, "val/reward_margin")[1][-1:]),
        **_task_rows(summary, metrics),
        "Speed": f"{summary['tokens_per_second']:,.0f} tokens/s, peak memory {size(summary['peak_memory_bytes'])}",
        "Run folder": folder.path,
        "Report": folder.report if exists(folder.report) else None,
        "Adapter": summary["adapter"] + (best or unchanged),
        "Last step": folder.last if exists(folder.last) else None,
    }
    say("".join(f"\n{name:<17}{text}" for name, text in rows.items() if text))
    say(f"\n{_adapter_contents(to_path(summary['adapter']))}")
    for line in advice(folder, summary, metrics):
        say(f"\n{line}", "yellow")
    say(f"\n{next_command(folder, summary)}")


def _adapter_contents(adapter: AnyPath) -> str:
    base = read_json(adapter / CONFIG_FILE).get("base_model_name_or_path")
    return f"The adapter's folder is the one to share. {contents_text(own_contents(read_record(adapter), base))}"


def _task_rows(summary: Json, metrics: Metrics) -> dict[str, str]:
    """The first few metrics. The report has all."""
    if not (tables := during_training(summary, metrics)):
        return {}
    (table,) = tables
    steps = "" if summary["best_step"] is None else f" ({' -> '.join(table['headings']).lower()})"
    lines = [f"{name} {' -> '.join(values)}" for name, values in table["rows"].items()]
    return {"Task metrics": f"\n{'':<17}".join([table["title"] + steps, *lines[:_TASK_METRICS_SHOWN]])}


class StepProgressBar(TQDMProgressBar):
    """Counts the optimizer steps of the whole run, where Lightning counts each epoch's batches."""

    sanity_check_description = "Validation"

    def __init__(self) -> None:
        super().__init__()
        self._next_line_at = -math.inf
        if not (sys.stdout and sys.stdout.isatty()):
            self.disable()

    def on_train_epoch_start(self, *_: object) -> None:
        """The bar does not start over."""

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        super().on_train_start()
        bar, total = self.train_progress_bar, planned_steps(trainer)
        bar.total = total if total < math.inf else None
        bar.n = bar.initial = trainer.global_step
        if trainer.global_step:
            self._print_line(f"Resuming from step {trainer.global_step}.")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        bar = self.train_progress_bar
        if bar.n == trainer.global_step:
            return
        bar.n = trainer.global_step
        metrics = self.get_metrics(trainer, pl_module)
        if self.is_enabled:
            bar.set_postfix(metrics)
        elif time.monotonic() >= self._next_line_at or bar.n == bar.total:
            self._next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
            figures = f"  loss {metrics['loss']}  {metrics['speed']}" if metrics else ""
            self._print_line(f"step {bar.n}/{bar.total or math.inf}{figures}")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        logged = trainer.callback_metrics
        if trainer.state.fn == "fit" and logged.keys() & {"val/perplexity", "val/reward_accuracy"}:
            figures = (f"{title} {logged[name]:.4f}" for name, title in _VALIDATION_SHOWN.items() if name in logged)
            self._print_line("  ".join([f"step {trainer.global_step}", *figures]))
            scores = overall_scores(current_scores(trainer) or {"metrics": {}})
            if line := "  ".join(f"{name} {value:.4f}" for name, value in scores.items()):
                self._print_line(f"step {trainer.global_step}  {line}")

    def on_exception(self, *_: object) -> None:
        with suppress(TypeError):  # there is no bar yet
            self.train_progress_bar.close()

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> Json:
        logged = trainer.progress_bar_metrics
        if "train/loss" not in logged:  # as just after a resume
            return {}
        return {"loss": f"{logged['train/loss']:.4f}", "speed": f"{logged.get('tokens_per_second', 0):,.0f} tokens/s"}

    def _print_line(self, line: str) -> None:
        if self.trainer.is_global_zero:
            with self.train_progress_bar.external_write_mode():
                print(line, flush=True)
