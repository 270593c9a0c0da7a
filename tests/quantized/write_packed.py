"""Writes packed.safetensors: one layer as AutoGPTQ and AutoAWQ pack it, and the weight that their own layers apply.

Neither library imports beside today's transformers, so only their layers are loaded:

    pip install --no-deps --target LIBS auto-gptq==0.7.1 autoawq==0.2.9
    python -m tests.quantized.write_packed LIBS
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType

import torch
from safetensors.torch import save_file

from tests import tiny

GROUP = 32


def layers_of(libraries, module):
    """Imports it without running its packages' own code."""
    names = module.split(".")
    for depth in range(1, len(names)):
        package = sys.modules[".".join(names[:depth])] = ModuleType(".".join(names[:depth]))
        package.__path__ = [str(Path(libraries, *names[:depth]))]
    return importlib.import_module(module)


def grid(weight, groups, bits):
    """The scales and zeros, each (d_out, groups), that span each group's values."""
    by_group = torch.stack([weight[:, groups == group] for group in groups.unique()], 1)
    scales = (by_group.amax(-1) - by_group.amin(-1)) / (2**bits - 2)
    return scales, (-by_group.amin(-1) / scales).round().clamp(min=1)


@torch.no_grad()
def main(libraries):
    gptq = layers_of(libraries, "auto_gptq.nn_modules.qlinear.qlinear_cuda")
    awq = layers_of(libraries, "awq.modules.linear.gemm")
    linear = tiny.model().model.layers[0].self_attn.k_proj.half()
    in_order = torch.arange(linear.in_features, dtype=torch.int32) // GROUP
    shuffled = in_order[torch.randperm(len(in_order), generator=torch.Generator().manual_seed(0))]
    layers = {}
    for name, bits, groups in [("gptq2", 2, in_order), ("gptq4", 4, shuffled), ("gptq8", 8, in_order)]:
        layers[name] = gptq.QuantLinear(bits, GROUP, linear.in_features, linear.out_features, bias=True)
        layers[name].pack(linear, *grid(linear.weight, groups, bits), groups.clone())
    scales, zeros = grid(linear.weight, in_order, 4)
    layers["awq"] = awq.WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
    tensors = {}
    for name, layer in layers.items():
        tensors |= {f"{name}.{key}": tensor.contiguous() for key, tensor in layer.state_dict().items()}
        tensors[f"{name}.expected"] = layer(torch.eye(linear.in_features).half()[None])[0].T.contiguous()
    save_file(tensors, Path(__file__).with_name("packed.safetensors"))


if __name__ == "__main__":
    main(sys.argv[1])
