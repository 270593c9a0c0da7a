"""What each stored tensor is to the model, and how many parameters it stands for."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Literal

from lightning_lora._inspect.header import StoredTensor

# "nf4" and "fp4" hold two values a byte; "packed" holds a number of them that no header tells.
Role = Literal["parameter", "nf4", "fp4", "packed", "tied", "buffer", "quantization", "unused"]

_BUFFER = re.compile(
    r"(^|\.)(position_ids|token_type_ids|\w{0,32}inv_freq|(cos|sin)_cached|masked_bias|causal_mask|final_logits_bias"
    r"|running_(mean|var)|num_batches_tracked|e_score_correction_bias|expert_bias|embed_positions(\._float_tensor)?)$"
)
_BOOKKEEPING = re.compile(
    r"\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w{3}|SCB|weight_format|qzeros|g_idx"
    r"|weight_scale(_inv)?|input_scale)$"
)
_UNUSED = "EncDecAttention.relative_attention_bias.weight"  # in early T5 checkpoints, and dropped on loading
_TOKENS = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|shared|embeddings?)\.weight$")
_HEAD = re.compile(r"(^|\.)(lm_head(\.decoder)?|embed_out|predictions\.decoder|vocab_projector|proj_out)\.weight$")
_LOOKUP = re.compile(r"embed(dings?|_tokens\w{0,32}|_positions)?$|(^|\.)(wpe|emb|relative_attention_bias)$")
_EXPERTS = re.compile(r"\.experts\.|\.(router|(mlp|moe|block_sparse_moe|feed_forward)\.gate)$")


def assign_roles(tensors: Mapping[str, StoredTensor], is_tied: Callable[[], bool]) -> dict[str, Role]:
    """`is_tied` is asked only where the output head is stored beside an embedding of its shape."""
    roles = {name: _role(name, tensors) for name in tensors}
    table = token_table(tensors)
    if table is None:
        return roles
    alike = [name for name, tensor in tensors.items() if tensor.shape == tensors[table].shape and name != table]
    copies = [name for name in alike if _TOKENS.search(name) and table.endswith("shared.weight")]
    heads = [name for name in alike if _HEAD.search(name)]
    if heads and is_tied():
        copies += heads
        biases = [name.removesuffix("weight") + "bias" for name in heads if ".decoder." in name]
        copies += [name for name in biases if name in tensors and name.replace(".decoder.", ".") in tensors]
    return roles | dict.fromkeys(copies, "tied")


def token_table(tensors: Mapping[str, StoredTensor]) -> str | None:
    """The name of the token embedding."""
    tables = [name for name, tensor in tensors.items() if len(tensor.shape) == 2 and _TOKENS.search(name)]
    return max(tables, key=lambda name: (name.endswith("shared.weight"), tensors[name].size), default=None)


def parameter_count(tensor: StoredTensor, role: Role) -> int:
    if role in ("nf4", "fp4"):
        return 2 * tensor.size
    return math.prod(tensor.shape) if role == "parameter" else 0


def is_linear(name: str, tensor: StoredTensor, role: Role) -> bool:
    """Whether it is the weight of a layer that LoRA and NF4 apply to. transformers fuses experts into other layers."""
    path, _, last = name.rpartition(".")
    if len(tensor.shape) != 2 or role not in ("parameter", "nf4", "fp4", "packed"):
        return False
    is_other = name == "output.weight" or _TOKENS.search(name) or _HEAD.search(name) or _LOOKUP.search(path)
    return last in ("weight", "qweight", "weight_packed") and not is_other and not _EXPERTS.search(path)


def nf4_bytes(values: int) -> int:
    """Half a byte a value, a byte a block of 64, a float for each 256 blocks, and the table of 256 scales."""
    blocks = -(-values // 64)
    return 33 * blocks + 4 * -(-blocks // 256) + 4 * 256


def _role(name: str, tensors: Mapping[str, StoredTensor]) -> Role:
    tensor = tensors[name]
    if f"{name}.quant_state.bitsandbytes__nf4" in tensors:
        return "nf4"
    if f"{name}.quant_state.bitsandbytes__fp4" in tensors:
        return "fp4"
    if _BOOKKEEPING.search(name):
        return "quantization"
    if name.endswith(_UNUSED):
        return "unused"
    is_mask = name.endswith(("attn.bias", "attention.bias")) and len(tensor.shape) == 4
    if is_mask or _BUFFER.search(name) or tensor.dtype in ("BOOL", "I64"):
        return "buffer"
    is_int8 = tensor.dtype == "I8" and f"{name.removesuffix('.weight')}.SCB" in tensors
    return "packed" if tensor.dtype.startswith(("I", "U")) and not is_int8 else "parameter"
