"""`lightning_lora.json`: what a stranger needs in order to run an export as it was trained.

It is uploaded with the weights, so it names no file of the user's. What only the owner needs is in a RunRecord.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._system.checkpoint_io import FORMAT_VERSION
from lightning_lora._system.files import write_json
from lightning_lora._system.types import Json

RECORD_FILE = "lightning_lora.json"
DtypeName = Literal["float32", "bfloat16", "float16"]
PreferenceKind = Literal["pairs", "labels"]  # two answers to each prompt, or one with a label


@dataclass(frozen=True)
class WeightsDigest:
    """Of a base's stored weights: of every value, or of a sample of each tensor."""

    kind: Literal["whole", "sampled"]
    digest: str


@dataclass(frozen=True)
class Label:
    text: str
    tokens: list[int]  # as they were learned, with the stop token


@dataclass(frozen=True)
class AnswerForm:
    """What the answers of training have in common: they are one of `labels`, or JSON that follows `schema`."""

    labels: list[Label] = field(default_factory=list)
    schema: Json | None = None
    opening: str = ""  # before the answer itself, such as a Markdown fence or an empty block of reasoning
    closing: str = ""

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()


@dataclass(frozen=True)
class DataSummary:
    examples: int | None = None  # that were trained on
    preference: PreferenceKind | None = None
    max_length: int | None = None
    truncates: bool = True  # otherwise `max_length` is the model's own limit, and no row was cut
    train_on: str | None = None
    longest: int = 0  # tokens in an example
    digest: str | None = None  # of the set of prompts, by which a second run of the same job is known
    answers: AnswerForm | None = None
    prompts: bool = False  # the model wrote its own answers to them


@dataclass(frozen=True)
class Validation:
    step: int
    tokens: dict[str, float] = field(default_factory=dict)  # the loss and the accuracies
    rows: int = 0  # that the task metrics were measured on
    task: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Training:
    """For the model card."""

    started_from: str | None = None
    objective: str | None = None
    beta: float | None = None
    rewards: list[str] | None = None  # their names, and nothing that could be imported
    max_new_tokens: int | None = None  # in an answer that the model wrote in training
    optimizer: str | None = None
    lr: float | None = None
    weight_decay: float | None = None
    rows_per_step: int | None = None
    validation: Validation | None = None


@dataclass(frozen=True)
class Merge:
    weights: Literal["original", "dequantized"]
    dtype: DtypeName
    base: str | None = None  # a hub id. A folder is named only in the RunRecord
    revision: str | None = None
    shards: dict[str, str] = field(default_factory=dict)  # each file's SHA-256
    has_other_base: bool = False  # than the one of training


@dataclass(frozen=True)
class AdapterRecord:
    """The defaults stand for a folder that another tool wrote."""

    format_version: int = FORMAT_VERSION
    step: int | None = None

    # The base, as it was in training. adapter_config.json has its name and revision.
    base_weights: WeightsDigest | None = None
    quantize: Literal["nf4"] | None = None
    dtype: DtypeName | None = None
    double_quant: bool = True
    nf4_layers: list[str] = field(default_factory=list)
    nf4_experts: list[str] = field(default_factory=list)  # the fused weights that were in NF4 too
    has_vision: bool = False  # it was loaded with a vision tower
    vocab_size: int | None = None  # the rows of its embeddings
    rebuilt_tokenizer: bool = False  # its tokenizer had the rules of transformers' class, and not its file's

    prompt: PromptFormat | None = None  # None where the data came from the user's own loader
    template_has_defaults: bool = True  # the folder's template adds the system prompt and the arguments itself
    data: DataSummary | None = None
    training: Training = field(default_factory=Training)
    trains_head: bool = False  # in any way: whole, with LoRA or by some of its rows
    probe: bool = False
    merge: Merge | None = None
    run: str | None = None  # the id of the RunRecord
    writer: str | None = None  # the id of the fit that may replace this folder

    @property
    def has_float_experts(self) -> bool:
        """Whether QLoRA left any fused experts unquantized. The adapter then fits them as they are."""
        return bool(self.quantize) and not self.nf4_experts

    @property
    def stop_token_ids(self) -> list[int]:
        return [] if self.prompt is None else self.prompt.stop_token_ids

    @property
    def origin(self) -> str:
        """For the card of a run that starts from this adapter. Its path may be private."""
        if self.step is None:
            return "An earlier adapter"
        objective = self.training.objective or "supervised training"
        return f"An earlier adapter, after {self.step:,} step{'s' * (self.step != 1)} of {objective}"

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD_FILE, asdict(self))
