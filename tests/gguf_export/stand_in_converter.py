"""Stands in for llama.cpp's convert_hf_to_gguf.py, with its command line. It knows only GPT-2."""

import argparse
import json
import os
from pathlib import Path

import gguf
from safetensors.numpy import load_file

parser = argparse.ArgumentParser()
parser.add_argument("model", type=Path)
parser.add_argument("--outfile")
parser.add_argument("--outtype", choices=["f32"])
options = parser.parse_args()
config = json.loads((options.model / "config.json").read_text())
if config["model_type"] != "gpt2":
    raise SystemExit(f"Model {config['architectures'][0]} is not supported")

writer = gguf.GGUFWriter(options.outfile, "gpt2")
writer.add_block_count(config["n_layer"])
writer.add_context_length(config["n_positions"])
writer.add_embedding_length(config["n_embd"])
writer.add_feed_forward_length(4 * config["n_embd"])
writer.add_head_count(int(os.environ.get("STAND_IN_HEADS", config["n_head"])))
writer.add_layer_norm_eps(config["layer_norm_epsilon"])
writer.add_file_type(gguf.LlamaFileType.ALL_F32)

rules = json.loads((options.model / "tokenizer.json").read_text())
added = {token["id"]: token["content"] for token in rules["added_tokens"]}
texts = {number: text for text, number in rules["model"]["vocab"].items()} | added
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("qwen2")  # a wrong guess
writer.add_token_list([texts.get(number, f"[PAD{number}]") for number in range(config["vocab_size"])])
kinds = [gguf.TokenType.CONTROL if number in added else gguf.TokenType.NORMAL for number in range(config["vocab_size"])]
writer.add_token_types(kinds)
writer.add_token_merges(["no merges"])

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
for key, tensor in load_file(options.model / "model.safetensors").items():
    is_conv1d = ".c_" in key and tensor.ndim == 2
    writer.add_tensor(names.get_name(key, (".weight", ".bias")), tensor.T.copy() if is_conv1d else tensor)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
