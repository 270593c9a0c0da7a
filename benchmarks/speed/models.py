"""The model's folder: one that exists, one from the hub, or a random Llama that needs no download."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from lightning_lora._hub import Source

_KEYS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES = {
    "random-tiny": (2048, 64, 128, 2, 4, 2),
    "random-1b": (128_256, 2048, 8192, 16, 32, 8),
    "random-8b": (128_256, 4096, 14_336, 32, 32, 8),
}
_LARGEST_VOCABULARY = 4096  # one fitted more closely to the rows would make them shorter than a real tokenizer does


def default_models(device: torch.device) -> list[str]:
    return ["random-1b", "random-8b"] if device.type == "cuda" else ["HuggingFaceTB/SmolLM2-135M-Instruct"]


def model_folder(name: str, scratch: Path, rows: list[dict[str, Any]], device: torch.device) -> Path:
    """Always a folder, so that no contender's time to the first step includes the network."""
    if name in SHAPES:
        return _save_random(name, scratch / "model", rows, device)
    source = Source(name)
    source.config()  # explains a wrong name
    if source.is_folder:
        return Path(name).resolve()
    wanted = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
    with source.explained("files"):
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))


def _save_random(name: str, folder: Path, rows: list[dict[str, Any]], device: torch.device) -> Path:
    sizes: dict[str, Any] = dict(zip(_KEYS.split(), SHAPES[name], strict=True))
    tokenizer = _train_tokenizer(rows, min(sizes["vocab_size"], _LARGEST_VOCABULARY))
    config = transformers.LlamaConfig(
        **sizes,
        max_position_embeddings=8192,
        tie_word_embeddings=name != "random-8b",
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    with device:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    tokenizer.save_pretrained(folder)
    return folder


def _train_tokenizer(rows: list[dict[str, Any]], size: int) -> Any:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator((json.dumps(row, ensure_ascii=False) for row in rows), trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
