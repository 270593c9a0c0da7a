"""Who runs, and with which settings."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks.speed.job import ROWS_A_STEP


@dataclass(frozen=True)
class Contender:
    module: str
    settings: dict[str, Any] = field(default_factory=dict)
    cpu_pass_tokens: int | None = None  # a tuned peer's quickest size of a forward pass on a CPU

    @property
    def is_ours(self) -> bool:
        return self.module == "ours"

    def settings_for(self, device: str, mean_length: float) -> dict[str, Any]:
        """A CPU is quickest on passes that its caches hold, and a GPU on the whole step at once."""
        if self.cpu_pass_tokens is None:
            return dict(self.settings)
        fitting = [rows for rows in (1, 2, 4, ROWS_A_STEP) if rows * mean_length <= self.cpu_pass_tokens]
        micro_batch = max(fitting, default=1) if device == "cpu" else ROWS_A_STEP
        return {**self.settings, "micro_batch": micro_batch}


CONTENDERS = {
    "ours": Contender("ours"),
    "ours-checkpointing": Contender("ours", {"model.activation_checkpointing": True}),
    "trl-defaults": Contender("trl_peft"),
    "trl-best": Contender("trl_peft", {"activation_checkpointing": False}, cpu_pass_tokens=500),
    "litgpt": Contender("litgpt_lora", cpu_pass_tokens=500),
    "peft-lightning": Contender("peft_lightning", cpu_pass_tokens=500),
}
