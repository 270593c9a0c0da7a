"""What a finished run's own figures suggest, and the command to run next."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from lightning_lora._evaluation.names import choice_for
from lightning_lora._runs.config_file import arguments_in, read_config, rewards_in
from lightning_lora._runs.folder import Metrics, RunFolder, learns_from_rewards, series
from lightning_lora._system.files import exists
from lightning_lora._system.spelling import command, setting
from lightning_lora._system.types import Json

_FEW_UPDATES = 100
_MOSTLY = 0.75
_RISE = 1.02  # times the lowest validation loss
_LEARNED = 0.01  # a loss that leaves nothing to gain
_NEGLIGIBLE_SHARE = 0.01  # of what training has gained
_SHARE_OF_A_ROW = 0.2  # of one row's part of that gain
_FEWEST_ROWS = 5  # of validation, for its loss to be a reason for advice
_LATE_SHARE = 0.15  # of the whole fall, in the second half of the run
_LATE_FALL = 0.1  # of the loss at the halfway point


def advice(folder: RunFolder, summary: Json, metrics: Metrics) -> Iterator[str]:
    def losses(name: str) -> dict[int, float]:
        return dict(zip(*series(metrics, name), strict=True))

    trainer = arguments_in(read_config(folder), "trainer")
    length = setting("trainer.max_steps" if trainer.get("max_steps") == summary["steps"] else "trainer.max_epochs")
    updates = summary["steps"] - summary["skipped_steps"]
    is_too_small = 0 < summary["data"]["val_examples"] < _FEWEST_ROWS
    validation = {} if is_too_small else losses("val/loss")
    if learns_from_rewards(metrics):
        yield from _on_rewards(metrics, length)
    elif rise := _rise(folder, validation, summary, length):
        yield rise
    elif updates < _FEW_UPDATES and _is_falling(
        validation if len(validation) > 1 else _by_thirds(losses("train/loss"))
    ):
        yield f"The loss was still falling after only {updates} update{'s' * (updates != 1)}. Raise {length}."


def next_command(folder: RunFolder, summary: Json) -> str:
    data, adapter = summary["data"], summary["adapter"]
    name = str(folder.path) if adapter == str(folder.adapter) else adapter
    names = [os.path.relpath(name) if Path.cwd() in Path(name).parents else name]
    if data["format"] == "text":
        return f"Next, have it continue a text:\n  {command('generate', *names, compare=True, prompt='TEXT')}"
    start = arguments_in(read_config(folder), "model").get("adapter")
    rewards = rewards_in(read_config(folder))
    if (data.get("preference") or rewards) and start:  # it, and not the base, is what such a run is compared with
        names.append(start)
    rows: Json = {} if data["val_examples"] or data.get("test_examples") else {"data": "HELD_OUT_FILE"}
    if rewards and not all(choice_for(name.strip()) for name in rewards.split(",")):  # evaluate imports no code unasked
        rows["rewards"] = rewards
    return f"Next, check whether its answers are right:\n  {command('evaluate', *names, **rows)}"


def negligible_rise(before: float, best: float, rows: int = 0) -> float:
    """In the validation loss. Once a task is learned, one doubtful row can double what little is left of it.

    `rows` is the number of validation rows, or 0 if that is unknown.
    """
    share = max(_NEGLIGIBLE_SHARE, _SHARE_OF_A_ROW / rows if rows else 0)
    gain = before - best if before > best else 0.0
    return max(_LEARNED, share * gain)


def _on_rewards(metrics: Metrics, length: str) -> Iterator[str]:
    def lately(name: str) -> float:
        values = series(metrics, name)[1]
        return fmean(values[-max(1, len(values) // 4) :]) if values else 0.0

    steps, rewards = series(metrics, "val/reward")
    if steps[:1] == [0] and steps[1:] and max(rewards[1:]) <= rewards[0]:
        yield (
            f"The validation reward has not risen above its first value, {rewards[0]:.4g}. If the training reward is "
            f"rising, raise {length}. Otherwise read the answers in the report, and try another {setting('model.lr')}."
        )
    if lately("train/equal_groups") > _MOSTLY:
        yield "Late in the run, most groups had equal rewards. To learn more, give harder prompts or partial credit."
    if lately("train/cut_off") > _MOSTLY:
        yield f"Late in the run, most answers were cut off. Give a new run a higher {setting('model.max_new_tokens')}."


def _rise(folder: RunFolder, validation: dict[int, float], summary: Json, length: str) -> str | None:
    exported_step = summary["best_step"]
    if not validation:
        return None
    best, last = min(validation, key=validation.__getitem__), max(validation)
    noise = negligible_rise(validation.get(0, math.nan), validation[best], summary["data"]["val_examples"])
    if validation[last] - validation[best] <= max(noise, (_RISE - 1) * abs(validation[best])):
        return None
    change = f"from {validation[best]:.4f} to {validation[last]:.4f}"
    if best == 0:
        return f"Validation loss has risen since the start, {change}. Lower {setting('model.lr')}."
    kept = ""
    if exported_step == best:
        kept = " That step's adapter was exported."
    elif exported_step is None and exists(folder.best):
        kept = f" That step's adapter is in {folder.best}."
    return f"Validation loss has risen since step {best:,}, {change}.{kept} Lower {length}."


def _is_falling(losses: dict[int, float]) -> bool:
    if len(losses) < 2:
        return False
    first, *_, last = losses.values()
    halfway = losses[max((step for step in losses if 2 * step <= max(losses)), default=min(losses))]
    if last <= _LEARNED or last > min(losses.values()):
        return False
    late = halfway - last
    return late > 0 and (late >= _LATE_SHARE * (first - last) or late >= _LATE_FALL * abs(halfway))


def _by_thirds(losses: dict[int, float]) -> dict[int, float]:
    """One batch's loss says little."""
    values, third = list(losses.values()), len(losses) // 3
    return dict(enumerate(map(fmean, (values[:third], values[third:-third], values[-third:])))) if third else {}
