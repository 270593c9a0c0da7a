"""The architectures that are written as GGUF, and their settings under llama.cpp's keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, Keys
from transformers import PreTrainedConfig

from lightning_lora._export.gguf.file import Metadata
from lightning_lora._system.spelling import command
from lightning_lora.errors import UserError

_GEMMA_PERIOD = 6  # every sixth layer attends to the whole row, unless the file says otherwise
_GEMMA_27B_LAYERS = 62


class UnsupportedError(UserError):
    """A model that no table here describes."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        super().__init__(
            f"This model cannot be written as GGUF here: {reason}. The converter in ggml-org/llama.cpp may know it. "
            "A whole model needs no merge:\n"
            f"  {command('merge', 'RUN', out='merged')}\n"
            "  python convert_hf_to_gguf.py merged --outfile model.gguf\n"
            f"  {command('verify', 'model.gguf', run='RUN')}"
        )


@dataclass(frozen=True)
class Family:
    arch: MODEL_ARCH
    assumed: Mapping[str, object]  # config values that llama.cpp has built in
    rope_types: tuple[str, ...] = ("linear", "yarn")  # besides plain RoPE
    keys: Mapping[str, str] = field(default_factory=dict)  # llama.cpp's further keys, and their names in the config
    interleaves_rope: bool = False  # llama.cpp rotates neighbouring values, where transformers rotates the two halves
    has_free_head_size: bool = True  # or else the heads together must be as wide as the hidden state
    is_gemma: bool = False  # its norms are stored less one, and llama.cpp has its sliding windows

    @property
    def name(self) -> str:
        return MODEL_ARCH_NAMES[self.arch]


_SILU = {"hidden_act": "silu"}
_LLAMA = Family(MODEL_ARCH.LLAMA, _SILU, ("linear", "yarn", "llama3"), interleaves_rope=True)
_GEMMA3 = Family(
    MODEL_ARCH.GEMMA3,
    {
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    keys={
        Keys.Attention.SLIDING_WINDOW: "sliding_window",
        Keys.LLM.FINAL_LOGIT_SOFTCAPPING: "final_logit_softcapping",
    },
    is_gemma=True,
)
FAMILIES = {  # by `model_type`
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Family(MODEL_ARCH.QWEN2, _SILU, has_free_head_size=False),
    "qwen3": Family(MODEL_ARCH.QWEN3, _SILU | {"attention_bias": False}),
    "qwen3_moe": Family(
        MODEL_ARCH.QWEN3MOE,
        _SILU | {"attention_bias": False, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
        keys={
            Keys.LLM.EXPERT_COUNT: "num_experts",
            Keys.LLM.EXPERT_USED_COUNT: "num_experts_per_tok",
            Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: "moe_intermediate_size",
        },
    ),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "phi3": Family(MODEL_ARCH.PHI3, _SILU, ("longrope",), has_free_head_size=False),
}
_COMMON_KEYS = {
    Keys.LLM.CONTEXT_LENGTH: "max_position_embeddings",
    Keys.LLM.EMBEDDING_LENGTH: "hidden_size",
    Keys.LLM.BLOCK_COUNT: "num_hidden_layers",
    Keys.LLM.FEED_FORWARD_LENGTH: "intermediate_size",
    Keys.Attention.HEAD_COUNT: "num_attention_heads",
    Keys.Attention.HEAD_COUNT_KV: "num_key_value_heads",
    Keys.Attention.LAYERNORM_RMS_EPS: "rms_norm_eps",
}
_FLOAT_KEYS = (Keys.Attention.LAYERNORM_RMS_EPS, Keys.LLM.FINAL_LOGIT_SOFTCAPPING)


def family_of(config: PreTrainedConfig) -> Family:
    """`config` is the whole model's, with any vision tower."""
    if (family := FAMILIES.get(config.model_type)) is None:
        raise UnsupportedError(f"its type is {config.model_type}, and the types known are {', '.join(FAMILIES)}")
    text = config.get_text_config()
    for name, assumed in family.assumed.items():
        if (value := getattr(text, name, assumed)) != assumed and (value or assumed):
            raise UnsupportedError(f"its {name} is {value!r}, and llama.cpp's {family.name} always has {assumed!r}")
    if not family.has_free_head_size and head_size(text) * text.num_attention_heads != text.hidden_size:
        raise UnsupportedError(f"its head_dim is {head_size(text)}, which llama.cpp's {family.name} cannot have")
    return family


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def layer_settings(family: Family, config: PreTrainedConfig) -> Metadata:
    """With `{arch}` in the keys."""
    values = {key: getattr(config, name) for key, name in {**_COMMON_KEYS, **family.keys}.items()}
    settings: Metadata = {key: float(value) if key in _FLOAT_KEYS else value for key, value in values.items() if value}
    settings |= dict.fromkeys((Keys.Attention.KEY_LENGTH, Keys.Attention.VALUE_LENGTH), head_size(config))
    if family.is_gemma and (period := _window_period(config.layer_types)) != _GEMMA_PERIOD:
        settings[Keys.Attention.SLIDING_WINDOW_PATTERN] = period
    return settings


def lost_window(family: Family, config: PreTrainedConfig) -> int | None:
    """A sliding window that llama.cpp will not apply. Up to that many tokens, it makes no difference."""
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None)
    return window if window and slides and not family.is_gemma and window < config.max_position_embeddings else None


def gemma_query_scale(config: PreTrainedConfig) -> float:
    """What the queries need, since llama.cpp takes its attention scale from the model's shape."""
    is_27b = config.num_hidden_layers == _GEMMA_27B_LAYERS
    assumed = config.hidden_size // config.num_attention_heads if is_27b else head_size(config)
    return (assumed / config.query_pre_attn_scalar) ** 0.5


def _window_period(layer_types: list[str]) -> int:
    is_full = [kind == "full_attention" for kind in layer_types]
    for period in (_GEMMA_PERIOD, *range(1, len(is_full) + 2)):
        if is_full == [(layer + 1) % period == 0 for layer in range(len(is_full))]:
            return period
    raise UnsupportedError("its layers with full attention are not evenly spaced")
