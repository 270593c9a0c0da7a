"""Rotary position embeddings as llama.cpp takes them: some kinds as settings, and some as tensors."""

from typing import NamedTuple

import torch
from gguf import MODEL_ARCH, Keys
from torch import Tensor
from transformers import ROPE_INIT_FUNCTIONS, PreTrainedConfig

from lightning_lora._export.gguf.family import Family, UnsupportedError, head_size, rotated_size
from lightning_lora._export.gguf.file import Metadata

_PLAIN = ("default", "dynamic")  # dynamic scaling begins only past the model's context length
_YARN_ASSUMED = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_NO_ROTATION = 1e30
_ORIGINAL_LENGTH = "original_max_position_embeddings"


class Rope(NamedTuple):
    settings: Metadata  # with `{arch}` in the keys
    tensors: dict[str, Tensor]
    switches_above: int | None = None  # llama.cpp takes LongRoPE's long factors if its context is larger than this
    is_rounded: bool = False  # llama.cpp rounds the ends of YaRN's ramp, and the model does not


def rope_of(family: Family, config: PreTrainedConfig) -> Rope:
    given = config.rope_parameters
    rope = given.get("full_attention", given)
    kind, base = rope.get("rope_type", "default"), float(rope["rope_theta"])
    if kind not in (*_PLAIN, *family.rope_types):
        raise UnsupportedError(f"its RoPE type is {kind}")
    width = rotated_size(config) if family.has_partial_rope else head_size(config)
    settings: Metadata = {Keys.Rope.FREQ_BASE: base, Keys.Rope.DIMENSION_COUNT: width}
    if local := given.get("sliding_attention"):
        if local.get("rope_type", "default") != "default":
            raise UnsupportedError("its sliding layers have scaled RoPE")
        settings[Keys.Rope.FREQ_BASE_SWA] = float(local["rope_theta"])

    if "proportional" in family.rope_types:  # llama.cpp divides the frequencies by these, and wants them for any kind
        share = rope.get("partial_rotary_factor", 1) if kind == "proportional" else 1
        divisors = torch.full([width // 2], float(rope.get("factor") or 1))
        divisors[int(share * width // 2) :] = _NO_ROTATION
        return Rope(settings, {"rope_freqs.weight": divisors})
    if kind == "llama3":
        plain = base ** -(torch.arange(0, width, 2) / width)
        return Rope(settings, {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS[kind](config)[0]})
    if kind == "longrope":
        settings[Keys.Rope.SCALING_ORIG_CTX_LEN] = rope[_ORIGINAL_LENGTH]
        settings[Keys.Rope.SCALING_ATTN_FACTOR] = float(ROPE_INIT_FUNCTIONS[kind](config)[1])
        factors = {f"rope_factors_{part}.weight": torch.tensor(rope[f"{part}_factor"]) for part in ("long", "short")}
        return Rope(settings, factors, rope[_ORIGINAL_LENGTH])
    if kind == "yarn":
        for name, assumed in _YARN_ASSUMED.items():
            # No file can say so, and every GGUF file of gpt-oss is served with the rounded ramp.
            is_tolerated = name == "truncate" and family.arch == MODEL_ARCH.GPT_OSS
            if rope.get(name) not in (None, assumed) and not is_tolerated:
                raise UnsupportedError(f"its YaRN sets {name} to {rope[name]}")
        settings[Keys.Rope.SCALING_ORIG_CTX_LEN] = rope[_ORIGINAL_LENGTH]
    if kind not in _PLAIN:
        factor = rope["factor"] or config.max_position_embeddings / rope[_ORIGINAL_LENGTH]
        settings |= {Keys.Rope.SCALING_TYPE: kind, Keys.Rope.SCALING_FACTOR: float(factor)}
    return Rope(settings, {}, is_rounded=kind == "yarn" and rope.get("truncate") is False)
