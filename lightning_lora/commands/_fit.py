"""Assembling a run of fit, validate or test: the module, the data, the callbacks and the Trainer."""

import inspect
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import yaml
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only

from lightning_lora import callbacks, commands
from lightning_lora._context import planned_steps
from lightning_lora._display.console import say
from lightning_lora._display.fit_output import PrintSetup, print_results
from lightning_lora._display.progress import StepProgressBar
from lightning_lora._evaluation.names import choice_for_logged
from lightning_lora._export.ownership import has_adapter
from lightning_lora._export.writer import exported_step
from lightning_lora._objectives.online.grpo import GRPO
from lightning_lora._profiling.report import table
from lightning_lora._runs.config_file import arguments_in, config_text, has_finished_with, read_config
from lightning_lora._runs.folder import MetricsFile, RunFolder
from lightning_lora._stored.checkpoint import open_checkpoint
from lightning_lora._system.activity import activity, showing_activities
from lightning_lora._system.checkpoint_io import KEY
from lightning_lora._system.files import AnyPath, exists
from lightning_lora._system.lightning_internals import requeue_checkpoints, trains_in_children, validate_every
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import command, setting
from lightning_lora._system.types import Checkpoint, Json
from lightning_lora._training.engine import engine_of
from lightning_lora.callbacks._task_metrics import DefaultTaskMetrics
from lightning_lora.commands._baseline import Baseline, SamplesWithBaseline, starts_as_its_base
from lightning_lora.commands._choices import ChosenEpochs, choose_rate
from lightning_lora.commands._contrast_log import ContrastLog
from lightning_lora.commands._run_export import RunExport
from lightning_lora.commands._run_log import RunLog
from lightning_lora.commands._run_settings import Arguments, RunSettings, default_sections
from lightning_lora.commands._torchrun import use_fresh_store
from lightning_lora.commands._trainers import make_trainer, trainer_arguments
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import DivergedError, RewardError, UserError, is_out_of_memory
from lightning_lora.module import LoRAModule

_VALIDATIONS_PER_RUN = 4


def fit_and_report(settings: RunSettings, folder: RunFolder, *, resume: bool, extra: Sequence[Callback] = ()) -> None:
    """Train into `folder`. Rank 0 then prints the results, with any advice."""
    setup = PrintSetup(has_length=settings.config["trainer"]["max_epochs"] is not None)
    outcome = fit_into(settings, folder, resume, [setup, *extra, StepProgressBar()])
    if outcome is None:
        return
    if outcome == "finished already":
        say(f"The run in {folder.path} has finished already.")
    summary = folder.read_summary()
    if not summary.get("finished"):
        say(f"The run in {folder.path} has finished, but its summary could not be written.")
        return
    if outcome == "trained" and settings.callbacks["profile"]["report_interval"]:
        say(f"\n{table(summary['profile'])}")
    print_results(folder, summary)


def fit_into(settings: RunSettings, folder: RunFolder, resume: bool, extra: Sequence[Callback]) -> str | None:
    """Rank 0 gets "trained" or "finished already"."""
    shows_progress = settings.config["trainer"]["enable_progress_bar"] is not False
    with showing_activities(shows_progress and getattr(rank_zero_only, "rank", 0) == 0):
        return _fit_into(settings, folder, resume, extra)


def _fit_into(settings: RunSettings, folder: RunFolder, resume: bool, extra: Sequence[Callback]) -> str | None:
    config = config_text(settings.config)
    has_checkpoint = resume and exists(folder.last_checkpoint)
    start_from = folder.last_checkpoint if has_checkpoint else settings.ckpt_path
    checkpoint, saved = open_checkpoint(start_from) if start_from else (None, {})
    metrics = MetricsFile(folder)
    export = RunExport(folder, metrics, settings.callbacks["export"])
    if resume and _is_finished(folder, config, settings, export):
        if not exists(folder.report):
            _write_report(folder)
        return rank_zero_only(lambda: "finished already")()
    if resume and not has_checkpoint and (has_adapter(folder.adapter) or folder.read_summary().get("finished")):
        raise UserError(
            f"{folder.path} has no checkpoint to resume from, and training anew would replace its adapter. "
            f"To train that adapter further, give another {setting('out')} and "
            f"{setting('model.adapter', str(export.dirpath))}."
        )
    if not checkpoint:
        export.refuse_to_replace()
    if resume and not checkpoint and exists(folder.config):
        notice(f"{folder.path} has no checkpoint yet, so the run starts from the beginning.")

    if has_checkpoint and settings.has_subclass:
        _report_own_changes(read_config(folder), settings.config)
    with activity("Reading the model's config"):
        module = settings.model_class(**_pinned(settings.model, saved.get(KEY), folder))
        if settings.optimization:
            settings.optimization.apply_to(engine_of(module))
        if not checkpoint:
            choose_rate(engine_of(module))
    data = settings.data_class(**settings.data)
    profiler = callbacks.PhaseProfiler(**_with_dirpath(settings.callbacks["profile"], folder.profile))
    record = RunLog(folder, config, module, data, profiler, export, metrics)
    trainer = _make_trainer(settings, record, extra, saved)
    if trains_in_children(trainer):
        raise UserError(
            "fit cannot finish a run in spawned or forked processes, which is how a notebook uses several devices. "
            f"Pass {setting('trainer.devices', 1)}, or run it from a script or the command line with "
            f"{setting('trainer.strategy', 'ddp')}."
        )
    use_fresh_store()
    with folder.claimed(resuming=resume) if trainer.is_global_zero else nullcontext():
        try:
            trainer.fit(module, data, ckpt_path=checkpoint, weights_only=True)
            if record.needs_final_validation:  # a signal had stopped the run at its last step
                trainer.validate(module, data, verbose=False)
                export.check_outcome(trainer)
        except DivergedError as error:
            record.fail(trainer, error)
            rank_zero_only(export.drop_useless_best)()
            _write_report(folder)  # it shows how the run diverged
            raise
        except RewardError:
            if trainer.global_step and exists(folder.last_checkpoint):
                notice(f"Once the reward is fixed, go on from there:\n  {_resume_command(folder)}")
            raise
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                error.add_note(_memory_advice(folder))
            raise
        except OSError:
            if trainer.global_step and trainer.checkpoint_callback is not None:
                notice(f"Once files can be written again, resume from the last save:\n  {_resume_command(folder)}")
            raise
        finally:
            for file in requeue_checkpoints(folder.path) if trainer.is_global_zero else ():
                if exists(folder.last_checkpoint):  # of which it is a copy
                    file.unlink()
        record.finish(trainer)
        _write_report(folder)
    return "trained" if trainer.is_global_zero else None


def _make_trainer(settings: RunSettings, record: RunLog, extra: Sequence[Callback], checkpoint: Checkpoint) -> Trainer:
    folder, arguments = record.folder, trainer_arguments(settings)
    engine = engine_of(record.module)
    tasks = _task_metrics(settings, arguments["callbacks"], by_default=not settings.has_subclass)
    trains_first = starts_as_its_base(engine) and _may_validate_later(settings, arguments, tasks)
    sampler = SamplesWithBaseline if trains_first else callbacks.SampleGenerations
    samples = sampler(str(folder.path), **settings.callbacks["samples"])
    chosen = [
        ChosenEpochs(engine, arguments, checkpoint),
        callbacks.LossScaling(**settings.callbacks["loss_scaling"]),
        _schedule(settings),
        *tasks,
        Baseline(engine, record, is_due=trains_first),
        record.export,  # before the samples, which matter less
        record.profiler,
        *([samples] if settings.answers_by_default else []),
        record,
        *extra,
    ]
    if isinstance(engine.objective, GRPO) and settings.callbacks["samples"]["count"]:
        chosen.append(ContrastLog(engine.objective, folder))
    if arguments["enable_checkpointing"] is not False:
        dirpath, hint = str(folder.last_checkpoint.parent), _resume_command(folder)
        chosen.append(callbacks.GracefulCheckpoint(dirpath, resume_hint=hint, **settings.callbacks["checkpoint"]))

    automatic = arguments["val_check_interval"] is None and arguments["check_val_every_n_epoch"] == 1
    chosen.append(ValidationSchedule(record.data, automatic=automatic, count=settings.validations))
    if automatic:
        arguments |= {"val_check_interval": 1, "check_val_every_n_epoch": None}
    if arguments["num_sanity_val_steps"] is None:
        arguments["num_sanity_val_steps"] = 0 if trains_first else -1  # -1 is a whole validation
    arguments["default_root_dir"] = arguments["default_root_dir"] or str(folder.path)
    arguments["logger"] = [*arguments["logger"], record.metrics]
    return make_trainer(settings, arguments, chosen)


def _may_validate_later(settings: RunSettings, arguments: Arguments, tasks: Sequence[Callback]) -> bool:
    """A user's own step or metric runs before training, where a mistake in it costs nothing."""
    kinds = [type(one) for one in (*tasks, *arguments["callbacks"]) if isinstance(one, callbacks.TaskMetrics)]
    has_own = settings.has_subclass or set(kinds) - {DefaultTaskMetrics} or settings.callbacks["export"]["monitor"]
    return arguments["num_sanity_val_steps"] is None and not has_own


def _task_metrics(settings: RunSettings, own: Sequence[Callback], *, by_default: bool) -> list[Callback]:
    """`own` are the user's callbacks. A subclass may log the same names itself, so it gets these only if asked."""
    given = {name: value for name, value in settings.callbacks["task"].items() if value is not None}
    has_own = any(isinstance(callback, callbacks.TaskMetrics) for callback in own)
    if given and has_own:
        raise UserError(
            f"{setting('task')} sets a TaskMetrics, and {setting('trainer.callbacks')} has one too. Give only one."
        )
    monitor = settings.callbacks["export"]["monitor"]
    if given.get("max_rows") == 0 and choice_for_logged(monitor) and by_default and not own:
        raise UserError(
            f"{setting('export.monitor')} is {monitor}, but {setting('task.max_rows', 0)} turns the task metrics off."
        )
    if given:
        return [] if given.get("max_rows") == 0 else [callbacks.TaskMetrics(**given)]
    is_wanted = settings.answers_by_default or monitor not in (None, "val/loss")
    return [DefaultTaskMetrics()] if by_default and is_wanted and not has_own else []


def _schedule(settings: RunSettings) -> callbacks.WarmupCosine:
    is_asked_for = any(value is not None for value in settings.callbacks["schedule"].values())
    if is_asked_for and settings.optimization.scheduler:
        raise UserError(
            f"{setting('schedule')} sets the warmup-cosine schedule, which {setting('lr_scheduler')} replaces. "
            "Give only one."
        )
    return callbacks.WarmupCosine(**settings.callbacks["schedule"]) if is_asked_for else _DefaultSchedule()


class _DefaultSchedule(callbacks.WarmupCosine):
    """It gives way to any other scheduler."""

    _is_active = False

    @property
    def state_key(self) -> str:
        return "WarmupCosine"

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        if not trainer.lr_scheduler_configs:
            self._is_active = True
            super().on_train_start(trainer)

    def _set_rates(self, trainer: Trainer) -> None:
        if self._is_active:
            super()._set_rates(trainer)


class ValidationSchedule(Callback):
    """Validates after the last step. If `automatic`, also after each quarter of the run, or each epoch if sooner."""

    def __init__(self, data: InstructionDataModule, *, automatic: bool, count: int | None = None) -> None:
        """With `count`, an automatic schedule has that many, evenly spaced."""
        self.data = data
        self.count = count
        self.automatic = automatic

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Lightning would find this mistake only after the weights have loaded.
        interval = getattr(trainer, "val_check_interval", None)  # absent when it is a time
        if stage != "fit" or not isinstance(interval, int) or trainer.check_val_every_n_epoch is None:
            return
        batches = len(self.data.train_dataloader())
        if interval > batches:
            raise UserError(
                f"val_check_interval is {interval}, but an epoch has {batches} batches. "
                f"Lower it, or count across epochs with {setting('trainer.check_val_every_n_epoch', None)}."
            )

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        if checkpoint["global_step"]:
            trainer.num_sanity_val_steps = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.automatic:
            window = trainer.accumulate_grad_batches
            steps_per_epoch = trainer.num_training_batches / window
            steps = min(trainer.estimated_stepping_batches / _VALIDATIONS_PER_RUN, steps_per_epoch)
            if self.count is not None:
                steps = trainer.estimated_stepping_batches / self.count
            validate_every(trainer, math.ceil(steps) * window)

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        if trainer.global_step >= planned_steps(trainer):
            trainer.should_stop = True  # Lightning validates before it stops early


def _is_finished(folder: RunFolder, config: str, settings: RunSettings, export: callbacks.AdapterExport) -> bool:
    """Whether the run finished with the same settings, and its adapter is still there."""
    defaults = default_sections(settings.model_class, settings.data_class)
    if not has_finished_with(folder, yaml.safe_load(config), defaults):
        return False
    summary = folder.read_summary()
    return exported_step(export.dirpath) == (summary["best_step"] or summary["steps"])


def _report_own_changes(earlier: Json, now: Json) -> None:
    """Only its author knows whether a subclass's own argument may change within a run."""
    for section, base in (("model", LoRAModule), ("data", InstructionDataModule)):
        before, after = arguments_in(earlier, section), arguments_in(now, section)
        for name in sorted((before.keys() & after.keys()) - inspect.signature(base).parameters.keys()):
            if before[name] != after[name]:
                notice(f"The run goes on with {section}.{name} {after[name]!r}; it had {before[name]!r}.")


def _pinned(model: Arguments, saved: Checkpoint | None, folder: RunFolder) -> Arguments:
    """A branch may move, so stay on the checkpoint's commit unless another base or revision is named."""
    if saved and not saved["quantize"] and model.get("adapter") and model.get("quantize", "") is None:
        model = model | {"quantize": "none"}  # whatever the adapter that it started from had
    if not saved or "revision" not in model or model.get("base", "") not in (None, saved["base"]):
        return model
    earlier = arguments_in(read_config(folder), "model")
    return model | {"revision": saved["revision"]} if model["revision"] == earlier.get("revision") else model


def _with_dirpath(arguments: Arguments, default: AnyPath) -> Arguments:
    return arguments | {"dirpath": arguments["dirpath"] or str(default)}


def _memory_advice(folder: RunFolder) -> str:
    """A resume accepts only the settings that leave the gradient as it is."""
    start = _resume_command(folder) if exists(folder.config) else "the same command"
    long_rows = f"{setting('model.tiled_mlp', True)} {setting('model.offload_activations', True)}"
    lines = [
        f"Out of memory. Add these, from the least costly to the most, to {start}",
        f"  {setting('model.activation_checkpointing', True)}",
        f"  {setting('model.micro_batch_tokens', 512)}    (the same gradient, unless dropout is on)",
        f"  {long_rows}    (for rows of many thousand tokens)",
    ]
    if exists(folder.last_checkpoint):
        lines.append(
            "If that is not enough, start a new run, "
            f"with another {setting('out')} and with a 4-bit base or shorter rows."
        )
    else:
        lines += [f"  {setting('model.quantize', 'nf4')}", f"  {setting('data.max_length', 1024)}"]
    return "\n".join([*lines, f"`{command('plan')}` with the same settings shows what needs the memory."])


def _resume_command(folder: RunFolder) -> str:
    return command("fit", out=str(folder.path), resume=True)


@rank_zero_only
@activity("Writing the report")
def _write_report(folder: RunFolder) -> None:
    try:
        commands.report(str(folder.path))
    except Exception as error:  # the run itself is saved by now
        retry = command("report", folder.path)
        notice(f"The report could not be written ({error!r}). Try `{retry}`.")


def measure(stage: str, settings: RunSettings) -> Mapping[str, float] | None:
    """The metrics of "validate" or "test" by their logged names, on rank 0 only."""
    module, data = settings.model_class(**settings.model), settings.data_class(**settings.data)
    checkpoint = open_checkpoint(settings.ckpt_path)[0] if settings.ckpt_path else None
    arguments = trainer_arguments(settings)
    arguments |= {"logger": arguments["logger"] or False, "enable_checkpointing": False}
    chosen = [*_task_metrics(settings, arguments["callbacks"], by_default=False), StepProgressBar()]
    trainer = make_trainer(settings, arguments, chosen)
    run = trainer.test if stage == "test" else trainer.validate
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`")  # only training needs its callbacks
        results = run(module, data, ckpt_path=checkpoint, verbose=False)
    if not results:
        raise UserError(
            f"There is no data to {stage} on. Pass {setting('data.test' if stage == 'test' else 'data.val')}."
        )
    if not checkpoint and engine_of(module).objective.has_reference:
        notice(
            "This model is its own reference, so every reward is 0. For a run's rewards, pass its checkpoint as "
            f"{setting('ckpt_path')}. To compare models, use `evaluate`."
        )
    elif not checkpoint and not module.hparams.get("adapter"):
        notice(
            "These figures are the base model's. To measure a trained one, "
            f"add {setting('model.adapter')} or {setting('ckpt_path')}."
        )
    return {name: value for loader in results for name, value in loader.items()} if trainer.is_global_zero else None
