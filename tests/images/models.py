"""Tiny vision-language models, and batches from their stock image processors."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from tests import tiny

IMAGE, START, END, BREAK = 271, 270, 269, 268
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = tiny.CONFIGS["llama"][1] | {"head_dim": 16}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
_QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2}
_QWEN_TOKENS = {
    "image_token_id": IMAGE,
    "video_token_id": 267,
    "vision_start_token_id": START,
    "vision_end_token_id": END,
}
_SMOL = {
    "text_config": _TEXT | {"model_type": "llama"},
    "vision_config": _TOWER | {"image_size": 16, "patch_size": 4},
    "image_token_id": IMAGE,
    "pad_token_id": 256,
}
_GEMMA4 = {
    "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "pooling_kernel_size": 3},
    "image_token_id": IMAGE,
    "video_token_id": 267,
    "audio_token_id": 266,
}
_GEMMA4_TEXT = tiny.FAMILIES["gemma4"][1] | {"pad_token_id": 256, "initializer_range": 0.02}
CONFIGS = {
    "smolvlm": ("smolvlm", _SMOL),
    "idefics3": ("idefics3", _SMOL),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        {
            "text_config": _TEXT | {"rope_parameters": _MROPE},
            "vision_config": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
            **_QWEN_TOKENS,
        },
    ),
    "qwen3_vl": (
        "qwen3_vl",
        {
            "text_config": _TEXT | {"rope_parameters": _MROPE, "num_hidden_layers": 3},
            "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
            **_QWEN_TOKENS,
        },
    ),
    "qwen3_5": (
        "qwen3_5",
        {
            "text_config": tiny.FAMILIES["qwen3_5"][1]
            | {"head_dim": 16, "rope_parameters": _MROPE | {"partial_rotary_factor": 1.0}},
            "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16},
            **_QWEN_TOKENS,
        },
    ),
    "gemma3": (
        "gemma3",
        tiny.CONFIGS["gemma3_vision"][1]
        | {"vision_config": _TOWER | {"image_size": 24, "patch_size": 4}, "mm_tokens_per_image": 9},
    ),
    "gemma4": ("gemma4", _GEMMA4 | {"text_config": _GEMMA4_TEXT | {"use_bidirectional_attention": "vision"}}),
    "gemma4, causal": ("gemma4", _GEMMA4 | {"text_config": _GEMMA4_TEXT}),
    "mistral3": (
        "mistral3",
        {
            "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _TOWER | {"model_type": "pixtral", "image_size": 32, "patch_size": 4, "head_dim": 16},
            "image_token_index": IMAGE,
        },
    ),
}


def model(name):
    kind, settings = CONFIGS[name]
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        built = transformers.AutoModelForImageTextToText.from_config(config)
        for path, parameter in built.named_parameters():
            if "mm_input_projection" in path:  # it starts as zeros
                parameter.data.normal_(std=0.3)
    return built.eval()


def photo(seed):
    height, width = [(24, 40), (32, 16), (16, 16)][seed % 3]
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def processed(name, photos_by_row):
    """The image processor's output, and for each photo the ids that the whole processor would write for it."""
    kind, photos = CONFIGS[name][0], [one for photos in photos_by_row for one in photos]
    if kind in ("smolvlm", "idefics3"):
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        processor = transformers.SmolVLMImageProcessorPil(**sizes)
        inputs = processor([row for row in photos_by_row if row], return_tensors="pt")
        tiles = [processor([[one]], return_tensors="pt").pixel_values.shape[1] for one in photos]
        return dict(inputs), [[START, *[IMAGE] * 4] * count + [END] for count in tiles]
    if kind.startswith("qwen"):
        sizes = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 4096}}
        inputs = transformers.Qwen2VLImageProcessorPil(**sizes)(photos, return_tensors="pt")
        counts = (inputs.image_grid_thw.prod(-1) // 4).tolist()
    elif kind == "gemma3":
        inputs = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})(photos, return_tensors="pt")
        inputs, counts = {"pixel_values": inputs.pixel_values}, [9] * len(photos)
    elif kind == "gemma4":
        inputs = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)(photos, return_tensors="pt")
        counts = [int(count) for count in inputs.pop("num_soft_tokens_per_image")]
    else:
        sizes = {"size": {"longest_edge": 32}, "patch_size": {"height": 8, "width": 8}}
        inputs = transformers.PixtralImageProcessorPil(**sizes)(photos, return_tensors="pt")
        grids = (torch.as_tensor(inputs["image_sizes"]) // 8).tolist()
        return dict(inputs), [([IMAGE] * width + [BREAK]) * height for height, width in grids]
    return dict(inputs), [[START, *[IMAGE] * count, END] for count in counts]


def batch(name, rows):
    """A row is (photos, question, answer), each by its seeds."""
    photos = [[photo(seed) for seed in row[0]] for row in rows]
    inputs, written = processed(name, photos) if any(photos) else ({}, [])
    written, pairs = iter(written), []
    for seeds, question, answer in rows:
        prompt = [1, 2, 3, *(token for _ in seeds for token in next(written)), *_text(question, 5)]
        ids = torch.tensor(prompt + _text(answer, 4 + answer))
        pairs.append((ids, ids.masked_fill(torch.arange(len(ids)) < len(prompt), -100)))
    inputs |= tiny.padded(pairs)
    kinds = {"gemma3": "token_type_ids"}.get(
        name, "mm_token_type_ids" if name[:5] in ("qwen2", "qwen3", "gemma") else None
    )
    return inputs | ({kinds: (inputs["input_ids"] == IMAGE).long()} if kinds else {})


def _text(seed, length):
    return np.random.default_rng(seed).integers(4, 250, length).tolist()


def log_likelihood(stock, name, row):
    """Of one row alone, through the model's own code. Returns it with the number of its tokens."""
    inputs = batch(name, [row])
    labels = inputs.pop("labels")[0, 1:]
    logits = stock(**inputs, use_cache=False).logits[0, :-1].float()
    return -F.cross_entropy(logits, labels, reduction="sum"), int((labels != -100).sum())


def mean_loss(stock, name, rows):
    sums, counts = zip(*(log_likelihood(stock, name, row) for row in rows), strict=True)
    return -sum(sums) / sum(counts)
