"""The whole check, in order. This process never imports torch, so that it can always enforce the deadline."""

import json
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict
from importlib.util import cache_from_source, find_spec
from pathlib import Path

from benchmarks.gpu_check.agenda import agenda, what_is_missing
from benchmarks.gpu_check.deadline import Deadline
from benchmarks.gpu_check.options import Options
from benchmarks.gpu_check.prepared import Prepared
from benchmarks.gpu_check.results import Results, Run, Status
from benchmarks.gpu_check.runs import obstacle, perform, settings_for, twin_of
from benchmarks.gpu_check.suite import SuiteProcess
from benchmarks.speed.launch import Launcher
from benchmarks.speed.process import Child, offline_on_one_device
from lightning_lora.errors import UserError

_PROBE_SECONDS, _TEST_SECONDS, _PREPARATION_SECONDS = 60, 270, 240
_FINDS_GPU = "import sys, torch; torch.cuda.is_available() or sys.exit(f'torch {torch.__version__} finds no GPU')"


def run_check(options: Options) -> Results:
    deadline = Deadline(60 * options.minutes)
    results = Results(asdict(options), [Run(case=case) for case in agenda(options.models, options.contenders)])
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        Check(options, results, deadline, Path(scratch)).run()
    results.wall_seconds, results.finished = deadline.elapsed, True
    results.write(options.out)
    return results


class Check:
    def __init__(self, options: Options, results: Results, deadline: Deadline, scratch: Path) -> None:
        self._options, self._results, self._deadline, self._scratch = options, results, deadline, scratch
        self._variables = {"LIGHTNING_LORA_CACHE": str(scratch / "cache"), **_bytecode_cache(scratch)}

    def run(self) -> None:
        if self._options.device == "cuda":
            self._require_gpu()
        for run in self._results.runs:
            if missing := what_is_missing(run.case, self._options.litgpt_python):
                run.end(Status.SKIPPED, missing)
        self._save()
        self._test_and_prepare()
        for run in self._pending():
            self._time(run)
            self._save()
            _tell(f"{run.case}: {run.status}", self._deadline)

    def _require_gpu(self) -> None:
        limit = self._deadline.limit(_PROBE_SECONDS)
        with Child([sys.executable, "-c", _FINDS_GPU], self._variables, limit.seconds) as probe:
            probe.wait()
            if probe.status and not probe.timed_out:
                cause = "".join(probe.last_lines()[-1:])
                raise UserError(
                    f"CUDA cannot be used: {cause}. To try this command on a tiny model, pass --device cpu."
                )

    def _test_and_prepare(self) -> None:
        """Run both in parallel, since neither is timed. The timed runs then have the device to themselves."""
        options, results, suite = self._options, self._results, self._results.tests
        limit = self._deadline.limit(_PREPARATION_SECONDS)
        with ExitStack() as stack:
            preparer = stack.enter_context(self._start_preparing(limit.seconds))
            if find_spec("pytest") is None:
                suite.end(Status.SKIPPED, "pytest is not installed")
            else:
                test_limit = self._deadline.limit(_TEST_SECONDS)
                tests = stack.enter_context(
                    SuiteProcess(suite, options.tests, options.device, self._scratch, self._variables, test_limit)
                )
            while Status.PENDING in (suite.status, results.preparation.status):
                time.sleep(0.25)
                before = asdict(results)
                if suite.status == Status.PENDING:
                    tests.update()
                if results.preparation.status == Status.PENDING and not preparer.running():
                    self._end_preparation(preparer)
                if asdict(results) != before:
                    self._save()
        _tell(f"tests: {suite.status}; preparation: {results.preparation.status}", self._deadline)

    def _start_preparing(self, seconds: float) -> Child:
        options, cases = self._options, [asdict(run.case) for run in self._pending()]
        request = {"device": options.device, "litgpt_python": str(options.litgpt_python), "steps": options.steps}
        (self._scratch / "request.json").write_text(json.dumps(request | {"cases": cases}))
        command = [sys.executable, "-m", f"{__package__}.prepare", str(self._scratch)]
        return Child(command, self._variables | offline_on_one_device(options.device), seconds)

    def _end_preparation(self, preparer: Child) -> None:
        step, machine = self._results.preparation, self._scratch / "machine.json"
        step.wall_seconds = preparer.seconds
        if preparer.timed_out:  # a slow disk is not a failure, and the first model may be ready
            step.end(Status.OUT_OF_TIME, f"it was stopped after {preparer.seconds:.0f} s")
        elif preparer.status:
            step.end(Status.FAILED, preparer.failure())
            step.output = preparer.last_lines()
        else:
            step.end(Status.PASSED)
        if machine.exists():
            self._results.machine = json.loads(machine.read_text())

    def _time(self, run: Run) -> None:
        options, folder = self._options, self._scratch / run.case.model
        prepared = Prepared.read(folder)
        if prepared is None:
            too_slow = self._results.preparation.status == Status.OUT_OF_TIME
            run.end(Status.OUT_OF_TIME if too_slow else Status.SKIPPED, "the model was not prepared")
        elif reason := obstacle(run.case, prepared):
            run.end(Status.SKIPPED, reason)
        elif twin := twin_of(run, self._results.runs, prepared, options.device):
            run.end(Status.SKIPPED, f"it would duplicate {twin.case.variant}")
        elif self._deadline.left <= self._quickest_run(run.case.model):
            run.end(Status.OUT_OF_TIME, "too little time was left to start it")
        else:
            run.settings = settings_for(run.case, prepared, options.device)
            launcher = Launcher(
                folder / "model", folder, options.device, prepared.dtype, options.litgpt_python, self._variables
            )
            perform(run, prepared, launcher, self._deadline)

    def _quickest_run(self, model: str) -> float:
        """With less time left than this, another run of this model cannot finish and would only delay smaller ones."""
        passed = [run for run in self._results.runs if run.status == Status.PASSED]
        return min((run.wall_seconds for run in passed if run.case.model == model), default=0.0)

    def _pending(self) -> list[Run]:
        return [run for run in self._results.runs if run.status == Status.PENDING]

    def _save(self) -> None:
        self._results.wall_seconds = self._deadline.elapsed
        self._results.write(self._options.out)


def _bytecode_cache(scratch: Path) -> dict[str, str]:
    """If the libraries were installed without bytecode, cache it so that each process does not recompile them."""
    sources = [find_spec(name).origin for name in ("torch", "transformers", "lightning")]
    if all(Path(cache_from_source(source)).exists() for source in sources):
        return {}
    return {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}


def _tell(text: str, deadline: Deadline) -> None:
    print(f"[{deadline.elapsed:3.0f} s] {text}", file=sys.stderr, flush=True)
