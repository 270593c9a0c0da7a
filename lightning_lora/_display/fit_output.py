"""What a fit prints before and after it trains."""

from typing import cast

from lightning import Callback, LightningModule, Trainer

from lightning_lora._display.console import say, size
from lightning_lora._display.data_summary import print_data_summary
from lightning_lora._display.serving_text import print_serving
from lightning_lora._export.contents import contents_text, own_contents
from lightning_lora._export.peft_config import CONFIG_FILE
from lightning_lora._runs.advice import advice, next_command
from lightning_lora._runs.folder import Metrics, RunFolder, series
from lightning_lora._runs.report.task_scores import during_training
from lightning_lora._stored.lookup import read_record
from lightning_lora._system.files import AnyPath, exists, read_json, to_path
from lightning_lora._system.lightning_internals import datamodule_of
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora._training.engine import engine_of
from lightning_lora._training.serving import ways_of_serving
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._module import corpus_of
from lightning_lora.module import LoRAModule

_TASK_METRICS_SHOWN = 8


class PrintSetup(Callback):
    def __init__(self, *, has_length: bool) -> None:
        """`has_length` is whether the user has set the number of epochs."""
        self.has_length = has_length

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
        if "objective" in model:
            say(f"Objective: {model['objective']}" + (f", beta {model['beta']:g}" if "beta" in model else ""))
        print_data_summary(cast(InstructionDataModule, datamodule_of(trainer)).describe())

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """By now a checkpoint has had its say."""
        if not trainer.is_global_zero:
            return
        engine = engine_of(pl_module)
        rate = f"learning rate {engine.learning_rate:g}"
        if engine.given.lr is None and engine.optimizer.create is None:
            rate += f" (change it with {setting('model.lr')})"
        if trainer.max_steps == -1 and trainer.max_epochs not in (None, -1):
            length = f"{trainer.max_epochs:,} epoch{'s' * (trainer.max_epochs != 1)}"
            length += "" if self.has_length else f" (change that with {setting('trainer.max_epochs')})"
            rate = f"{length}, {rate}"
        say(f"{'Training':<10}{rate}")
        print_serving(ways_of_serving(engine, corpus_of(cast(InstructionDataModule, datamodule_of(trainer)))))


def print_results(folder: RunFolder, summary: Json) -> None:
    metrics = folder.logged_metrics()
    title, sign = ("Held-out reward", -1) if summary["model"].get("rewards") else ("Validation loss", 1)
    losses = [f"{sign * summary[key]:z.4f}" for key in ("val_loss_before", "val_loss") if summary[key] is not None]
    best = f" (the best, from step {summary['best_step']:,})" if summary["best_step"] else ""
    unchanged = "" if summary["steps"] else " (no step has changed it)"
    rows = {
        "Steps": f"{summary['steps']:,} ({summary['skipped_steps']:,} skipped), {summary['tokens']:,} tokens",
        title: " -> ".join(losses) or "not measured",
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
    lines = lines[:_TASK_METRICS_SHOWN]
    if any("cut short" in line for line in lines):
        lines.append("(cut short: the base's answers were longer than training allows them, so they have no score)")
    if summary["best_step"] and not any("exported" in heading for heading in table["headings"]):
        lines.append(f"(the adapter is from step {summary['best_step']:,}, which was not scored; evaluate does that)")
    return {"Task metrics": f"\n{'':<17}".join([table["title"] + steps, *lines])}
