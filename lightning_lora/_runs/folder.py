"""The files of a run's folder: their names, their lock, and `metrics.csv`."""

import csv
import io
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import SupportsFloat

from filelock import FileLock, Timeout
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lightning_lora._runs.log_file import LogFile
from lightning_lora._stored.run_record import RUN_FILE
from lightning_lora._system.files import AnyPath, PathOrUrl, check_writable, exists, read_json, to_path
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

Metrics = Mapping[int, Mapping[str, float]]  # by step

SAMPLES_FILE = "samples.json"
_SECONDS_BETWEEN_SAVES = 10
_FORMULA_STARTS = tuple("=+-@\t\r")  # a spreadsheet would run such a name


class RunFolder:
    def __init__(self, path: PathOrUrl) -> None:
        found = to_path(path)
        self.path = Path(os.path.abspath(found)) if isinstance(found, Path) else found
        self.adapter = self.path / "adapter"
        self.best = self.path / "best"
        self.last = self.path / "last"  # only where `adapter` holds the best
        self.record = self.path / RUN_FILE
        self.last_checkpoint = self.path / "checkpoints" / "last.ckpt"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.csv"
        self.summary = self.path / "summary.json"
        self.profile = self.path / "profile"
        self.samples = self.path / SAMPLES_FILE
        self.contrasts = self.path / "best-and-worst.json"  # of a GRPO run's answers
        self.evaluations = self.path / "evaluation"
        self.given_rows = self.path / "given-rows"  # those that `fit` was given in memory
        self.report = self.path / "report.html"
        self.sweep = self.path / "sweep.json"  # this and the next two only where the run is a sweep's best
        self.trials = self.path / "trials"
        self.comparison = self.path / "comparison.html"

    @classmethod
    def around(cls, path: PathOrUrl) -> "RunFolder | None":
        """The run that holds this adapter or checkpoint."""
        runs = map(cls, cls(path).path.parents[:2])
        return next((run for run in runs if exists(run.config) and exists(run.summary)), None)

    def logged_metrics(self) -> dict[int, dict[str, float]]:
        file = LogFile(self.metrics).latest()
        return {} if file is None else read_metrics(file)

    def read_summary(self) -> Json:
        """Empty if there is none yet."""
        file = LogFile(self.summary).latest()
        return {} if file is None else read_json(file)

    @contextmanager
    def claimed(self, *, resuming: bool) -> Iterator[None]:
        """Keep other runs out. A run that fails before it writes anything leaves nothing."""
        check_writable(self.path)
        with _locked(self.path) if isinstance(self.path, Path) else nullcontext():  # an object store has no locks
            self.check_free(resuming=resuming)
            yield

    def check_free(self, *, resuming: bool, can_resume: bool = True) -> None:
        ours = [self.adapter, self.last_checkpoint.parent, self.config, self.metrics, self.summary, self.profile]
        ours += [self.samples, self.contrasts, self.report, self.best, self.last, self.record, self.sweep]
        ours += [] if can_resume else [self.comparison, *self.trials.glob("[0-9]*")]
        taken = [path.name for path in ours if exists(path)]
        another = f"Choose another {setting('out')}"
        if taken and not (resuming and self.config.name in taken):
            way_out = "" if resuming or not can_resume else f", or add {setting('resume', True)} to continue"
            raise UserError(f"{self.path} already holds {', '.join(taken)}. {another}{way_out}.", setting="out")
        if not taken and self._holds_model():
            raise UserError(
                f"{self.path} holds a model, which a run's private files must not join. {another}.", setting="out"
            )

    def _holds_model(self) -> bool:
        names = {file.name for file in self.path.iterdir()} if exists(self.path) else set()
        return any(name.endswith((".safetensors", ".gguf")) for name in names)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"Another run is writing to {folder} right now.") from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink(missing_ok=True)
            if is_new:
                folder.rmdir()


class MetricsFile(Logger):
    """Unlike CSVLogger, it keeps what came before a resume. `step` counts the steps done; 0 is before training."""

    name = version = ""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder
        self.rows: dict[int, dict[str, float]] = {}
        self._unsaved = False
        self._save_at = 0.0

    @property
    def save_dir(self) -> str:
        return str(self.folder.path)

    def log_hyperparams(self, *args: object, **kwargs: object) -> None:
        """They are in config.yaml."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # Lightning numbers steps from 0. Validations come through `add`, since its step for them can be off by one.
        self.add((step or 0) + 1, {name: value for name, value in metrics.items() if not name.startswith("val/")})

    def add(self, step: int, metrics: Mapping[str, SupportsFloat]) -> None:
        if metrics.keys() - {"epoch"}:
            self.rows.setdefault(step, {}).update({name: float(value) for name, value in metrics.items()})
            self._unsaved = True

    def continue_from(self, step: int) -> None:
        """Keep the file's lines up to `step`. The later ones will be logged again."""
        self.rows = {at: row for at, row in self.folder.logged_metrics().items() if at <= step}

    def save(self) -> None:
        if time.monotonic() >= self._save_at:
            self.write()

    def finalize(self, status: str) -> None:
        self.write()

    @rank_zero_only
    def write(self) -> None:
        if not self._unsaved:
            return
        began, text = time.monotonic(), io.StringIO()
        names = list(dict.fromkeys(name for row in self.rows.values() for name in row))
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["step", *(f"'{name}" if name.startswith(_FORMULA_STARTS) else name for name in names)])
        for step, row in sorted(self.rows.items()):
            writer.writerow([step, *(f"{row[name]:.9g}" if name in row else "" for name in names)])
        LogFile(self.folder.metrics).write(text.getvalue())
        self._unsaved = False
        # The file is written whole, so a long one is written less often.
        self._save_at = began + max(_SECONDS_BETWEEN_SAVES, 200 * (time.monotonic() - began))


def read_metrics(path: AnyPath) -> dict[int, dict[str, float]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return {
                int(row.pop("step")): {name.removeprefix("'"): float(value) for name, value in row.items() if value}
                for row in csv.DictReader(file)
            }
    except (KeyError, ValueError, TypeError, AttributeError, csv.Error) as error:
        raise UserError(f"{path} is not as fit wrote it ({error!r}). Restore it, or delete it.") from error


def learns_from_rewards(metrics: Metrics) -> bool:
    return any("train/equal_groups" in row for row in metrics.values())


def series(metrics: Metrics, name: str) -> tuple[list[int], list[float]]:
    steps = [step for step in sorted(metrics) if math.isfinite(metrics[step].get(name, math.nan))]
    return steps, [metrics[step][name] for step in steps]
