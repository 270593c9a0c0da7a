"""Who runs, and with which settings."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks.speed.job import ROWS_A_STEP

_CPU_PASS_TOKENS = 480  # the peers were slower in passes of 200 tokens, and in passes of 1,700


@dataclass(frozen=True)
class Contender:
    module: str
    settings: dict[str, Any] = field(default_factory=dict)
    tuned: bool = False  # whether a peer's passes get the size that is quickest
    cpu_settings: dict[str, Any] = field(default_factory=dict)

    @property
    def is_ours(self) -> bool:
        return self.module == "ours"

    def settings_for(self, device: str, mean_length: float) -> dict[str, Any]:
        """On a CPU the peers are quickest in small passes. A GPU gets the whole step at once."""
        if not self.tuned:
            return dict(self.settings)
        if device != "cpu":
            return {**self.settings, "micro_batch": ROWS_A_STEP}
        fitting = [rows for rows in (1, 2, 4, ROWS_A_STEP) if rows * mean_length <= _CPU_PASS_TOKENS]
        return {**self.settings, **self.cpu_settings, "micro_batch": max(fitting, default=1)}


CONTENDERS = {
    "ours": Contender("ours"),
    "ours-checkpointing": Contender("ours", {"model.activation_checkpointing": True}),
    "trl-defaults": Contender("trl_peft"),
    "trl-best": Contender(
        "trl_peft",
        {"activation_checkpointing": False},
        tuned=True,
        cpu_settings={"padding_free": True, "keep_freed_memory": True},
    ),
    "litgpt": Contender("litgpt_lora", tuned=True, cpu_settings={"keep_freed_memory": True}),
    "peft-lightning": Contender("peft_lightning", tuned=True, cpu_settings={"keep_freed_memory": True}),
}
