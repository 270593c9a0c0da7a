"""The sweep command: train the trials that are due, until the best is known, and leave that as the folder's run."""

import json
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import optuna
import yaml
from filelock import FileLock, Timeout
from lightning import Callback, Trainer
from torch import nn

from lightning_lora import callbacks, commands
from lightning_lora._display.console import plural, say, table_text
from lightning_lora._display.fit_output import print_results
from lightning_lora._evaluation.formatting import score_text
from lightning_lora._runs.config_file import arguments_in, config_digest, config_text, read_config
from lightning_lora._runs.folder import RunFolder
from lightning_lora._system.files import check_writable, exists, read_json, write_json, write_text
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.commands._run_settings import RunSettings
from lightning_lora.commands._sweep.grid import Grid, with_values
from lightning_lora.commands._sweep.halving import STOPS, VALIDATIONS, due_trials
from lightning_lora.commands._sweep.study import Study
from lightning_lora.commands._sweep.trial import score_of, train_to
from lightning_lora.errors import DivergedError, UserError

_SECONDS_BETWEEN_LOOKS = 2
_ENOUGH_ROWS = 20
_STUDY_FILE = "optuna.log"
_ONE_DEVICE = ("auto", 1, "1")


def stored_sweep(folder: RunFolder) -> Json:
    """Its `config` and its `grid`. Empty if the folder has none."""
    return read_json(folder.sweep) if exists(folder.sweep) else {}


class Sweep:
    def __init__(self, settings: RunSettings, folder: RunFolder, grid: Mapping[str, object] | None) -> None:
        """It checks every trial's settings, and writes nothing."""
        _refuse_unsuitable(settings, folder)
        if not exists(folder.sweep):
            folder.check_free(resuming=False, can_resume=False)
        self._folder = folder
        self._config = yaml.safe_load(config_text(settings.config))
        self._grid = Grid.of(grid, settings)
        self._trials_folder = Path(str(folder.trials))
        self._runs = [RunFolder(self._trials_folder / str(number)) for number in range(len(self._grid.trials))]
        self._settings = [
            with_values(settings, _on_one_device(settings) | values, run)
            for values, run in zip(self._grid.trials, self._runs, strict=True)
        ]
        for own in self._settings:
            own.model_class(**own.model)
            own.data_class(**own.data)
        exporting = settings.callbacks["export"]
        export = callbacks.AdapterExport(str(folder.adapter), monitor=exporting["monitor"], mode=exporting["mode"])
        self._metric = export.monitor or "val/loss"
        self._maximize = export.mode == "max"

    def run(self, extra: Sequence[Callback] = ()) -> None:
        """As one of any number of workers."""
        with _quiet_optuna():
            with self._locked():
                self._record()
                self._study = Study(self._trials_folder / _STUDY_FILE, self._grid, maximize=self._maximize)
            say(f"{plural(len(self._runs), 'trial')} in {self._trials_folder}, ranked by {self._metric}.")
            is_waiting = False
            while due := self._due():
                has_worked = any(self._try(number, extra) for number in due)
                if not (has_worked or is_waiting):
                    say("Waiting for the other workers' trials.")
                is_waiting = not has_worked
                time.sleep(_SECONDS_BETWEEN_LOOKS * is_waiting)
            with self._locked():
                self._finish()

    def _locked(self) -> FileLock:
        check_writable(self._trials_folder)
        self._trials_folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self._trials_folder / ".lock")

    def _record(self) -> None:
        record = json.loads(json.dumps({"grid": self._grid.values, "config": self._config}))
        if not (stored := stored_sweep(self._folder)):
            write_json(self._folder.sweep, record)
            return
        before, now = _comparable(stored), _comparable(record)
        changed = [name for name in before | now if before.get(name) != now.get(name)]
        if changed and any(self._trials_folder.glob("*/checkpoints/*.ckpt")):
            raise UserError(
                f"{self._folder.path} holds a sweep with another {changed[0]}: {before.get(changed[0])!r}. "
                f"Change it back, or choose another {setting('out')}."
            )
        if changed:  # it failed before it had trained anything
            for path in self._trials_folder.glob("[!.]*"):
                if path.name.isdigit():
                    shutil.rmtree(path)
            (self._trials_folder / _STUDY_FILE).unlink(missing_ok=True)
            write_json(self._folder.sweep, record)

    def _due(self) -> dict[int, int]:
        return due_trials(self._grid.rivals, self._study.progress())

    def _try(self, number: int, extra: Sequence[Callback]) -> bool:
        """False if another worker has the trial. The system frees the lock of one that is killed."""
        with suppress(Timeout), FileLock(self._trials_folder / f".{number}.lock", blocking=False):
            if (stop := self._due().get(number)) is not None:
                self._advance(number, stop, extra)
            return True
        return False

    def _advance(self, number: int, stop: int, extra: Sequence[Callback]) -> None:
        name = f"Trial {number} ({self._describe(number)})"
        say(f"\n{name}, to {stop / VALIDATIONS:.0%} of its steps")
        try:
            train_to(stop, self._settings[number], self._runs[number], extra)
        except DivergedError as error:
            self._study.fail(number)
            say(f"Trial {number} has failed. {error}", "yellow")
            return
        score = score_of(self._runs[number], self._metric, maximize=self._maximize)
        self._study.report(number, stop, score)
        say(f"Trial {number}: {self._metric} {self._score_text(score)}")

    def _finish(self) -> None:
        self._study.end_trials()
        progress = self._study.progress()

        def standing(number: int) -> tuple[bool, int, float]:
            stop = max(progress[number].scores, default=0)
            return progress[number].has_failed, -stop, progress[number].scores.get(stop, 0)

        trials: list[Json] = []
        for number in sorted(range(len(progress)), key=standing):
            has_failed, stop, score = standing(number)
            state = "failed" if has_failed else "finished" if -stop == STOPS[-1] else "stopped"
            trial: Json = {"trial": number, "settings": self._grid.trials[number], "state": state}
            trial["steps"] = self._runs[number].read_summary().get("steps", 0)
            trials.append(trial | {"score": None if has_failed else -score if self._maximize else score})
        self._print(trials)
        if trials[0]["state"] != "finished":
            raise DivergedError(f"Every trial has failed. Try lower rates, with another {setting('out')}.")
        best = trials[0]["trial"]
        if "trials" not in (stored := stored_sweep(self._folder)):  # or the run may have been changed since
            self._adopt(self._runs[best])
            commands.report(*(str(run.path) for run in self._runs), out=str(self._folder.comparison))
            write_json(self._folder.sweep, stored | {"metric": self._metric, "trials": trials})
        say(f"Trial {best} is the best, and is now the run in {self._folder.path}.")
        if 0 < (rows := self._folder.read_summary()["data"]["val_examples"]) < _ENOUGH_ROWS:
            say(
                f"{plural(rows, 'validation row')} can mislead. To be surer, give more with {setting('data.val')}.",
                "yellow",
            )
        say(f"All trials: {self._folder.comparison}")
        print_results(self._folder, self._folder.read_summary())

    def _adopt(self, best: RunFolder) -> None:
        """Its summary is written last, so until then the folder holds no finished run."""
        folder = self._folder
        own = (best.summary.name, best.report.name, best.evaluations.name, ".*")
        shutil.copytree(str(best.path), str(folder.path), ignore=shutil.ignore_patterns(*own), dirs_exist_ok=True)
        config = read_config(best) | {"out": str(folder.path)}
        write_text(folder.config, config_text(config))
        changes = {"adapter": str(folder.adapter), "config_sha256": config_digest(read_config(folder))}
        write_json(folder.summary, best.read_summary() | changes)
        commands.report(str(folder.path))

    def _print(self, trials: list[Json]) -> None:
        rows = {
            str(trial["trial"]): [
                *map(_value_text, trial["settings"].values()),
                "" if trial["score"] is None else self._score_text(trial["score"]),
                f"{trial['steps']:,}",
                trial["state"],
            ]
            for trial in trials
        }
        say("\n" + table_text([*self._grid.values, self._metric, "Steps", ""], rows, "Trial"))

    def _describe(self, number: int) -> str:
        return ", ".join(f"{name} {_value_text(value)}" for name, value in self._grid.trials[number].items())

    def _score_text(self, score: float) -> str:
        return score_text(self._metric.removeprefix("val/"), score)


def _value_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _comparable(sweep: Json) -> Json:
    """Each worker may have its own device."""
    config = sweep["config"]
    sections = [name for name, value in config.items() if isinstance(value, dict)]
    flat = {name: value for name, value in config.items() if name not in sections}
    flat |= {f"{name}.{key}": value for name in sections for key, value in arguments_in(config, name).items()}
    flat["grid"] = list(sweep["grid"].items())  # its order numbers the trials
    return {name: value for name, value in flat.items() if name not in ("out", "trainer.devices")}


def _on_one_device(settings: RunSettings) -> Json:
    return {"trainer.devices": 1} if settings.config["trainer"]["devices"] == "auto" else {}


def _refuse_unsuitable(settings: RunSettings, folder: RunFolder) -> None:
    trainer = settings.config["trainer"]
    if not isinstance(folder.path, Path):
        raise UserError("A sweep's workers share a folder on a disk, not a URL.", setting="out")
    if isinstance(settings.trainer, Trainer) or isinstance(settings.model.get("base"), nn.Module):
        raise UserError("Each trial loads its own model and has its own Trainer. Give a name, and a dict of arguments.")
    devices = trainer["devices"]
    if trainer["num_nodes"] != 1 or not (devices in _ONE_DEVICE or (isinstance(devices, list) and len(devices) == 1)):
        raise UserError(
            "A trial runs on one device. To use several, start the same sweep once for each, "
            f"with {setting('trainer.devices', [0])}, {setting('trainer.devices', [1])} and so on."
        )
    unusable = {
        "ckpt_path": settings.ckpt_path,
        "export.dirpath": settings.callbacks["export"]["dirpath"],
        "profile.dirpath": settings.callbacks["profile"]["dirpath"],
        "trainer.enable_checkpointing": trainer["enable_checkpointing"] is False,
    }
    if name := next((name for name, is_given in unusable.items() if is_given), None):
        raise UserError(f"Each trial keeps its own files and checkpoints, so leave {setting(name)} out.", setting=name)


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)
