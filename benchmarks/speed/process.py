"""A child process that is stopped at its time limit."""

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

ROOT = Path(__file__).parents[2]
_SECONDS_TO_DIE = 5  # how long to wait after a kill, since a process can be stuck in a driver


class Child:
    """Starts at once, in the repository's root. Leaving its `with` block kills it and whatever it started."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], seconds: float) -> None:
        self._began, self._limit = time.monotonic(), seconds
        self.timed_out = False
        self.seconds = 0.0  # how long it has run, as of the last `running()`
        # A pipe would fill up, or be held open by a grandchild.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **variables},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()
        self._log.close()

    @property
    def status(self) -> int | None:
        return self._process.returncode

    def running(self) -> bool:
        """Also enforces the time limit."""
        if self.timed_out or self.status is not None:
            return False
        self.seconds = time.monotonic() - self._began
        if self._process.poll() is None and self.seconds >= self._limit:
            self.timed_out = True
            self._kill()
        return not self.timed_out and self.status is None

    def wait(self) -> None:
        while self.running():
            time.sleep(0.1)

    def last_lines(self) -> list[str]:
        """The end of its stdout and stderr. Call this only after the process has ended."""
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip().splitlines()[-25:]

    def failure(self) -> str:
        last_line = "".join(self.last_lines()[-1:])
        return f"it failed with status {self.status}: {last_line[:200]}"

    def _kill(self) -> None:
        if self._process.poll() is not None:
            return
        descendants = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_DIE)


def offline_on_one_device(device: str) -> dict[str, str]:
    """The environment of a process that downloads nothing, and sees the first GPU or none."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": first_gpu if device == "cuda" else ""}
