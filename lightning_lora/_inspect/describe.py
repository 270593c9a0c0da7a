"""Describing a checkpoint from its config and its tensors' names and shapes. None stands for unknown."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Literal, TypeVar

from lightning_lora._inspect.checkpoint import StoredWeights
from lightning_lora._inspect.reader import StoredTensor
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

_LORA = re.compile(r"\.lora_(embedding_)?A(\.|$)")
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")
_WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
_EXPECTED = {int: "a whole number above 0", float: "a number", str: "text", bool: "true or false", dict: "an object"}
_Value = TypeVar("_Value")

# "nf4" and "fp4" hold two values a byte; "packed" holds a number of them that the header does not give.
Role = Literal["parameter", "nf4", "fp4", "packed", "tied", "buffer", "quantization", "unused"]

_BUFFER = re.compile(
    r"(^|\.)(position_ids|token_type_ids|\w{0,32}inv_freq|(cos|sin)_cached|masked_bias|causal_mask|final_logits_bias"
    r"|running_(mean|var)|num_batches_tracked|e_score_correction_bias|expert_bias|embed_positions(\._float_tensor)?)$"
)
_QUANT_STATE = re.compile(
    r"\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w{3}|SCB|weight_format|qzeros|g_idx"
    r"|(weight|input)_(global_)?(scale|zero_point)|weight_shape|activation_scale|[kv]_scale)$|_scale_inv$|_proj_scales$"
)
_UNUSED = "EncDecAttention.relative_attention_bias.weight"  # in early T5 checkpoints, and dropped on loading
_TOKENS = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|shared|embeddings?)\.weight$")
_HEAD = re.compile(r"(^|\.)(lm_head(\.decoder)?|embed_out|predictions\.decoder|vocab_projector|proj_out)\.weight$")
_LOOKUP = re.compile(r"embed(dings?|_tokens\w{0,32}|_positions)?$|(^|\.)(wpe|emb|relative_attention_bias)$")
_EXPERTS = re.compile(r"\.experts\.|\.(router|(mlp|moe|block_sparse_moe|feed_forward)\.gate)$")
_EXPERT_WEIGHT = re.compile(
    r"\.experts\.([0-9]{1,9}\.\w{1,64}\.weight|(gate_up|up|down)_proj(_blocks)?)$|_moe\.(input|output)_linear\.weight$"
)
_FUSED_LORA = re.compile(r"\.experts(\.base_layer)?\.lora_")
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.([0-9]{1,9})\.")
_TOWER = re.compile(r"(^|\.)(vision_(tower|model)|visual|audio_(tower|model)|multi_modal_projector)\.")
# Layers that read or write the hidden state, whatever the width of their other side.
_READS = re.compile(r"\.(q_proj|query|q|wq|q_lin|qkv_proj|query_key_value|Wqkv|qkv)(\.lora_A(\.\w{1,64})?)?\.weight$")
_READS_ADAPTED = re.compile(r"\.(c_attn|c_fc|[kv]_proj|key|value|gate_proj|up_proj)\.lora_A(\.\w{1,64})?\.weight$")
_WRITES = re.compile(r"\.((o_proj|down_proj)(\.lora_B(\.\w{1,64})?)?|c_proj\.lora_B(\.\w{1,64})?)\.weight$")
_NORM = re.compile(
    r"\.(input_layernorm|post_attention_layernorm|ln_[12]|LayerNorm|(final_)?layer_norm|(attention|ffn)_norm|norm[12]?)"
    r"\.(weight|gamma)$"
)


def describe(checkpoint: StoredWeights) -> Json:
    tensors, notes = checkpoint.tensors, list[str]()
    roles = _assign_roles(tensors, lambda: _is_tied(checkpoint, notes))
    counts = {name: math.prod(tensor.shape) if roles[name] == "parameter" else 0 for name, tensor in tensors.items()}
    counts |= {name: 2 * tensor.size for name, tensor in tensors.items() if roles[name] in ("nf4", "fp4")}
    linear = [name for name in tensors if not checkpoint.is_adapter and _is_linear(name, tensors[name], roles[name])]
    experts = [name for name in tensors if _EXPERT_WEIGHT.search(name) and len(tensors[name].shape) > 1]
    total = sum(counts.values())
    in_nf4 = 2 * total + sum(nf4_bytes(counts[name]) - 2 * counts[name] for name in (*linear, *experts))
    memory = {"float32": 4 * total, "float16": 2 * total, "nf4": None if checkpoint.is_adapter else in_nf4}
    if packed := next((name for name, role in roles.items() if role == "packed"), None):
        notes.append(f"{packed} holds integers packed in a way that the header does not describe.")
    if not checkpoint.is_complete:
        notes.append("This is one shard of several, and only its tensors are counted. Give the folder for all.")
    return {
        "kind": "adapter" if checkpoint.is_adapter else "model",
        "model_type": _setting(checkpoint, str, "model_type", outer=True),
        "parameters": None if packed else total,
        **_dimensions(checkpoint, roles, notes),
        "targets": sorted({name.split(".")[-2] for name in linear if "." in name and not _TOWER.search(name)}),
        **(_adapter(checkpoint, notes) if checkpoint.is_adapter else {}),
        "memory_bytes": dict.fromkeys(memory) if packed else memory,
        "stored_bytes": sum(tensor.size for tensor in tensors.values()),
        "files": sorted({tensor.file for tensor in tensors.values()}),
        "notes": notes,
        "tensors": [
            {"name": name, "dtype": tensors[name].dtype, "shape": list(tensors[name].shape), "role": roles[name]}
            for name in sorted(tensors, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))
        ],
    }


def _is_tied(checkpoint: StoredWeights, notes: list[str]) -> bool:
    for outer in (True, False):
        if (tied := _setting(checkpoint, bool, "tie_word_embeddings", outer=outer)) is not None:
            return tied
    if (model_type := _setting(checkpoint, str, "model_type", outer=True)) is not None:
        import transformers  # slow, but nothing else knows each architecture's default

        with suppress(ValueError):
            return bool(getattr(transformers.AutoConfig.for_model(model_type), "tie_word_embeddings", False))
    notes.append("No config says whether the output head is tied to the embedding. Both are counted.")
    return False


def _dimensions(checkpoint: StoredWeights, roles: dict[str, Role], notes: list[str]) -> Json:
    stacks, stack = _find_stacks(checkpoint.tensors), _main_stack(checkpoint.tensors)
    numbers = stacks[stack] if stack else set()
    has_all_layers = checkpoint.is_adapter or (checkpoint.is_complete and numbers == set(range(len(numbers))))
    unpacked = {name: tensor for name, tensor in checkpoint.tensors.items() if roles[name] == "parameter"}
    depth = len(numbers) if numbers and has_all_layers else None
    seen = {"layers": depth, "hidden_size": _hidden_size(unpacked, stack)}
    found: Json = {}
    for key, aliases in (("layers", _DEPTH), ("hidden_size", _WIDTH)):
        stated = _setting(checkpoint, int, *aliases)
        if stated and seen[key] and stated != seen[key]:
            notes.append(f"The config gives {key} as {stated}, but the tensors suggest {seen[key]}.")
        found[key] = stated or seen[key]
    if numbers and checkpoint.is_complete and not has_all_layers:
        notes.append(f"The layers of {stack} are not numbered from 0 without a gap, so some may be missing.")
    return found | {"stacks": {path: len(stacks[path]) for path in sorted(stacks)}}


def _adapter(checkpoint: StoredWeights, notes: list[str]) -> Json:
    """The tensors say what is adapted, and at which rank: a config may give only a pattern."""
    matrices = {name: tensor for name, tensor in checkpoint.tensors.items() if _LORA.search(name) and tensor.shape}
    # The matrices of fused experts are stacked, and their number is not stored.
    ranks = Counter(tensor.shape[0] for name, tensor in matrices.items() if not _FUSED_LORA.search(name))
    rank = _setting(checkpoint, int, "r")
    if ranks and set(ranks) != {rank or min(ranks)}:
        notes.append(f"The matrices have rank {', '.join(map(str, sorted(ranks)))}.")
    if rows := [t.shape[0] for name, t in checkpoint.tensors.items() if name.endswith("_tokens_delta") and t.shape]:
        notes.append(f"It also holds trained rows for {max(rows):,} tokens.")
    return {
        "base_model": _setting(checkpoint, str, "base_model_name_or_path") or None,
        "rank": rank if rank in ranks or not ranks else ranks.most_common(1)[0][0],
        "alpha": _setting(checkpoint, float, "lora_alpha"),
        "targets": sorted({_LORA.split(name)[0].removesuffix(".base_layer").rpartition(".")[2] for name in matrices}),
    }


def _setting(checkpoint: StoredWeights, kind: type[_Value], *keys: str, outer: bool = False) -> _Value | None:
    """The first of `keys` that is set: in the nested config of a text model if there is one, unless `outer`."""
    nested = None if outer else _setting(checkpoint, dict, "text_config", "llm_config", outer=True)
    config = nested or checkpoint.config
    for key in keys:
        if (value := config.get(key)) is None:
            continue
        if kind is float:
            is_valid = type(value) in (int, float) and abs(value) < math.inf
        else:
            is_valid = (kind is not int or (isinstance(value, int) and value > 0)) and type(value) is kind
        if not is_valid:
            raise UserError(f'{checkpoint.config_label}: "{key}" must be {_EXPECTED[kind]}, not {value!r:.80}.')
        return value
    return None


def _assign_roles(tensors: Mapping[str, StoredTensor], is_tied: Callable[[], bool]) -> dict[str, Role]:
    """`is_tied` is asked only where the output head is stored beside an embedding of its shape."""
    roles = {name: _role(name, tensors) for name in tensors}
    if (embedding := _token_embedding(tensors)) is None:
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


def _is_linear(name: str, tensor: StoredTensor, role: Role) -> bool:
    """Whether it is the weight of a linear layer. transformers fuses experts into other layers."""
    path, _, last = name.rpartition(".")
    if len(tensor.shape) != 2 or role not in ("parameter", "nf4", "fp4", "packed"):
        return False
    is_other = name == "output.weight" or _TOKENS.search(name) or _HEAD.search(name) or _LOOKUP.search(path)
    return last in ("weight", "qweight", "weight_packed") and not is_other and not _EXPERTS.search(path)


def nf4_bytes(values: int) -> int:
    """Half a byte a value, a byte a block of 64, a float for each 256 blocks, and the table of 256 scales."""
    blocks = -(-values // 64)
    return 33 * blocks + 4 * -(-blocks // 256) + 4 * 256


def _find_stacks(names: Iterable[str]) -> dict[str, set[int]]:
    """The numbers of the layers in each stack, by its path. In `block.3.layer.1`, the outer number counts."""
    stacks = defaultdict(set)
    for name in names:
        if match := _LAYER.search(name):
            stacks[name[: match.start(1) - 1]].add(int(match[1]))
    return dict(stacks)


def _main_stack(tensors: Mapping[str, StoredTensor]) -> str | None:
    """The text model's. Of an encoder and a decoder it is the encoder's, as in transformers' `num_hidden_layers`."""
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        for path in _find_stacks([name]):
            sizes[path] += tensor.size
    priority = {path: (not _TOWER.search(path), "encoder" in path.split("."), size) for path, size in sizes.items()}
    return max(priority, key=priority.__getitem__, default=None)


def _hidden_size(tensors: Mapping[str, StoredTensor], stack: str | None) -> int | None:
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
    for kind in ("nf4", "fp4"):
        if f"{name}.quant_state.bitsandbytes__{kind}" in tensors:
            return kind
    if name.endswith("_proj_blocks") and f"{name.removesuffix('blocks')}scales" in tensors:  # MXFP4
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
