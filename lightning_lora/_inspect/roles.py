"""What the names and shapes of tensors tell: each one's role, and the model's depth and width."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from lightning_lora._inspect.reader import StoredTensor

# "nf4" and "fp4" hold two values a byte; "packed" holds a number of them that the header does not give.
Role = Literal["parameter", "nf4", "fp4", "packed", "tied", "buffer", "quantization", "unused"]

_BUFFER = re.compile(
    r"(^|\.)(position_ids|token_type_ids|\w{0,32}inv_freq|(cos|sin)_cached|masked_bias|causal_mask|final_logits_bias"
    r"|running_(mean|var)|num_batches_tracked|e_score_correction_bias|expert_bias|embed_positions(\._float_tensor)?)$"
)
_QUANT_STATE = re.compile(
    r"\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w{3}|SCB|weight_format|qzeros|g_idx"
    r"|weight_scale(_inv)?|input_scale)$"
)
_UNUSED = "EncDecAttention.relative_attention_bias.weight"  # in early T5 checkpoints, and dropped on loading
_TOKENS = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|shared|embeddings?)\.weight$")
_HEAD = re.compile(r"(^|\.)(lm_head(\.decoder)?|embed_out|predictions\.decoder|vocab_projector|proj_out)\.weight$")
_LOOKUP = re.compile(r"embed(dings?|_tokens\w{0,32}|_positions)?$|(^|\.)(wpe|emb|relative_attention_bias)$")
_EXPERTS = re.compile(r"\.experts\.|\.(router|(mlp|moe|block_sparse_moe|feed_forward)\.gate)$")
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.([0-9]{1,9})\.")
_TOWER = re.compile(r"(^|\.)(vision_(tower|model)|visual|audio_(tower|model)|multi_modal_projector)\.")
# A query projection reads the hidden state, and these others write it, whatever the width of their other side.
_READS = re.compile(r"\.(q_proj|query|q|wq|q_lin|qkv_proj|query_key_value|Wqkv|qkv)(\.lora_A(\.\w{1,64})?)?\.weight$")
_READS_ADAPTED = re.compile(r"\.(c_attn|c_fc|[kv]_proj|key|value|gate_proj|up_proj)\.lora_A(\.\w{1,64})?\.weight$")
_WRITES = re.compile(r"\.((o_proj|down_proj)(\.lora_B(\.\w{1,64})?)?|c_proj\.lora_B(\.\w{1,64})?)\.weight$")
_NORM = re.compile(
    r"\.(input_layernorm|post_attention_layernorm|ln_[12]|LayerNorm|(final_)?layer_norm|(attention|ffn)_norm|norm[12]?)"
    r"\.(weight|gamma)$"
)


def assign_roles(tensors: Mapping[str, StoredTensor], is_tied: Callable[[], bool]) -> dict[str, Role]:
    """`is_tied` is asked only where the output head is stored beside an embedding of its shape."""
    roles = {name: _role(name, tensors) for name in tensors}
    embedding = _token_embedding(tensors)
    if embedding is None:
        return roles
    alike = [name for name, tensor in tensors.items() if tensor.shape == tensors[embedding].shape and name != embedding]
    copies = [name for name in alike if _TOKENS.search(name) and embedding.endswith("shared.weight")]
    heads = [name for name in alike if _HEAD.search(name)]
    if heads and is_tied():
        copies += heads
        biases = [name.removesuffix("weight") + "bias" for name in heads if ".decoder." in name]
        copies += [name for name in biases if name in tensors and name.replace(".decoder.", ".") in tensors]
    return roles | dict.fromkeys(copies, "tied")


def _token_embedding(tensors: Mapping[str, StoredTensor]) -> str | None:
    embeddings = [name for name, tensor in tensors.items() if len(tensor.shape) == 2 and _TOKENS.search(name)]
    return max(embeddings, key=lambda name: (name.endswith("shared.weight"), tensors[name].size), default=None)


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


def find_stacks(names: Iterable[str]) -> dict[str, set[int]]:
    """The numbers of the layers in each stack, by its path. In `block.3.layer.1`, the outer number counts."""
    stacks = defaultdict(set)
    for name in names:
        if match := _LAYER.search(name):
            stacks[name[: match.start(1) - 1]].add(int(match[1]))
    return dict(stacks)


def main_stack(tensors: Mapping[str, StoredTensor]) -> str | None:
    """The text model's. Of an encoder and a decoder it is the encoder's, as in transformers' `num_hidden_layers`."""
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        for path in find_stacks([name]):
            sizes[path] += tensor.size
    return max(sizes, key=lambda path: (not in_tower(path), "encoder" in path.split("."), sizes[path]), default=None)


def in_tower(name: str) -> bool:
    """Whether it belongs to a vision or audio model beside the text model."""
    return bool(_TOWER.search(name))


def hidden_size(tensors: Mapping[str, StoredTensor], stack: str | None) -> int | None:
    """`tensors` are those stored at their real shape. None where they do not give it, or disagree."""
    widths = set()
    for name, (_, shape, _, _) in tensors.items():
        if stack is not None and not name.startswith(f"{stack}."):
            continue
        if len(shape) == 2 and (_READS.search(f".{name}") or _READS_ADAPTED.search(name)):
            widths.add(shape[1])
        elif len(shape) == 2 and name.endswith(".c_attn.weight"):
            widths.add(min(shape))  # stored either way round
        elif (len(shape) == 2 and _WRITES.search(name)) or (len(shape) == 1 and _NORM.search(name)):
            widths.add(shape[0])
    if not widths and (embedding := _token_embedding(tensors)):  # last, since some models project their embeddings
        return tensors[embedding].shape[1]
    return widths.pop() if len(widths) == 1 else None


def _role(name: str, tensors: Mapping[str, StoredTensor]) -> Role:
    tensor = tensors[name]
    if f"{name}.quant_state.bitsandbytes__nf4" in tensors:
        return "nf4"
    if f"{name}.quant_state.bitsandbytes__fp4" in tensors:
        return "fp4"
    if _QUANT_STATE.search(name):
        return "quantization"
    if name.endswith(_UNUSED):
        return "unused"
    is_mask = name.endswith(("attn.bias", "attention.bias")) and len(tensor.shape) == 4
    if is_mask or _BUFFER.search(name) or tensor.dtype in ("BOOL", "I64"):
        return "buffer"
    is_int8 = tensor.dtype == "I8" and f"{name.removesuffix('.weight')}.SCB" in tensors
    return "packed" if tensor.dtype.startswith(("I", "U")) and not is_int8 else "parameter"
