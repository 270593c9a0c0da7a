"""The whole check, in order. All work is in child processes, so that the deadline holds even if one hangs."""

import math
import sys
import time
from dataclasses import dataclass, replace
from importlib.util import cache_from_source, find_spec
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu_check import prepare
from benchmarks.gpu_check.results import Results, Run, Status, Step
from benchmarks.speed.job import UNSLOTH, Settings
from benchmarks.speed.launch import NoResult
from benchmarks.speed.process import Child, offline_on_one_device
from benchmarks.speed.roster import CONTENDERS

# The most that one process may take within the usual deadline, so that a hang leaves time for the rest.
_TEST_SECONDS = 270
_PREPARATION_SECONDS = 240
_RUN_SECONDS = 180
_USUAL_MINUTES = 9
_SECONDS_TO_CLOSE = 15  # for killing a child and deleting 19 GB of models

_SMALL = ("random-tiny", "random-1b")
_LARGE = ("random-8b",)
# The models, the contender, whether to use NF4, and a peer's largest micro-batch. Ours come first, then the peers that
# are likeliest to be fastest. A step's rows are sorted by length, so two micro-batches need less padding than one.
_ORDER = (
    (_SMALL, "ours", False, 8),
    (_LARGE, "ours", True, 8),
    (_LARGE, "ours", False, 8),
    (_SMALL + _LARGE, "unsloth", False, 8),
    (_SMALL + _LARGE, "trl-best", False, 8),
    (_LARGE, "unsloth", True, 8),
    (_SMALL, "trl-padded", False, 8),
    (_SMALL, "peft-lightning", False, 8),
    (_LARGE, "trl-best", True, 8),
    (_LARGE + _SMALL, "trl-padded", False, 4),
    (_LARGE + _SMALL, "peft-lightning", False, 4),
    (_SMALL, "ours-checkpointing", False, 8),
    (_LARGE, "peft-lightning", True, 4),
    (_LARGE, "trl-padded", True, 4),
    (_SMALL, "ours", True, 8),
    (_SMALL, "trl-defaults", False, 8),
    (_SMALL, "litgpt", False, 8),  # it needs a copy of the weights in its own format
)
_PACKAGES = {"trl_peft": ["trl", "datasets"], "unsloth_lora": ["datasets"]}


@dataclass(frozen=True)
class Options:
    minutes: float
    device: str
    models: list[str]
    contenders: list[str]
    steps: int | None
    tests: Path
    out: Path


class Check:
    def __init__(self, options: Options, scratch: Path) -> None:
        self._options = options
        self._scratch = scratch
        self._deadline = time.monotonic() + 60 * options.minutes - _SECONDS_TO_CLOSE
        self._variables = {"HF_HUB_OFFLINE": "1", "LIGHTNING_LORA_CACHE": str(scratch / "cache")}
        if not Path(cache_from_source(find_spec("torch").origin)).exists():  # or each process would compile it all
            self._variables |= {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}

    def run(self) -> Results:
        options = self._options
        results = Results(_agenda(options))
        results.write(options.out)
        runs = [run for run in results.runs if run.status == Status.PENDING]
        self._test_and_prepare(results, runs)
        results.write(options.out)
        for run in runs:
            prepared = prepare.read(self._scratch, run.model)
            if self._is_late():
                run.end(Status.OUT_OF_TIME, "the deadline came first")
            elif prepared is None:
                run.end(Status.SKIPPED, "the model was not prepared")
            else:
                results.machine = prepared.machine
                self.measure(run, prepared)
            results.write(options.out)
            print(f"{run.name}: {run.status}", file=sys.stderr, flush=True)
        return results

    def measure(self, run: Run, prepared: prepare.Prepared) -> None:
        # If our run does not fit, a peer's will not either.
        plan = prepared.plans.get(run.name) or prepared.plans.get(f"{run.setup} ours")
        if plan and not plan["fits"]:
            run.end(Status.SKIPPED, f"plan says that {plan['peak_memory_bytes'] / 1e9:.1f} GB do not fit")
            return
        if not prepared.has_weights:
            run.end(Status.SKIPPED, "TMPDIR has no room for the weights")
            return
        run.plan = prepared.plans.get(run.name)
        for settings in _settings_to_try(run, self._options.device, prepared.workload.mean_length):
            run.settings = settings
            self._attempt(run, prepared)
            if "out of memory" not in "".join(run.output).lower():
                break

    def _attempt(self, run: Run, prepared: prepare.Prepared) -> None:
        launcher = replace(prepared.launcher, variables=self._variables)
        run.output = []
        try:
            measured = launcher.run(run.contender, prepared.workload, run.nf4, run.settings, self._limit(_RUN_SECONDS))
        except NoResult as error:
            run.end(Status.OUT_OF_TIME if self._is_late() else Status.FAILED, str(error))
            run.output = error.output
            return
        if not math.isfinite(measured["val_loss"]):
            run.end(Status.FAILED, f"its validation loss is {measured['val_loss']}")
            return
        run.measured = measured
        run.tokens_per_second = prepared.workload.timed_tokens / measured["seconds"]
        run.flops_per_second = prepared.flops / measured["seconds"]
        run.end(Status.PASSED)

    def _test_and_prepare(self, results: Results, runs: list[Run]) -> None:
        """Both at once, since neither is timed. The timed runs then have the device to themselves."""
        options = self._options
        report = options.out.absolute() / "tests.xml"
        report.unlink(missing_ok=True)
        testing = [sys.executable, "-m", "pytest", str(options.tests.absolute()), "-v", "--tb=short"]
        testing += ["-p", "no:cacheprovider", f"--basetemp={self._scratch / 'pytest'}", f"--junitxml={report}"]
        if options.device == "cuda" and find_spec("xdist"):
            testing += ["-n", "logical", "--maxprocesses", "6"]
        test_variables = self._variables | {"LIGHTNING_LORA_TEST_ACCELERATOR": options.device}
        preparing = prepare.command(self._scratch, runs, options.device, options.steps)
        variables = self._variables | offline_on_one_device(options.device)
        with (
            Child(testing, test_variables, self._limit(_TEST_SECONDS)) as tests,
            Child(preparing, variables, self._limit(_PREPARATION_SECONDS)) as preparation,
        ):
            while any([tests.running(), preparation.running()]):  # each call also enforces that one's limit
                time.sleep(0.25)
            self._record(results.tests, tests)
            self._record(results.preparation, preparation)
            if results.tests.status == Status.PASSED:
                suite = ElementTree.parse(report).find("testsuite").attrib
                status = Status.SKIPPED if suite["skipped"] == suite["tests"] else Status.PASSED
                results.tests.end(status, tests.last_lines()[-1].strip("= "))

    def _record(self, step: Step, child: Child) -> None:
        if child.timed_out:
            status = Status.OUT_OF_TIME if self._is_late() else Status.FAILED
            step.end(status, f"it was stopped after {child.seconds:.0f} s")
        elif child.status:
            step.end(Status.FAILED, child.failure())
        else:
            step.end(Status.PASSED)
            return
        step.output = child.last_lines()

    def _limit(self, usual_seconds: float) -> float:
        allowance = usual_seconds * max(1.0, self._options.minutes / _USUAL_MINUTES)
        return min(allowance, self._deadline - time.monotonic())

    def _is_late(self) -> bool:
        return time.monotonic() >= self._deadline


def _agenda(options: Options) -> list[Run]:
    runs = [
        Run(model, contender, nf4, most_rows)
        for models, contender, nf4, most_rows in _ORDER
        for model in models
        if model in options.models and contender in options.contenders
    ]
    for run in runs:
        needed = _PACKAGES.get(CONTENDERS[run.contender].module, []) + ["bitsandbytes"] * run.nf4
        missing = [name for name in needed if find_spec(name) is None]
        if run.contender == "litgpt" and not prepare.LITGPT_PYTHON.exists():
            missing.append("LitGPT")
        if run.contender == "unsloth" and not UNSLOTH.exists():
            missing.append("Unsloth")
        if missing:
            run.end(Status.SKIPPED, f"{missing[0]} is not installed")
    return runs


def _settings_to_try(run: Run, device: str, mean_length: float) -> list[Settings]:
    """The fastest first. Each of the others needs less memory than the one before."""
    contender = CONTENDERS[run.contender]
    fastest = contender.settings_for(device, mean_length)
    if run.is_ours:
        return [fastest | {"decode": True}]
    if not contender.tuned:
        return [fastest]
    most_rows = min(run.most_rows, fastest["micro_batch"])
    tries = [fastest | {"micro_batch": rows} for rows in (8, 4, 2, 1) if rows <= most_rows]
    if run.contender != "litgpt":  # which has no checkpointing
        tries.append(fastest | {"micro_batch": 2, "activation_checkpointing": True})
    return tries
