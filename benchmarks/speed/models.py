"""The model to benchmark: a local folder, a hub download, or a randomly initialised Llama."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

import huggingface_hub
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from lightning_lora._hub.source import ModelSource

_KEYS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES = {
    "random-tiny": (2048, 64, 128, 2, 4, 2),
    "random-1b": (128_256, 2048, 8192, 16, 32, 8),
    "random-8b": (128_256, 4096, 14_336, 32, 32, 8),
}
_FILE_BYTES = 10**9
_LARGEST_VOCABULARY = 4096  # a larger one would overfit the rows and give unrealistically few tokens


def default_models(device: torch.device) -> list[str]:
    return ["random-1b", "random-8b"] if device.type == "cuda" else ["HuggingFaceTB/SmolLM2-135M-Instruct"]


def model_folder(name: str, scratch: Path, rows: Sequence[Mapping[str, object]], device: torch.device) -> Path:
    """Return a local folder, so that no contender's time to the first step includes a download."""
    if name in SHAPES:
        save_random_config(name, scratch / "model", rows)
        save_random_weights(scratch / "model", device)
        return scratch / "model"
    source = ModelSource(name)
    source.config()  # raises a clear error for a wrong name
    if source.is_folder:
        return Path(name).resolve()
    wanted = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
    with source.loading("files"):
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))


def save_random_config(name: str, folder: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Save a config and a tokenizer trained on these rows, which is all that `plan` and `preview` read."""
    sizes = dict(zip(_KEYS.split(), SHAPES[name], strict=True))
    tokenizer = _train_tokenizer(rows, min(sizes["vocab_size"], _LARGEST_VOCABULARY))
    config = transformers.LlamaConfig(
        **sizes,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        max_position_embeddings=16_384,
        tie_word_embeddings=name != "random-8b",
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def skeleton(folder: Path) -> transformers.PreTrainedModel:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))


def weight_shapes(folder: Path) -> dict[str, torch.Size]:
    """Shapes by parameter name. A tied weight appears once."""
    return {name: weight.shape for name, weight in skeleton(folder).named_parameters()}


def save_random_weights(folder: Path, device: torch.device) -> None:
    """Save bf16 weights one shard at a time, so that neither the device nor the host holds the whole model."""
    shapes, generator = weight_shapes(folder), torch.Generator(device).manual_seed(0)
    files, written = {}, 0
    for name, shape in shapes.items():
        files[name] = f"model-{written // _FILE_BYTES:05}.safetensors"
        written += 2 * shape.numel()
    for file, names in groupby(files, key=files.get):
        weights = {name: _random_weight(shapes[name], generator) for name in names}
        save_file(weights, folder / file, metadata={"format": "pt"})
    index = {"metadata": {"total_size": written}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _random_weight(shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """transformers' initialisation for Llama, whose only 1-D weights are the norm scales."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    weight = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
    return weight.normal_(std=0.02, generator=generator).cpu()


def _train_tokenizer(rows: Sequence[Mapping[str, object]], size: int) -> transformers.PreTrainedTokenizerFast:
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
