"""Convert a Llama-style folder to a LitGPT checkpoint. LitGPT's own converter accepts only known model names."""

import json
import shutil
import sys
from pathlib import Path

import torch
from litgpt import Config
from litgpt.scripts.convert_hf_checkpoint import copy_weights_hf_llama
from litgpt.utils import save_config
from safetensors.torch import load_file


def convert(source: Path, target: Path) -> None:
    stock = json.loads((source / "config.json").read_text())
    rope = {**stock, **(stock.get("rope_scaling") or {}), **(stock.get("rope_parameters") or {})}
    if stock["model_type"] != "llama" or rope.get("rope_type", "default") != "default":
        sys.exit("The benchmark converts only Llama models with unscaled RoPE for LitGPT.")
    config = Config(
        name=target.name,
        block_size=stock["max_position_embeddings"],
        vocab_size=stock["vocab_size"],
        padded_vocab_size=stock["vocab_size"],
        n_layer=stock["num_hidden_layers"],
        n_embd=stock["hidden_size"],
        n_head=stock["num_attention_heads"],
        n_query_groups=stock["num_key_value_heads"],
        head_size=stock.get("head_dim"),
        intermediate_size=stock["intermediate_size"],
        norm_eps=stock["rms_norm_eps"],
        rope_base=rope["rope_theta"],
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )
    weights = {name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()}
    converted: dict[str, torch.Tensor] = {}
    copy_weights_hf_llama(config, {}, converted, weights)
    target.mkdir()
    torch.save(converted, target / "lit_model.pth")
    save_config(config, target)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / file, target / file)


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
