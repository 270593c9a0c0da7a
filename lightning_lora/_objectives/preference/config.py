"""The preference objectives' settings."""

from dataclasses import dataclass

from lightning_lora.errors import check_number


@dataclass(frozen=True)
class PreferenceConfig:
    objective: str
    has_reference: bool
    beta: float
    label_smoothing: float = 0.0
    sft_weight: float = 0.0
    simpo_gamma: float = 0.5
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    def __post_init__(self) -> None:
        check_number("beta", self.beta, above=0)
        check_number("label_smoothing", self.label_smoothing, at_least=0, below=0.5)
        check_number("sft_weight", self.sft_weight, at_least=0)
        check_number("simpo_gamma", self.simpo_gamma, at_least=0)
        check_number("desirable_weight", self.desirable_weight, at_least=0)
        check_number("undesirable_weight", self.undesirable_weight, at_least=0)
