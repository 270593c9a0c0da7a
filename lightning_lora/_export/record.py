"""`lightning_lora.json`, which says how an export was trained."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path

from torch.optim import Optimizer

from lightning_lora._system.devices import DTYPES
from lightning_lora._system.files import read_json, write_json
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

RECORD_FILE = "lightning_lora.json"
_VERSION = 1


@dataclass
class ExportRecord:
    """How an export was trained and merged. The defaults stand for a folder that another tool wrote."""

    format_version: int = _VERSION
    step: int | None = None
    quantize: str | None = None
    dtype: str | None = None  # the base's, in training
    data: Json = field(default_factory=dict)  # a data module's description
    probe: bool = False
    double_quant: bool = True
    nf4_layers: list[str] = field(default_factory=list)
    nf4_experts: list[str] = field(default_factory=list)  # the fused weights that were in NF4 too
    trains_head: bool = False  # in any way: whole, with LoRA or by some of its rows
    vocab_size: int | None = None  # the rows of the base's embeddings, in training
    training: Json = field(default_factory=dict)  # for the model card: the optimizer's settings, and a validation
    merge: Json = field(default_factory=dict)  # base, revision, weights, dtype and the shards' digests

    @classmethod
    def read(cls, folder: Path) -> "ExportRecord":
        file = folder / RECORD_FILE
        content = read_json(file) if file.exists() else {}
        if isinstance(version := content.get("format_version"), int) and version > _VERSION:
            raise UserError(f"{file} has format version {version}, which is too new. Upgrade lightning-lora.")
        try:
            record = cls(**{name: value for name, value in content.items() if name in cls.__dataclass_fields__})
            record._check()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{file} is not as lightning-lora wrote it ({error!r}).") from error
        return record

    @property
    def has_float_experts(self) -> bool:
        """Whether QLoRA left any fused experts unquantized. The adapter then fits them as they are."""
        return bool(self.quantize) and not self.nf4_experts

    @property
    def origin(self) -> str:
        """For the card of a run that starts from this adapter. Its path may be private."""
        if self.step is None:
            return "An earlier adapter"
        objective = self.training.get("objective", "supervised training")
        return f"An earlier adapter, after {self.step:,} step{'s' * (self.step != 1)} of {objective}"

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD_FILE, asdict(self))

    def _check(self) -> None:
        date.fromisoformat(self.data.get("template_date") or "2000-01-01")
        valid = {
            "quantize": self.quantize in (None, "nf4"),
            "dtype": self.dtype in (None, *DTYPES),
            "vocab_size": isinstance(self.vocab_size, int | None),
            "nf4_layers": all(isinstance(path, str) for path in [*self.nf4_layers, *self.nf4_experts]),
            "stop_token_ids": all(isinstance(token, int) for token in self.data.get("stop_token_ids", [])),
            "chat_template_kwargs": isinstance(self.data.get("chat_template_kwargs", {}), dict),
            "system": isinstance(self.data.get("system"), str | None),
            "sources": all(
                isinstance(source["columns"], dict | None) and isinstance(source["system"], str | None)
                for source in self.data.get("sources", [])
            ),
            "training": isinstance(self.training, dict),
            "merge": not self.merge or (self.merge["dtype"] in DTYPES and isinstance(self.merge["weights"], str)),
        }
        if invalid := [name for name in valid if not valid[name]]:
            raise ValueError(invalid[0])


def optimizer_settings(optimizers: Sequence[Optimizer]) -> Json:
    """For a record's `training`. A group's own rate is wherever the schedule has left it."""
    if len(optimizers) != 1:
        return {}
    (optimizer,) = optimizers
    first = optimizer.param_groups[0]
    numbers = {"lr": first.get("initial_lr", optimizer.defaults.get("lr")), "weight_decay": first.get("weight_decay")}
    return {"optimizer": type(optimizer).__name__} | {name: float(value) for name, value in numbers.items() if value}
