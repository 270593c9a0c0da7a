"""Whether a fall in the validation reward is more than chance."""

import math

from lightning_lora._runs.folder import Metrics

_STANDARD_ERRORS = 2
_FEWEST_ROWS = 5  # for their spread to mean anything


def is_clearly_lower(metrics: Metrics, step: int | None, than: int | None, rows: int) -> bool:
    """Whether the reward at `step` is. False where either step has no validation."""
    if step is None or than is None or rows < _FEWEST_ROWS:
        return False
    low, high = metrics.get(step, {}), metrics.get(than, {})
    fall = high.get("val/reward", math.nan) - low.get("val/reward", math.nan)
    error = math.hypot(high.get("val/reward_std", math.nan), low.get("val/reward_std", math.nan)) / math.sqrt(rows)
    return fall > _STANDARD_ERRORS * error
