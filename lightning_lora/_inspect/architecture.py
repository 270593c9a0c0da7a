"""A model's depth and width, from the names and shapes of its tensors alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from lightning_lora._inspect.header import StoredTensor
from lightning_lora._inspect.roles import token_table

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
    """`tensors` are those stored at their real shape. None where they do not tell, or disagree."""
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
    if not widths and (table := token_table(tensors)):  # last, since some models project their embeddings
        return tensors[table].shape[1]
    return widths.pop() if len(widths) == 1 else None
