"""Who runs, and with which settings."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks.speed.job import ROWS_A_STEP

_NF4_PASS_TOKENS = 440  # each pass unpacks every weight, which makes fewer and larger ones pay


@dataclass(frozen=True)
class Contender:
    module: str
    settings: dict[str, Any] = field(default_factory=dict)
    cpu_pass_tokens: int | None = None  # a tuned peer's quickest size of a forward pass on a CPU
    cpu_settings: dict[str, Any] = field(default_factory=dict)

    @property
    def is_ours(self) -> bool:
        return self.module == "ours"

    def settings_for(self, device: str, mean_length: float, *, nf4: bool) -> dict[str, Any]:
        """On a CPU the peers are quickest in small passes. A GPU gets the whole step at once."""
        if self.cpu_pass_tokens is None:
            return dict(self.settings)
        if device != "cpu":
            return {**self.settings, "micro_batch": ROWS_A_STEP}
        budget = _NF4_PASS_TOKENS if nf4 else self.cpu_pass_tokens
        fitting = [rows for rows in (1, 2, 4, ROWS_A_STEP) if rows * mean_length <= budget]
        return {**self.settings, **self.cpu_settings, "micro_batch": max(fitting, default=1)}


CONTENDERS = {
    "ours": Contender("ours"),
    "ours-checkpointing": Contender("ours", {"model.activation_checkpointing": True}),
    "trl-defaults": Contender("trl_peft"),
    "trl-best": Contender(
        "trl_peft",
        {"activation_checkpointing": False},
        cpu_pass_tokens=300,
        cpu_settings={"padding_free": True, "keep_freed_memory": True},
    ),
    "litgpt": Contender("litgpt_lora", cpu_pass_tokens=150),
    "peft-lightning": Contender("peft_lightning", cpu_pass_tokens=150, cpu_settings={"keep_freed_memory": True}),
}
