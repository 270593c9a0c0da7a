"""Writing an adapter's folder: the matrices, and what is needed to use them as they were trained."""

import copy
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save
from torch import nn

from lightning_lora._files import whole_folder
from lightning_lora._notices import quietly
from lightning_lora.artifacts._bundle import PeftAdapterBundle, whole_on_host
from lightning_lora.artifacts._peft_config import WEIGHTS_FILE
from lightning_lora.model._quantize import base_dtype, is_nf4
from lightning_lora.model._structure import plain_path

RECORD_FILE = "lightning_lora.json"
_RECORD_VERSION = 1


@dataclass
class Export:
    """Made on every rank, since that gathers sharded adapters, and written on one."""

    model: Any
    base_model: str | None
    revision: str | None
    tokenizer: Any
    step: int
    data: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if is_peft_model(self.model):
            state = self.model.state_dict()
            trained = {plain_path(name) for name, p in self.model.named_parameters() if p.requires_grad}
            self._state = {key: whole_on_host(v) if plain_path(key) in trained else v for key, v in state.items()}
        else:
            self._bundle = PeftAdapterBundle.from_model(self.model, self.base_model, revision=self.revision)

    def write(self, folder: Path) -> None:
        with whole_folder(folder) as scratch:
            if is_peft_model(self.model):
                self._write_with_peft(scratch)
            else:
                self._bundle.save(scratch)
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(scratch)
            self._write_generation_config(scratch)
            (scratch / RECORD_FILE).write_text(json.dumps(self._record(), indent=2) + "\n", encoding="utf-8")

    def _write_with_peft(self, folder: Path) -> None:
        """PEFT knows its own variants best."""
        self.model.save_pretrained(folder, state_dict=self._state, safe_serialization=True)
        for file in folder.rglob(WEIGHTS_FILE):
            tensors = {plain_path(key): tensor for key, tensor in load_file(file).items()}
            content = save(tensors, metadata={"format": "pt"})
            del tensors  # they map the file
            file.write_bytes(content)

    def _write_generation_config(self, folder: Path) -> None:
        """The base's, which also stops at the tokens that ended the answers in training."""
        config = copy.deepcopy(getattr(self.model, "generation_config", None))
        if config is None:
            return
        own = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        stops = [token for token in dict.fromkeys([*own, *self.data.get("stop_token_ids", [])]) if token is not None]
        config.eos_token_id = stops[0] if len(stops) == 1 else stops or None
        with quietly():
            config.to_json_file(folder / "generation_config.json")

    def _record(self) -> dict[str, Any]:
        return {
            "format_version": _RECORD_VERSION,
            "step": self.step,
            "quantize": "nf4" if is_nf4(self.model) or getattr(self.model, "is_loaded_in_4bit", False) else None,
            "dtype": str(base_dtype(self.model)).removeprefix("torch."),
            "data": self.data,
        }


def is_peft_model(module: nn.Module) -> bool:
    """Without importing PEFT, which need not be installed."""
    return any(kind.__name__ == "PeftModel" for kind in type(module).__mro__)
