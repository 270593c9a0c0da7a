"""The files of a run's `--out` folder, and its lock."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_lora._system.files import PathOrUrl, check_writable, exists, to_path
from lightning_lora.errors import UserError

SAMPLES_FILE = "samples.json"


class RunFolder:
    def __init__(self, path: PathOrUrl) -> None:
        found = to_path(path)
        self.path = Path(os.path.abspath(found)) if isinstance(found, Path) else found
        self.adapter = self.path / "adapter"
        self.last_checkpoint = self.path / "checkpoints" / "last.ckpt"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.csv"
        self.summary = self.path / "summary.json"
        self.profile = self.path / "profile"
        self.samples = self.path / SAMPLES_FILE
        self.report = self.path / "report.html"

    @contextmanager
    def claimed(self, *, resuming: bool) -> Iterator[None]:
        """Keep other runs out. A run that fails before it writes anything leaves nothing."""
        check_writable(self.path)
        with _locked(self.path) if isinstance(self.path, Path) else nullcontext():  # an object store has no locks
            ours = [self.adapter, self.last_checkpoint.parent, self.config, self.metrics, self.summary, self.profile]
            ours += [self.samples, self.report]
            taken = [path.name for path in ours if exists(path)]
            if taken and not (resuming and self.config.name in taken):
                way_out = "" if resuming else ", or add --resume to continue"
                raise UserError(f"{self.path} already holds {', '.join(taken)}. Choose another --out{way_out}.")
            yield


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
