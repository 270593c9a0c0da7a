"""One run of one contender: whether it can start, with which settings, and its result."""

import math
import time

from benchmarks.gpu_check.agenda import Case
from benchmarks.gpu_check.deadline import Deadline
from benchmarks.gpu_check.prepared import Prepared
from benchmarks.gpu_check.results import Run, Status
from benchmarks.memory import plan_error
from benchmarks.speed.job import Measurement, Settings
from benchmarks.speed.launch import Launcher, NoResult, TimedOut
from benchmarks.speed.roster import CONTENDERS

_RUN_SECONDS = 180
_OUT_OF_MEMORY = "it ran out of memory"
_USABLE = 0.9  # the share of memory, after weights and optimizer, that a peer may fill
_LEAN: Settings = {"activation_checkpointing": True, "micro_batch": 2}


def obstacle(case: Case, prepared: Prepared) -> str | None:
    """The reason why this machine cannot run the case, if any."""
    plan = prepared.plans[case.plan_name]
    if not plan["fits"]:
        needed, available = plan["peak_memory_bytes"] / 1e9, plan["available_bytes"] / 1e9
        return f"plan says that {needed:.1f} GB do not fit safely in {available:.1f} GB"
    return prepared.lacks_disk


def settings_for(case: Case, prepared: Prepared, device: str) -> Settings:
    """A tuned peer gets the largest micro-batch that should fit without activation checkpointing."""
    contender, workload = CONTENDERS[case.contender], prepared.workload
    settings = contender.settings_for(device, workload.mean_length)
    if not contender.tuned:
        return settings | ({"decode": True} if case.is_ours else {})
    plan = prepared.plans[case.plan_name]
    fixed = sum(size for part, size in plan["parts"].items() if part not in ("activations", "logits"))
    most_tokens = _USABLE * (plan["available_bytes"] - fixed) / prepared.peer_token_bytes
    lengths = [len(example["input_ids"]) for example in workload.train]
    rows = min(case.most_rows, settings["micro_batch"])
    while rows and _largest_pass(lengths, rows, padded=not settings.get("padding_free")) > most_tokens:
        rows //= 2
    if rows:
        return settings | {"micro_batch": rows}
    return settings | (_LEAN if _can_checkpoint(case) else {"micro_batch": 1})


def twin_of(run: Run, runs: list[Run], prepared: Prepared, device: str) -> Run | None:
    """An earlier run with the same settings, as when memory limits two variants to the same micro-batch."""
    wanted = (run.case.setup, run.case.contender, settings_for(run.case, prepared, device))
    passed = (other for other in runs if other.status == Status.PASSED)
    return next((other for other in passed if (other.case.setup, other.case.contender, other.settings) == wanted), None)


def _largest_pass(lengths: list[int], rows: int, *, padded: bool) -> int:
    if padded:
        return rows * max(lengths)
    return max(sum(lengths[start : start + rows]) for start in range(0, len(lengths), rows))


def _can_checkpoint(case: Case) -> bool:
    return CONTENDERS[case.contender].tuned and case.contender != "litgpt"


def perform(run: Run, prepared: Prepared, launcher: Launcher, deadline: Deadline) -> None:
    """A peer that runs out of memory is retried once, with activation checkpointing."""
    began = time.monotonic()
    run.steps, run.timed_tokens = prepared.workload.steps, prepared.workload.timed_tokens
    run.plan = prepared.plans[run.case.plan_name] if run.case.is_ours else None
    _attempt(run, prepared, launcher, deadline)
    if run.reason == _OUT_OF_MEMORY and _can_checkpoint(run.case) and not run.settings.get("activation_checkpointing"):
        run.settings |= _LEAN
        _attempt(run, prepared, launcher, deadline)
        run.reason = run.reason or f"{_OUT_OF_MEMORY} without checkpointing"
    run.wall_seconds = time.monotonic() - began


def _attempt(run: Run, prepared: Prepared, launcher: Launcher, deadline: Deadline) -> None:
    limit = deadline.limit(_RUN_SECONDS)
    try:
        measured = launcher.run(run.case.contender, prepared.workload, run.case.nf4, run.settings, limit.seconds)
    except NoResult as error:
        out_of_time = isinstance(error, TimedOut) and limit.is_deadline
        lacked_memory = "out of memory" in "".join(error.output).lower()
        run.end(Status.OUT_OF_TIME if out_of_time else Status.FAILED, _OUT_OF_MEMORY if lacked_memory else str(error))
        run.output = error.output
    else:
        _record(run, measured, prepared)


def _record(run: Run, measured: Measurement, prepared: Prepared) -> None:
    if not math.isfinite(measured["val_loss"]):
        run.end(Status.FAILED, f"its validation loss is {measured['val_loss']}")
        return
    run.measured = measured
    run.tokens_per_second = prepared.workload.timed_tokens / measured["seconds"]
    run.flops_per_second = prepared.flops / measured["seconds"]
    if run.plan is not None:
        run.plan_error = plan_error(run.plan["peak_memory_bytes"], measured["fit_peak_memory_bytes"])
    run.end(Status.PASSED)
