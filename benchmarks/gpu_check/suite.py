"""Run the CUDA tests, and read their outcomes as they arrive."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

from benchmarks.gpu_check.deadline import Limit
from benchmarks.gpu_check.results import Status, Suite
from benchmarks.speed.process import Child

_NO_TESTS = 5  # pytest's exit status when no test is collected, including when the whole file is skipped


class SuiteProcess(Child):
    def __init__(
        self, suite: Suite, tests: Path, device: str, scratch: Path, variables: Mapping[str, str], limit: Limit
    ) -> None:
        self._suite, self._is_deadline = suite, limit.is_deadline
        self._outcomes = scratch / "outcomes.jsonl"
        self._outcomes.touch()
        command = [sys.executable, "-m", "pytest", str(tests), "-q", "--tb=short", f"--basetemp={scratch / 'pytest'}"]
        command += ["-p", "no:cacheprovider", "-p", f"{__package__}.pytest_log", f"--outcome-log={self._outcomes}"]
        own = {"LIGHTNING_LORA_TEST_ACCELERATOR": device, "HF_HUB_OFFLINE": "1"}
        super().__init__(command, {**variables, **own}, limit.seconds)

    def update(self) -> None:
        """Bring the suite up to date. It stays pending while pytest runs."""
        suite, running = self._suite, self.running()
        *whole_lines, _ = self._outcomes.read_text().split("\n")
        suite.outcomes = dict(map(json.loads, whole_lines))
        if running:
            return
        suite.wall_seconds = self.seconds
        suite.end(*self._verdict())
        if suite.status in (Status.FAILED, Status.OUT_OF_TIME):
            suite.output = self.last_lines()

    def _verdict(self) -> tuple[Status, str]:
        suite = self._suite
        if failed := suite.having(Status.FAILED):
            return Status.FAILED, f"{len(failed)} of {len(suite.outcomes)} failed"
        if self.timed_out:
            status = Status.OUT_OF_TIME if self._is_deadline else Status.FAILED
            return status, f"pytest was stopped after {self.seconds:.0f} s"
        skipped = suite.having(Status.SKIPPED)
        if self.status and not (self.status == _NO_TESTS and skipped):
            return Status.FAILED, self.failure()
        if skipped and not suite.having(Status.PASSED):
            return Status.SKIPPED, suite.outcomes[skipped[0]]["detail"]
        return Status.PASSED, ""
