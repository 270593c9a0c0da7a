"""The architectures that are written as GGUF, and their settings under llama.cpp's keys."""

from dataclasses import replace

from gguf import MODEL_ARCH, ExpertGatingFuncType, Keys
from transformers import PreTrainedConfig

from lightning_lora._export.gguf import layer_settings as by_layer
from lightning_lora._export.gguf import layouts
from lightning_lora._export.gguf.family import Change, Family, Setting, UnsupportedError, head_size
from lightning_lora._export.gguf.file import Metadata

_SILU = {"hidden_act": "silu"}
_NO_BIAS = {"attention_bias": False}
_GELU = {"hidden_activation": "gelu_pytorch_tanh"}  # which llama.cpp looks up in a 16-bit table
_PAIRED_ROPE: dict[str, Change] = {r"\.[qk]_proj\.": layouts.pair_rotated}
_EXPERT_NAMES = {
    r"experts\.gate_up_proj$": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    r"experts\.down_proj$": ("ffn_down_exps.weight",),
}
_EXPERT_KEYS: dict[str, Setting] = {
    Keys.LLM.EXPERT_COUNT: "num_experts",
    Keys.LLM.EXPERT_USED_COUNT: "num_experts_per_tok",
    Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: "moe_intermediate_size",
}
_GEMMA_KEYS: dict[str, Setting] = {
    Keys.Attention.SLIDING_WINDOW: "sliding_window",
    Keys.LLM.FINAL_LOGIT_SOFTCAPPING: "final_logit_softcapping",
}

_LLAMA = Family(MODEL_ARCH.LLAMA, _SILU, ("linear", "yarn", "llama3"), changes=_PAIRED_ROPE)
_SMOLLM3 = Family(
    MODEL_ARCH.SMOLLM3,
    _SILU | _NO_BIAS | {"mlp_bias": False},
    keys={Keys.Rope.DIMENSION_COUNT: by_layer.smollm3_rotated_size},
    changes=_PAIRED_ROPE,
)
_QWEN3_MOE = Family(
    MODEL_ARCH.QWEN3MOE,
    _SILU | _NO_BIAS | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
    keys=_EXPERT_KEYS,
    names=_EXPERT_NAMES,
)
_QWEN3_5 = Family(
    MODEL_ARCH.QWEN35,
    _SILU | _NO_BIAS,
    keys={
        Keys.LLM.FULL_ATTENTION_INTERVAL: by_layer.full_attention_period,
        Keys.Rope.DIMENSION_SECTIONS: by_layer.rope_sections,
        Keys.SSM.CONV_KERNEL: "linear_conv_kernel_dim",
        Keys.SSM.STATE_SIZE: by_layer.linear_head_size,
        Keys.SSM.GROUP_COUNT: "linear_num_key_heads",
        Keys.SSM.TIME_STEP_RANK: "linear_num_value_heads",
        Keys.SSM.INNER_SIZE: lambda config: config.linear_num_value_heads * config.linear_value_head_dim,
    },
    names={"dt_bias": ("ssm_dt.bias",)},
    changes={
        r"(?<!linear_attn\.)norm\.weight": layouts.plus_one,
        "conv1d": layouts.as_filters,
        "A_log": layouts.as_decay,
        "conv1d|in_proj_qkv": layouts.tile_values_after_keys,
        "A_log|dt_bias|in_proj_[abz]": layouts.tile_values,
    },
    input_changes={r"linear_attn\.out_proj": layouts.tile_value_inputs},
    has_partial_rope=True,
)
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    arch=MODEL_ARCH.QWEN35MOE,
    keys={
        **_QWEN3_5.keys,
        **_EXPERT_KEYS,
        Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: "shared_expert_intermediate_size",
    },
    names={**_QWEN3_5.names, **_EXPERT_NAMES},
)
_GEMMA3 = Family(
    MODEL_ARCH.GEMMA3,
    _GELU | _NO_BIAS | {"attn_logit_softcapping": None, "use_bidirectional_attention": False},
    keys={**_GEMMA_KEYS, Keys.Attention.SLIDING_WINDOW_PATTERN: by_layer.gemma3_period},
    changes={r"norm\.weight": layouts.plus_one, r"\.q_norm\.": layouts.scale_gemma_queries},
    is_exact=False,
)
_GEMMA4 = Family(
    MODEL_ARCH.GEMMA4,
    _GELU | _NO_BIAS,
    ("proportional",),
    keys={
        **_GEMMA_KEYS,
        **_EXPERT_KEYS,
        Keys.LLM.EXPERT_USED_COUNT: "top_k_experts",
        Keys.LLM.FINAL_LOGIT_SOFTCAPPING: lambda config: config.final_logit_softcapping or 0,  # unsaid, it is 30
        Keys.LLM.EMBD_LENGTH_PER_LAYER_INP: lambda config: getattr(config, "hidden_size_per_layer_input", 0) or 0,
        Keys.Attention.SLIDING_WINDOW_PATTERN: by_layer.sliding_layers,
        Keys.Attention.SHARED_KV_LAYERS: by_layer.shared_cache_layers,
        Keys.Attention.KEY_LENGTH_SWA: by_layer.sliding_head_size,
        Keys.Attention.VALUE_LENGTH_SWA: by_layer.sliding_head_size,
        Keys.Rope.DIMENSION_COUNT_SWA: by_layer.sliding_head_size,
    },
    names={
        **_EXPERT_NAMES,
        "layer_scalar": ("layer_output_scale.weight",),
        r"router\.scale": ("ffn_gate_inp.scale",),
        "per_expert_scale": ("ffn_down_exps.scale",),
    },
    without_lora=("per_layer_model_projection",),
    is_exact=False,
)
_GPT_OSS = Family(
    MODEL_ARCH.GPT_OSS,
    {"attention_bias": True, "tie_word_embeddings": False, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
    keys={
        **_EXPERT_KEYS,
        Keys.LLM.EXPERT_COUNT: "num_local_experts",
        Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: "intermediate_size",
        Keys.Attention.SLIDING_WINDOW: "sliding_window",
        Keys.Attention.SLIDING_WINDOW_PATTERN: by_layer.gpt_oss_period,
    },
    names={
        **_EXPERT_NAMES,
        "gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
        "down_proj_bias": ("ffn_down_exps.bias",),
        "sinks": ("attn_sinks.weight",),
    },
    changes={"gate_up_proj": layouts.gates_first},
    is_exact=False,  # see `rope.py` for its YaRN
)
_GRANITE = Family(
    MODEL_ARCH.GRANITE,
    _SILU,
    keys={
        Keys.LLM.EMBEDDING_SCALE: "embedding_multiplier",
        Keys.LLM.RESIDUAL_SCALE: "residual_multiplier",
        Keys.LLM.LOGIT_SCALE: "logits_scaling",
        Keys.Attention.SCALE: "attention_multiplier",
    },
    changes=_PAIRED_ROPE,
)
_GRANITE_MOE = replace(
    _GRANITE,
    arch=MODEL_ARCH.GRANITE_MOE,
    keys={
        **_GRANITE.keys,
        Keys.LLM.EXPERT_COUNT: "num_local_experts",
        Keys.LLM.EXPERT_USED_COUNT: lambda config: min(config.num_experts_per_tok, config.num_local_experts),
        Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: "shared_intermediate_size",
    },
    names={
        **_EXPERT_NAMES,
        r"router\.weight": ("ffn_gate_inp.weight",),
        r"shared_mlp\.input_linear": ("ffn_gate_shexp.weight", "ffn_up_shexp.weight"),
    },
)
_GRANITE_HYBRID = replace(
    _GRANITE_MOE,
    arch=MODEL_ARCH.GRANITE_HYBRID,
    assumed=_SILU | {"mamba_expand": 2, "mamba_proj_bias": False},
    keys={
        **_GRANITE_MOE.keys,
        Keys.Attention.HEAD_COUNT_KV: by_layer.hybrid_key_value_heads,
        Keys.Rope.SCALING_FINETUNED: lambda config: config.position_embedding_type == "rope",  # its switch for RoPE
        Keys.SSM.CONV_KERNEL: "mamba_d_conv",
        Keys.SSM.STATE_SIZE: "mamba_d_state",
        Keys.SSM.GROUP_COUNT: "mamba_n_groups",
        Keys.SSM.TIME_STEP_RANK: "mamba_n_heads",
        Keys.SSM.INNER_SIZE: lambda config: config.mamba_expand * config.hidden_size,
    },
    names={**_GRANITE_MOE.names, "dt_bias": ("ssm_dt.bias",)},
    changes={
        **_PAIRED_ROPE,
        r"conv1d\.weight": layouts.as_filters,
        "A_log": layouts.as_decay,
        r"A_log|mamba\.D": layouts.as_column,
        r"mamba\.norm": layouts.by_mamba_group,
    },
)
_GRANITE_DENSE_NAMES = {  # with no experts, the shared MLP is the only one
    r"shared_mlp\.input_linear": ("ffn_gate.weight", "ffn_up.weight"),
    r"shared_mlp\.output_linear": ("ffn_down.weight",),
}
_LFM2 = Family(
    MODEL_ARCH.LFM2,
    {"conv_bias": False},
    keys={
        Keys.Attention.HEAD_COUNT_KV: by_layer.hybrid_key_value_heads,
        Keys.Attention.LAYERNORM_RMS_EPS: "norm_eps",
        Keys.ShortConv.L_CACHE: "conv_L_cache",
    },
    changes={r"conv\.conv\.": layouts.as_filters},
    has_free_head_size=False,
)
_LFM2_MOE = replace(
    _LFM2,
    arch=MODEL_ARCH.LFM2MOE,
    assumed={"conv_bias": False, "use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1.0},
    keys={
        **_LFM2.keys,
        **_EXPERT_KEYS,
        Keys.LLM.LEADING_DENSE_BLOCK_COUNT: "num_dense_layers",
        Keys.LLM.EXPERT_GATING_FUNC: lambda config: int(ExpertGatingFuncType.SIGMOID),
    },
    names={**_EXPERT_NAMES, "expert_bias": ("exp_probs_b.bias",)},
)
FAMILIES = {  # by `model_type`
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "smollm3": _SMOLLM3,
    "qwen2": Family(MODEL_ARCH.QWEN2, _SILU, has_free_head_size=False),
    "qwen3": Family(MODEL_ARCH.QWEN3, _SILU | _NO_BIAS),
    "qwen3_moe": _QWEN3_MOE,
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), _QWEN3_5),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), _QWEN3_5_MOE),
    **dict.fromkeys(("gemma3", "gemma3_text"), _GEMMA3),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), _GEMMA4),
    "phi3": Family(MODEL_ARCH.PHI3, _SILU, ("longrope",), has_free_head_size=False, has_partial_rope=True),
    "gpt_oss": _GPT_OSS,
    "granite": _GRANITE,
    **dict.fromkeys(("granitemoe", "granitemoeshared"), _GRANITE_MOE),
    "granitemoehybrid": _GRANITE_HYBRID,
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2_MOE,
}
_COMMON_KEYS: dict[str, Setting] = {
    Keys.LLM.CONTEXT_LENGTH: "max_position_embeddings",
    Keys.LLM.EMBEDDING_LENGTH: "hidden_size",
    Keys.LLM.BLOCK_COUNT: "num_hidden_layers",
    Keys.LLM.FEED_FORWARD_LENGTH: "intermediate_size",
    Keys.Attention.HEAD_COUNT: "num_attention_heads",
    Keys.Attention.HEAD_COUNT_KV: by_layer.key_value_heads,
    Keys.Attention.KEY_LENGTH: head_size,
    Keys.Attention.VALUE_LENGTH: head_size,
    Keys.Attention.LAYERNORM_RMS_EPS: "rms_norm_eps",
}
_FLOAT_KEYS = (Keys.Attention.LAYERNORM_RMS_EPS, Keys.LLM.FINAL_LOGIT_SOFTCAPPING, *_GRANITE.keys)


def family_of(config: PreTrainedConfig) -> Family:
    """`config` is the whole model's, with any vision tower."""
    if (family := FAMILIES.get(config.model_type)) is None:
        raise UnsupportedError(f"its type is {config.model_type}")
    text = config.get_text_config()
    for name, assumed in family.assumed.items():
        if (value := getattr(text, name, assumed)) != assumed and (value or assumed):
            raise UnsupportedError(f"its {name} is {value!r}, and llama.cpp's {family.name} always has {assumed!r}")
    if not family.has_free_head_size and head_size(text) * text.num_attention_heads != text.hidden_size:
        raise UnsupportedError(f"its head_dim is {head_size(text)}, which llama.cpp's {family.name} cannot have")
    if family is _GRANITE_HYBRID:
        family = _granite4(text)
    layer_settings(family, text)  # refuses what they cannot express
    return family


def _granite4(config: PreTrainedConfig) -> Family:
    """One type in transformers, with or without experts and state spaces."""
    family = _GRANITE_HYBRID
    if not config.num_local_experts:
        family = replace(family, names={**family.names, **_GRANITE_DENSE_NAMES})
    if by_layer.hybrid_key_value_heads(config) == config.num_key_value_heads:  # every layer attends
        keys = {key: source for key, source in family.keys.items() if ".ssm." not in key}
        family = replace(family, arch=(_GRANITE_MOE if config.num_local_experts else _GRANITE).arch, keys=keys)
    return family


def layer_settings(family: Family, config: PreTrainedConfig) -> Metadata:
    """With `{arch}` in the keys."""
    settings: Metadata = {}
    for key, source in {**_COMMON_KEYS, **family.keys}.items():
        value = (getattr(config, source, None) or None) if isinstance(source, str) else source(config)
        if value is not None:
            settings[key] = float(value) if key in _FLOAT_KEYS else value  # type: ignore[arg-type]
    return settings


def lost_window(family: Family, config: PreTrainedConfig) -> int | None:
    """A sliding window that llama.cpp will not apply. Up to that many tokens, it makes no difference."""
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None)
    is_lost = slides and Keys.Attention.SLIDING_WINDOW not in family.keys
    return window if window and is_lost and window < config.max_position_embeddings else None
