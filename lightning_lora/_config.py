"""Every setting of a LoRAModule, each with its rule for a resume. The module's docstring says what they mean."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from functools import cache
from os import PathLike
from typing import Annotated, Literal, Self, TypeVar, get_type_hints

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora.errors import UserError, check_choice

_Section = TypeVar("_Section")


class Rule(Enum):
    FREE = auto()  # it may change, as the result stays the same
    NOTED = auto()  # it may change, and the run says so
    FIXED = auto()  # a resume with another value is refused
    FIXED_FOR_OBJECTIVE = auto()  # the same, where the run's objective takes it
    PART_OF_WEIGHTS = auto()  # with another value the weights mean something else, so no checkpoint loads
    BY_CONTENT = auto()  # what it names is compared, such as a model's weights or the adapted layers


Auto = Literal["auto"]
Reward = str | Callable[..., object]


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """A setting that a checkpoint lacks counts as its default here. So a new one needs no migration."""

    base: Annotated[str | PathLike[str] | PreTrainedModel | None, Rule.BY_CONTENT] = None
    revision: Annotated[str | None, Rule.BY_CONTENT] = None
    base_path: Annotated[str | None, Rule.FREE] = None
    trust_remote_code: Annotated[bool, Rule.FREE] = False
    allow_pickle: Annotated[bool, Rule.FREE] = False
    load_vision: Annotated[bool, Rule.BY_CONTENT] = False
    quantize: Annotated[str | None, Rule.FIXED] = None
    dtype: Annotated[str, Rule.NOTED] = "auto"
    tokenizer: Annotated[str | PathLike[str] | PreTrainedTokenizerBase | None, Rule.BY_CONTENT] = None
    train_on_bytes: Annotated[bool, Rule.BY_CONTENT] = False

    adapter: Annotated[str | PathLike[str] | None, Rule.FREE] = None
    adapter_kind: Annotated[str | None, Rule.PART_OF_WEIGHTS] = None
    dora: Annotated[bool, Rule.BY_CONTENT] = False
    rank: Annotated[int, Rule.PART_OF_WEIGHTS] = 16
    alpha: Annotated[float, Rule.PART_OF_WEIGHTS] = 32
    rslora: Annotated[bool, Rule.PART_OF_WEIGHTS] = False
    dropout: Annotated[float, Rule.NOTED] = 0.0
    targets: Annotated[str | Sequence[str], Rule.BY_CONTENT] = "all-linear"
    rank_pattern: Annotated[Mapping[str, int] | None, Rule.BY_CONTENT] = None
    alpha_pattern: Annotated[Mapping[str, float] | None, Rule.BY_CONTENT] = None
    modules_to_save: Annotated[str | Sequence[str] | None, Rule.PART_OF_WEIGHTS] = None
    new_tokens: Annotated[str | Sequence[str] | None, Rule.FIXED] = None
    train_tokens: Annotated[str | Sequence[int | str] | None, Rule.BY_CONTENT] = "auto"

    optimizer: Annotated[str, Rule.FIXED] = "adamw"
    lr: Annotated[float | None, Rule.NOTED] = None
    weight_decay: Annotated[float, Rule.NOTED] = 0.0
    lora_plus_ratio: Annotated[float, Rule.FIXED] = 1

    activation_checkpointing: Annotated[bool | Auto, Rule.FREE] = "auto"
    micro_batch_tokens: Annotated[int | Auto, Rule.FREE] = "auto"
    tiled_mlp: Annotated[bool | Auto, Rule.FREE] = "auto"
    offload_activations: Annotated[bool | Auto, Rule.FREE] = "auto"
    compile_kernels: Annotated[bool | Auto, Rule.FREE] = "auto"
    share_prefixes: Annotated[bool, Rule.FREE] = True

    objective: Annotated[str, Rule.FIXED] = "sft"
    beta: Annotated[float | None, Rule.FIXED_FOR_OBJECTIVE] = None
    label_smoothing: Annotated[float, Rule.FIXED_FOR_OBJECTIVE] = 0.0
    sft_weight: Annotated[float, Rule.FIXED_FOR_OBJECTIVE] = 0.0
    simpo_gamma: Annotated[float, Rule.FIXED_FOR_OBJECTIVE] = 0.5
    desirable_weight: Annotated[float, Rule.FIXED_FOR_OBJECTIVE] = 1.0
    undesirable_weight: Annotated[float, Rule.FIXED_FOR_OBJECTIVE] = 1.0
    rewards: Annotated[Reward | Sequence[Reward] | None, Rule.FIXED_FOR_OBJECTIVE] = None
    num_generations: Annotated[int | None, Rule.FIXED_FOR_OBJECTIVE] = None
    max_new_tokens: Annotated[int | None, Rule.FIXED_FOR_OBJECTIVE] = None
    sanity_check: Annotated[bool, Rule.FREE] = True

    teacher: Annotated[object, Rule.BY_CONTENT] = None
    teacher_quantize: Annotated[str | None, Rule.BY_CONTENT] = None
    on_policy: Annotated[bool, Rule.FIXED] = False
    distill_weight: Annotated[float, Rule.FIXED_FOR_OBJECTIVE] = 0.7
    temperature: Annotated[float | None, Rule.FIXED_FOR_OBJECTIVE] = None
    hidden_weight: Annotated[float, Rule.FIXED_FOR_OBJECTIVE] = 0.0
    attention_weight: Annotated[float, Rule.FIXED_FOR_OBJECTIVE] = 0.0

    def __post_init__(self) -> None:
        check_choice("quantize", self.quantize, (None, "nf4", "none"))
        check_choice("on_policy", self.on_policy, (True, False))
        if self.dora and self.adapter_kind not in (None, "dora"):
            raise UserError(f"dora is set, and adapter_kind is {self.adapter_kind}. Leave one out.", setting="dora")

    @classmethod
    def of(cls, arguments: Mapping[str, object]) -> Self:
        return cls(**arguments)  # type: ignore[arg-type]

    def section(self, kind: type[_Section], **others: object) -> _Section:
        """A dataclass of those settings that it has fields for. It checks their values."""
        names = {one.name for one in fields(kind)} & rules().keys()  # type: ignore[arg-type]
        return kind(**{name: getattr(self, name) for name in names} | others)

    def is_given(self, name: str) -> bool:
        return bool(getattr(self, name) != default_of(name))

    def stored(self, of_objective: Collection[str]) -> dict[str, object]:
        """The settings that a checkpoint keeps, to be compared by value."""
        names = [*settings_with(Rule.PART_OF_WEIGHTS, Rule.FIXED, Rule.NOTED), *of_objective]
        return {name: getattr(self, name) for name in names}


@cache
def rules() -> dict[str, Rule]:
    return {name: hint.__metadata__[0] for name, hint in get_type_hints(RunConfig, include_extras=True).items()}


def settings_with(*wanted: Rule) -> list[str]:
    return [name for name, rule in rules().items() if rule in wanted]


def default_of(name: str) -> object:
    return getattr(RunConfig, name)
