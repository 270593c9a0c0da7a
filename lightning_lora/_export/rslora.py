"""rsLoRA in a form that every server scales rightly.

SGLang and llama.cpp's converter ignore `use_rslora`. So the config has it off, with an alpha for which `lora_alpha / r`
is the trained scale. The weights file's metadata says so, and lets us read back the settings of training.
"""

from collections.abc import Mapping
from typing import Any

from lightning_lora._export.peft_config import per_layer

_MARK = "trained_with_rslora"


def weights_metadata(*, rslora: bool) -> dict[str, str]:
    return {"format": "pt"} | ({_MARK: "true"} if rslora else {})


def without_rslora(config: Mapping[str, Any], ranks: Mapping[str, int]) -> dict[str, Any]:
    """`ranks` is by the path of each layer."""
    if not config.get("use_rslora"):
        return dict(config)
    return _rescaled(config, ranks, 0.5) | {"use_rslora": False}


def as_trained(config: Mapping[str, Any], ranks: Mapping[str, int], metadata: Mapping[str, str]) -> dict[str, Any]:
    """Undoes `without_rslora`."""
    sound = all(isinstance(config[key], int | float) and config[key] > 0 for key in ("r", "lora_alpha"))
    if _MARK not in metadata or config.get("use_rslora") or not sound:
        return dict(config)
    return _rescaled(config, ranks, -0.5) | {"use_rslora": True}


def _rescaled(config: Mapping[str, Any], ranks: Mapping[str, int], power: float) -> dict[str, Any]:
    def rescale(alpha: float, rank: int) -> float:
        value = alpha * rank**power
        short = float(f"{value:.12g}")  # there and back must give the very same alpha
        return int(short) if short == int(short) else short if power < 0 else value

    common = rescale(config["lora_alpha"], config["r"])
    patterns = config.get("alpha_pattern")
    own = {path: rescale(per_layer(patterns, path, config["lora_alpha"]), rank) for path, rank in ranks.items()}
    return {**config, "lora_alpha": common, "alpha_pattern": {path: a for path, a in own.items() if a != common}}
