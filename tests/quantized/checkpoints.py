"""Tiny quantized checkpoints. Each writer returns the float model that its format's own library makes of them."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace

import bitsandbytes as bnb
import gguf
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests import exports, tiny

LAYER = "model.layers.0.self_attn.k_proj"
FOR_GGUF = {"norm_topk_prob": True}
UNSLOTH_SKIPS = ["lm_head", "multi_modal_projector", "merger", "modality_projection"]


def _save(folder, model):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model


def _rewrite(folder, change, settings):
    exports.edit_tensors(folder / "model.safetensors", change)
    exports.edit_json(folder / "config.json", quantization_config=settings)


def fp8(folder, name="llama", dtype=torch.float32, changes=None, **settings):
    """transformers quantizes a whole model only on a GPU, so its quantizer gets one tensor at a time."""
    config = transformers.FineGrainedFP8Config(**{"weight_block_size": (16, 32)} | settings)
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def quantize(tensors):
        tensors |= quantizer.convert({key: tensors[key] for key in tensors if key.endswith("_proj.weight")})

    _save(folder, tiny.model(name, **changes or {}).to(dtype))
    _rewrite(folder, quantize, config.to_dict())
    return exports.load(folder, quantization_config=transformers.FineGrainedFP8Config(dequantize=True), dtype=dtype)


def ggml_mxfp4(weight):
    """transformers quantizes only with Triton, so llama.cpp's library does. It orders a block's codes differently."""
    packed = gguf.quantize(weight.contiguous().numpy(), gguf.GGMLQuantizationType.MXFP4)
    blocks = torch.from_numpy(packed).unflatten(-1, (-1, 17))
    codes = torch.cat([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1)
    values = torch.from_numpy(gguf.dequantize(packed, gguf.GGMLQuantizationType.MXFP4))
    return codes[..., ::2] | codes[..., 1::2] << 4, blocks[..., 0].contiguous(), values


def mxfp4(folder):
    rope = transformers.GptOssConfig().rope_parameters | {"truncate": True}  # as llama.cpp computes it
    model = _save(folder, tiny.model("gpt_oss", rope_parameters=rope))

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            tensors[f"{key}_blocks"], tensors[f"{key}_scales"], values = ggml_mxfp4(tensors.pop(key).mT)
            model.get_parameter(key).data = values.mT.contiguous()

    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    _rewrite(folder, quantize, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    return model


def compressed(folder, groups):
    """`groups` gives the targets of each preset scheme."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = tiny.model()
    expected = copy.deepcopy(model)
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    for scheme in config.config_groups.values():
        if scheme.weights.group_size == 128:
            scheme.weights.group_size = 32
        if scheme.weights.block_structure:
            scheme.weights.block_structure = [48, 48]  # so that the last blocks are smaller
    apply_quantization_config(model, config, show_progress=False)
    layers = {path: layer for path, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        bound = layer.weight.abs().max() * (1 + torch.rand(layer.weight_scale.shape))
        scale, zero = calculate_qparams(-bound, 1.5 * bound, layer.quantization_scheme.weights)
        layer.weight_scale.data = scale
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zero
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    _save(folder, model)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    for path, layer in layers.items():
        expected.get_submodule(path).weight.data = layer.weight.data.float()
    return expected


def _four_bit(folder, name, kind, **settings):
    model = _save(folder / "plain", tiny.model(name))
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, **settings)
    quantized = _save(folder, exports.load(folder / "plain", quantization_config=config, device_map="cpu"))
    for path, layer in quantized.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            values = _dequantized(layer.weight.data, layer.weight.quant_state)
            model.get_submodule(path).weight.data = values.T.contiguous() if name == "gpt2" else values
    return model


def _dequantized(codes, state):
    """As one row, since the CPU's kernel is wrong for a width that 64 does not divide."""
    flat = copy.copy(state)
    flat.shape = torch.Size([1, state.shape.numel()])
    return bnb.functional.dequantize_4bit(codes.view(torch.uint8), flat).reshape(state.shape)


def fp4(folder, name="llama"):
    return _four_bit(folder, name, "fp4", bnb_4bit_use_double_quant=True)


def nf4(folder, **settings):
    return _four_bit(folder, "llama", "nf4", **settings)


def nf4_with_skips(folder, name="llama"):
    """As Unsloth's dynamic quants. A multimodal model's names are those of transformers 4."""
    prefix = "model" if name == "llama" else "model.language_model"
    skipped = [*UNSLOTH_SKIPS, "model.vision_tower", f"{prefix}.layers.1.mlp"]
    model = _four_bit(folder, name, "nf4", bnb_4bit_use_double_quant=True, llm_int8_skip_modules=skipped)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    if name != "llama":
        settings["llm_int8_skip_modules"] = [*UNSLOTH_SKIPS, "vision_tower", "language_model.model.layers.1.mlp"]
    exports.edit_json(folder / "config.json", quantization_config=settings, unsloth_fixed=True)
    return model


def nf4_by_expert(folder):
    """As transformers 4 wrote a mixture of experts, whose experts and routers were linear layers."""
    _save(folder / "plain", _save(folder, tiny.model("qwen3_moe", **FOR_GGUF)))
    floats = {}

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith(("_proj.weight", ".gate.weight"))]:
            tensors[key], state = bnb.functional.quantize_4bit(tensors[key], compress_statistics=True, quant_type="nf4")
            tensors |= {f"{key}.{name}": part.clone() for name, part in state.as_dict(packed=True).items()}
            floats[key] = _dequantized(tensors[key], state)

    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    _rewrite(folder, quantize, config.to_dict())
    exports.edit_tensors(folder / "plain/model.safetensors", lambda tensors: tensors.update(floats))
    return exports.load(folder / "plain")


def packed(folder, name, **settings):
    """With the layer that `write_packed.py` had AutoGPTQ or AutoAWQ pack."""
    model = _save(folder, tiny.model())
    stored = load_file(Path(__file__).with_name("packed.safetensors"))
    parts = {key.partition(".")[2]: tensor for key, tensor in stored.items() if key.startswith(f"{name}.")}
    model.get_submodule(LAYER).weight.data = parts.pop("expected").float()

    def replace(tensors):
        del tensors[f"{LAYER}.weight"]
        tensors |= {f"{LAYER}.{key}": tensor for key, tensor in parts.items()}

    method = {"quant_method": "awq", "bits": 4, "version": "GEMM", "zero_point": True}
    if name != "awq":
        method = {"quant_method": "gptq", "bits": int(name[-1]), "desc_act": name == "gptq4", "sym": False}
    _rewrite(folder, replace, method | {"group_size": 32} | settings)
    return model
