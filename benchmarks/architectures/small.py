"""A small random model of any architecture, made by shrinking its default config."""

import copy
import dataclasses
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

# Text models inside a multimodal wrapper that AutoModelForCausalLM cannot load.
_WRAPPED = ("llava", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "glm4v", "internvl", "smolvlm", "lfm2_vl")
ARCHITECTURES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *_WRAPPED})

_LAYERS, _VOCABULARY, _END = 4, 288, 256
_MOST_PARAMETERS = 30_000_000
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks num_decoder_layers"
# The maximum value of each config setting.
_LIMITS = {
    name: limit
    for limit, names in {
        1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups depth",
        2: """num_key_value_heads num_kv_heads num_query_groups num_experts_per_tok num_experts_per_token
            moe_topk moe_k top_k_experts
            swa_num_key_value_heads linear_num_key_heads num_kv_shared_layers index_n_heads indexer_n_heads o_groups
            num_global_key_value_heads zero_expert_num max_window_layers num_layers_per_stack split_ngram_parts
            n_input_layers n_recurrent_layers n_output_layers conf_num_hidden_layers index_num_heads""",
        4: f"""{_DEPTHS} num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
            encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads linear_num_value_heads
            linear_num_heads num_experts num_local_experts n_routed_experts moe_num_experts conf_num_attention_heads""",
        8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state state_size
            ssm_state_size time_step_rank mamba_dt_rank laurel_rank adapter_rank hc_lowrank""",
        16: """head_dim d_head kv_channels v_head_dim qk_head_dim swa_head_dim linear_key_head_dim linear_head_dim
            linear_value_head_dim index_head_dim indexer_head_dim mamba_d_head mamba_head_dim attention_head_size
            dim_head hidden_size_per_layer_input sliding_window query_pre_attn_scalar mamba_chunk_size chunk_size""",
        32: "kv_lora_rank q_lora_rank o_lora_rank moe_intermediate_size expert_ffn_hidden_size router_hidden_size",
        64: """hidden_size n_embd d_model emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width
            out_hidden_size attention_hidden_size input_embedding_size output_embedding_size ple_embed_dim
            shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size
            moe_shared_expert_intermediate_size projection_dim projector_input_dim projector_output_dim
            vision_output_dim output_proj_dims shape_embed_dim pronunciation_embed_dim mm_embed_dim""",
        128: """intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff mamba_d_ssm
            dense_intermediate_size intermediate_size_mlp first_dense_intermediate_size mlp_only_intermediate_size
            feed_forward_size prefix_dense_intermediate_size""",
        _VOCABULARY: """vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size
            ngram_vocab_size_base shape_vocab_size""",
        512: "max_position_embeddings n_positions max_seq_len",
    }.items()
    for name in names.split()
}
# Overrides by model type, for settings that the limits get wrong.
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_compress_ratio": 4}
_SETTINGS: dict[str, dict[str, object]] = {
    "bamba": {"attn_layer_indices": [1]},
    "bailing_hybrid": {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2},
    "blenderbot": {"encoder_layers": 4},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "num_hidden_layers": 4, "layer_types": None},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": {"intermediate_size": 128},
    "glm4v_text": _MROPE,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hrm_text": {"num_hidden_layers": 1, "num_layers_per_stack": None, "H_cycles": 1, "L_cycles": 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"kv_source_layers": None},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "mistral": {"sliding_window": None},  # as its later models have it. llama.cpp would not apply one
    "nemotron": {"num_key_value_heads": 2},
    "qwen2_5_vl_text": _MROPE,
    "qwen3_moe": {"norm_topk_prob": True},  # as its models have it
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 64},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"num_key_value_heads": 4},
}


def small_model(model_type: str) -> PreTrainedModel:
    """Build it with the class that published checkpoints use, including any vision tower."""
    config = _shrunk(transformers.AutoConfig.for_model(model_type))
    multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto_class = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        size = auto_class.from_config(copy.deepcopy(config)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return auto_class.from_config(config, dtype=torch.float32).eval()


def save_small(model_type: str, folder: Path) -> None:
    model = small_model(model_type)
    model.generation_config = transformers.GenerationConfig(eos_token_id=_END)
    model.save_pretrained(folder)
    _byte_tokenizer().save_pretrained(folder)


def _shrunk(config: PreTrainedConfig) -> PreTrainedConfig:
    defaults = config.to_dict()
    depth = next((defaults[name] for name in _DEPTHS.split() if isinstance(defaults.get(name), int)), 0)
    kept = _layers_to_keep(defaults, depth)
    settings: dict[str, object] = {}
    for name, value in defaults.items():
        part = vars(config).get(name)
        if isinstance(part, PreTrainedConfig):
            settings[name] = _shrunk(part)
        elif type(value) is int and name in _LIMITS:
            settings[name] = min(value, _LIMITS[name])
        elif isinstance(value, list) and len(value) == depth > _LAYERS:
            settings[name] = [_limited(name, value[index]) for index in kept]
        elif name.endswith(("token_id", "token_index", "pad_index")) and value is not None:
            settings[name] = _END if name.startswith(("eos", "bos", "pad", "decoder_start")) else _VOCABULARY - 1
    if "kv_lora_rank" in settings:  # latent attention has as many key heads as query heads
        settings |= {"num_key_value_heads": 4, "head_dim": 8}
    if defaults.get("is_decoder") is False:
        settings["is_decoder"] = True
    accepted = {field.name for field in dataclasses.fields(config)} | set(config.attribute_map.values())
    settings = {name: value for name, value in settings.items() if name in accepted}
    return type(config)(**settings | _SETTINGS.get(config.model_type, {}))


def _limited(name: str, value: object) -> object:
    limit = _LIMITS.get(name.removesuffix("_per_layer"))
    return min(value, limit) if limit and type(value) is int else value


def _layers_to_keep(defaults: dict[str, object], depth: int) -> list[int]:
    """Keep each layer type twice, so that later layers can share the KV cache of earlier ones."""
    kinds = defaults.get("layer_types") or defaults.get("layers_block_type")
    if not isinstance(kinds, list) or len(kinds) != depth or len(set(kinds)) == 1:
        return [0, 1, depth - 2, depth - 1]
    first = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    last = [depth - 1 - kinds[::-1].index(kind) for kind in dict.fromkeys(kinds)]
    return [*first, *last][:_LAYERS]


def _byte_tokenizer() -> transformers.PreTrainedTokenizerFast:
    vocabulary = {char: index for index, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>", "<|user|>", "<|assistant|>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=_TEMPLATE)
