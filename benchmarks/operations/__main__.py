"""`python -m benchmarks.operations`"""

import argparse

import torch
import transformers

from benchmarks.operations.meta_model import MetaModel, rows_of
from lightning_lora._adapters.lora import LoRA
from lightning_lora._adapters.targets import select_layers
from lightning_lora._memory.activations import estimate_activations
from lightning_lora._memory.estimate import Footprint, Savings, largest_pass
from lightning_lora._memory.parameter_count import base_size

FLOPS_A_SECOND, BYTES_A_SECOND = 700e12, 2.8e12  # about what an H100 reaches
_ROWS, _LENGTH = 16, 512
_8B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
CONFIGS = {
    "Llama-8B": transformers.LlamaConfig(**_8B, vocab_size=128_256, intermediate_size=14_336, num_hidden_layers=32),
    "Qwen3-8B": transformers.Qwen3Config(**_8B, vocab_size=151_936, intermediate_size=12_288, num_hidden_layers=36),
}
_LONG = "Llama-8B"
_SAVINGS = {
    "checkpointing": Savings(checkpointing=True),
    "and a tiled MLP": Savings(checkpointing=True, tiled=True),
    "and offloading": Savings(checkpointing=True, tiled=True, offloading=True),
}


def main(args: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.operations", description="Count what a pass in bfloat16 would do on a GPU. Needs none."
    )
    parser.add_argument("--long-row", type=int, default=80_000, help="Its tokens. Default: 80000.")
    options = parser.parse_args(args)
    models = {name: MetaModel(config) for name, config in CONFIGS.items()}

    print(f"One pass of {_ROWS * _LENGTH:,} tokens, attention aside. The times are estimates.\n")
    print("| Model | Kernels | Launches a layer | Memory-bound MB a token a layer | ms | Of that, products | Syncs |")
    print("|---|---|---|---|---|---|---|")
    for name, model in models.items():
        for compiled in (True, False):
            print(f"| {name} | {'compiled' if compiled else 'plain'} | {pass_cells(model, compiled)} |")

    print(f"\nOne row of {options.long_row:,} tokens on {_LONG} in NF4, in GB of tensors on the GPU.\n")
    print("| With | Counted | Planned |\n|---|---|---|")
    for label, savings in _SAVINGS.items():
        counted, planned = long_row_bytes(models[_LONG], CONFIGS[_LONG], options.long_row, savings)
        print(f"| {label} | {counted / 1e9:.1f} | {planned / 1e9:.1f} |")


def pass_cells(model: MetaModel, compiled: bool) -> str:
    rows = rows_of(_ROWS, _LENGTH)
    whole, block = model.count(rows, Savings(), compiled=compiled), model.count_a_block(rows, compiled=compiled)
    products, rest = 1e3 * whole.flops / FLOPS_A_SECOND, 1e3 * whole.traffic / BYTES_A_SECOND
    traffic = block.traffic / (_ROWS * _LENGTH) / 1e6
    return f"{block.launches} | {traffic:.2f} | {products + rest:.0f} | {products:.0f} | {whole.syncs}"


def long_row_bytes(
    model: MetaModel, config: transformers.PreTrainedConfig, length: int, savings: Savings
) -> tuple[int, int]:
    """The counted peak, and the estimate that `plan` uses. The weights and AdamW's state are computed for both."""
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    adapters = dict.fromkeys(select_layers(skeleton, "all-linear"), LoRA(16, 32))
    device, dtype = torch.device("cuda"), torch.bfloat16
    estimate = estimate_activations(skeleton, adapters, dtype, device, nf4=True)
    trained = sum(parameter.numel() for parameter in model.model.parameters() if parameter.requires_grad)
    held = base_size(skeleton, dtype, to_quantize=True)[1] + 12 * trained
    counted = model.count(rows_of(1, length), savings, compiled=True).peak + estimate.weight_copy
    planned = sum(Footprint(device, {}, {}, estimate).work(largest_pass(length, length), savings).values())
    return held + counted, held + planned + 4 * trained


if __name__ == "__main__":
    main()
