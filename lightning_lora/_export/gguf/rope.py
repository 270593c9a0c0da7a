"""Rotary position embeddings as llama.cpp takes them: some kinds as settings, and some as tensors."""

import copy
import math
from typing import NamedTuple

import torch
from gguf import Keys
from torch import Tensor
from transformers import ROPE_INIT_FUNCTIONS, PreTrainedConfig

from lightning_lora._export.gguf.family import Family, UnsupportedError, head_size, rotated_size
from lightning_lora._export.gguf.file import Metadata

_PLAIN = ("default", "dynamic")  # dynamic scaling begins only past the model's context length
_YARN_ASSUMED = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1}
_NO_ROTATION = 1e30
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_MAX_ANGLE = 1.0  # in radians. The drift is then about 0.04, and grows with the length


class Rope(NamedTuple):
    settings: Metadata  # with `{arch}` in the keys
    tensors: dict[str, Tensor]
    switches_above: int | None = None  # llama.cpp takes LongRoPE's long factors if its context is larger than this
    drifts_above: int | None = None  # the tokens after which llama.cpp's YaRN is too far from the model's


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
            if rope.get(name) not in (None, assumed):
                raise UnsupportedError(f"its YaRN sets {name} to {rope[name]}")
        settings[Keys.Rope.SCALING_ORIG_CTX_LEN] = rope[_ORIGINAL_LENGTH]
    if kind not in _PLAIN:
        factor = rope["factor"] or config.max_position_embeddings / rope[_ORIGINAL_LENGTH]
        settings |= {Keys.Rope.SCALING_TYPE: kind, Keys.Rope.SCALING_FACTOR: float(factor)}
    is_unrounded = kind == "yarn" and not given.get("truncate", True)
    return Rope(settings, {}, drifts_above=_yarn_limit(config) if is_unrounded else None)


def _yarn_limit(config: PreTrainedConfig) -> int | None:
    """llama.cpp rounds the ends of YaRN's ramp to whole dimensions, and gpt-oss does not.

    No setting turns that off, and llama.cpp's gpt-oss takes no tensor of frequencies.
    """
    rounded = copy.deepcopy(config)
    rounded.rope_parameters["truncate"] = True
    yarn = ROPE_INIT_FUNCTIONS["yarn"]
    error = float((yarn(rounded)[0] - yarn(config)[0]).abs().max())  # in radians for each token of distance
    return 2 ** int(math.log2(_MAX_ANGLE / error)) if error else None
