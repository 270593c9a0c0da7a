"""A one-screen summary of the results."""

from collections import Counter, defaultdict

from benchmarks.gpu_check.results import Results, Run, Status, Suite

_FAILED_TESTS_NAMED = 10


def render(results: Results) -> str:
    machine = results.machine
    opening = [f"{machine['device']}, {machine['dtype']}"] if machine else []
    parts = [opening + _tests(results.tests), _table(results.runs), _ratios(results.runs), _rest(results)]
    return "\n\n".join("\n".join(lines) for lines in [*parts, [_verdict(results)]] if lines)


def _tests(suite: Suite) -> list[str]:
    counts = Counter(outcome["status"].replace(Status.PENDING, "not run") for outcome in suite.outcomes.values())
    tally = ", ".join(f"{count} {status}" for status, count in counts.items()) or "none ran"
    failed = suite.having(Status.FAILED)
    reason = f" ({suite.reason})" if suite.reason and not failed else ""
    return [f"Tests: {tally}{reason}", *(f"  failed: {name}" for name in failed[:_FAILED_TESTS_NAMED])]


def _by_setup(runs: list[Run]) -> dict[str, list[Run]]:
    setups = defaultdict(list)
    for run in runs:
        setups[run.case.setup].append(run)
    return setups


def _table(runs: list[Run]) -> list[str]:
    lines = []
    for setup, group in _by_setup([run for run in runs if run.status == Status.PASSED]).items():
        lines.append(f"{setup:<34}{'tokens/s':>9}{'val loss':>10}{'peak GB':>9}{'planned GB':>12}{'error':>7}")
        lines += map(_row, group)
    return lines


def _row(run: Run) -> str:
    measured, used = run.measured, run.measured["used"]
    peak = measured.get("fit_peak_memory_bytes", measured["peak_memory_bytes"])
    row = f"  {run.case.variant:<32}{run.tokens_per_second:>9,.0f}{measured['val_loss']:>10.3f}{peak / 1e9:>9.2f}"
    notes = ["checkpointing"] if used.get("activation_checkpointing") else []
    if used.get("micro_batch", run.case.most_rows) < run.case.most_rows:
        notes.append(f"micro-batch {used['micro_batch']}")
    if run.plan is not None:
        row += f"{run.plan['peak_memory_bytes'] / 1e9:>12.2f}{run.plan_error:>+7.0%}"
        if any(used[key] != run.plan[key] for key in ("activation_checkpointing", "micro_batch_tokens")):
            notes.append("plan and fit chose different settings")
    for prompts, rate in measured.get("decoded_tokens_per_second", {}).items():
        notes.append(f"decodes {rate:,.0f} tokens/s for {prompts} prompt{'s' * (prompts != '1')}")
    if skipped := measured.get("skipped_steps"):
        notes.append(f"{skipped} steps skipped")
    return f"{row}  {', '.join(notes)}".rstrip()


def _ratios(runs: list[Run]) -> list[str]:
    lines = []
    for setup, group in _by_setup(runs).items():
        passed = [run for run in group if run.status == Status.PASSED]
        ours = next((run for run in passed if run.case.contender == "ours"), None)
        peers = [run for run in passed if not run.case.is_ours]
        if ours is None or not peers:
            continue
        fastest = max(peers, key=lambda run: run.tokens_per_second)
        speed = ours.tokens_per_second / fastest.tokens_per_second
        memory = ours.measured["peak_memory_bytes"] / fastest.measured["peak_memory_bytes"]
        wanted = sum(not run.case.is_ours for run in group)
        lines.append(
            f"{setup}: speed {speed:.2f}x and memory {memory:.2f}x that of {fastest.case.variant}, "
            f"the fastest peer ({len(peers)} of {wanted} ran)"
        )
    return lines


def _rest(results: Results) -> list[str]:
    """The steps that produced no measurement, grouped by reason."""
    steps = {"the preparation": results.preparation} | {str(run.case): run for run in results.runs}
    names = defaultdict(list)
    for name, step in steps.items():
        if step.status != Status.PASSED:
            names[f"{step.status.capitalize()} because {step.reason}"].append(name)
    return [f"{reason}\n  {'; '.join(some)}" for reason, some in names.items()]


def _verdict(results: Results) -> str:
    took = f"{results.wall_seconds:.0f} s"
    if failures := results.failures():
        return f"FAILED after {took}: {'; '.join(failures)}."
    ours = [results.tests, *(run for run in results.runs if run.case.is_ours)]
    if all(step.status == Status.PASSED for step in ours):
        return f"Passed in {took}."
    return f"Nothing of ours failed in {took}, but not all of it ran."
