"""Tiny random models, a tokenizer and rows."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
VOCABULARY = 272
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 256,
    "initializer_range": 0.1,
}
_LLAMA = _COMMON | {"intermediate_size": 96, "num_key_value_heads": 2, "max_position_embeddings": 2048}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}

CONFIGS = {
    "llama": ("llama", _LLAMA),
    "qwen2": ("qwen2", _LLAMA | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 24}),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 7}),
    "gemma2": (
        "gemma2",
        _LLAMA | {"head_dim": 16, "sliding_window": 7, "attn_logit_softcapping": 0.3, "final_logit_softcapping": 1.5},
    ),
    "phi3": ("phi3", _LLAMA),
    "gpt2": ("gpt2", _COMMON | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
    "gemma3_vision": (
        "gemma3",
        {
            "text_config": _LLAMA
            | {"head_dim": 16, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
            "vision_config": _VISION | {"image_size": 16, "patch_size": 8},
            "mm_tokens_per_image": 4,
            "image_token_index": 271,
            "initializer_range": 0.1,
        },
    ),
    "cohere": ("cohere", _LLAMA | {"logit_scale": 0.25}),
    "granite": ("granite", _LLAMA | {"logits_scaling": 3.0, "attention_multiplier": 0.5}),
    "phi": ("phi", _LLAMA),  # its head has a bias
    "gpt_neox": ("gpt_neox", _COMMON | {"intermediate_size": 96}),
    "opt": ("opt", _COMMON | {"ffn_dim": 96, "word_embed_proj_dim": 32, "dropout": 0.0, "init_std": 0.1}),
    "qwen3_moe": ("qwen3_moe", _LLAMA | _EXPERTS),
    "phi3_longrope": ("phi3", _LLAMA | {"original_max_position_embeddings": 20, "rope_parameters": _LONGROPE}),
    "bloom": ("bloom", _COMMON),
    "falcon": ("falcon", _COMMON | {"alibi": True}),
    "lfm2": ("lfm2", _LLAMA | {"layer_types": ["conv", "full_attention"]}),
    "gpt_oss": (
        "gpt_oss",
        _LLAMA | {"head_dim": 16, "sliding_window": 7, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
}

_DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# For the tests that name them. Those that take every entry of CONFIGS leave these out.
FAMILIES = {
    "qwen3_5": ("qwen3_5_text", _LLAMA | _DELTA_NET),
    "qwen3_next": ("qwen3_next", _LLAMA | _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 32}),
    "llama4": (
        "llama4_text",
        _LLAMA
        | {"head_dim": 16, "intermediate_size_mlp": 96, "num_local_experts": 2, "moe_layers": [1]}
        | {"no_rope_layers": [1, 0], "attention_chunk_size": 9, "floor_scale": 8, "attn_scale": 0.5},
    ),
    "gemma4": (
        "gemma4_text",
        _LLAMA
        | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 16, "global_head_dim": 32}
        | {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 7}
        | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
    ),
    "mixtral": ("mixtral", _LLAMA | _LOCAL_EXPERTS),
    "granitemoe": ("granitemoe", _LLAMA | _LOCAL_EXPERTS),
    "granitemoehybrid": (
        "granitemoehybrid",
        _LLAMA
        | _LOCAL_EXPERTS
        | {"layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 32}
        | {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16},
    ),
    "smollm3": ("smollm3", _LLAMA | {"num_hidden_layers": 4}),
    "lfm2_moe": ("lfm2_moe", _LLAMA | _EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _LLAMA | _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 32}),
    "deepseek_v3": (
        "deepseek_v3",
        _LLAMA
        | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 16}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "first_k_dense_replace": 1, "moe_intermediate_size": 32}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    ),
}


def model(name="llama", seed=0, **changes):
    kind, settings = (CONFIGS | FAMILIES)[name]
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(settings | changes)))
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        built = transformers.AutoModelForCausalLM.from_config(config)
        for parameter_name, parameter in built.named_parameters():
            if parameter_name.endswith("bias"):
                parameter.data.normal_(std=0.1)
    return built.eval()


def tokenizer():
    """One token a byte."""
    vocabulary = {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>", "<|user|>", "<|assistant|>", "<|system|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|end|>", chat_template=_TEMPLATE
    )


def save_base(folder, name="llama", seed=0, **changes):
    model(name, seed, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def write_chats(path, count):
    rows = [{"prompt": f"Count to {i}.", "completion": " ".join(map(str, range(1 + i * 7 % 11)))} for i in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def preferences(count):
    def counting(steps):
        return " ".join(map(str, range(steps)))

    return [
        {"prompt": f"Count to {i}.", "chosen": counting(2 + i * 7 % 5), "rejected": f"{counting(1 + i % 3)}, no"}
        for i in range(count)
    ]


def rows(lengths=(23, 5, 14, 31), seed=0, prefix=0):
    """(ids, labels) pairs that begin with the same `prefix` tokens. A row's first third and one gap have no loss."""
    generator = torch.Generator().manual_seed(seed)
    common = torch.randint(256, (prefix,), generator=generator)
    made = []
    for length in lengths:
        ids = torch.cat([common, torch.randint(256, (length,), generator=generator)])
        labels = ids.clone()
        labels[: len(ids) // 3] = -100
        if length > 12:
            labels[-6:-4] = -100
        made.append((ids, labels))
    return made


def padded(pairs, side="right", pad_id=0):
    def stack(tensors, value):
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)

    return {
        "input_ids": stack([ids for ids, _ in pairs], pad_id),
        "attention_mask": stack([torch.ones_like(ids) for ids, _ in pairs], 0),
        "labels": stack([labels for _, labels in pairs], -100),
    }
