"""Folders of tiny vision-language models with their processors, and stock transformers as the judge of a chat."""

import copy
import json
from unittest import mock

import torch
import transformers
from PIL import Image

from tests import tiny
from tests.images import models

_QWEN = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 4096}}
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_SMOL = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 16}}
_PIXTRAL = {"size": {"longest_edge": 32}, "patch_size": {"height": 4, "width": 4}}
_GEMMA = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_AUDIO = {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
# The placeholder first among its special tokens, what the template writes, and the settings of both processors.
FAMILIES = {
    "smolvlm": (_SMOL_TOKENS, "<image>", "SmolVLM", _SMOL, {"image_seq_len": 4}),
    "idefics3": (_SMOL_TOKENS, "<image>", "Idefics3", _SMOL, {"image_seq_len": 4}),
    **{
        name: (_QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>", "Qwen2VL", _QWEN, {})
        for name in ("qwen2_5_vl", "qwen3_vl", "qwen3_5")
    },
    "gemma3": (_GEMMA, "<boi>", "Gemma3", {"size": {"height": 24, "width": 24}}, {"image_seq_length": 9}),
    "gemma4": (_GEMMA | _AUDIO, "<soft>", "Gemma4", {"patch_size": 4, "max_soft_tokens": 70}, {}),
    "mistral3": (
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
        "Pixtral",
        _PIXTRAL,
        {"patch_size": 4, "spatial_merge_size": 2},
    ),
}
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ '\\n' }}{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '\\n' }}{% endif %}"
)


def save(name, folder):
    special, written, kind, resizing, settings = FAMILIES[name]
    tokenizer = tiny.tokenizer()
    tokens = list(special.values()) if isinstance(special, dict) else special
    tokenizer.add_tokens([*tokens, "\n\n\n"], special_tokens=True)  # Gemma 3's line breaks join those before them
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", written)
    tokenizer.save_pretrained(folder)
    if isinstance(special, dict):
        file = folder / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"extra_special_tokens": special}))
    model = models.model(name)
    model.config.image_token_id = tokenizer.convert_tokens_to_ids(tokens[0])
    model.save_pretrained(folder)
    getattr(transformers, f"{kind}ImageProcessorPil")(**copy.deepcopy(resizing)).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(settings))
    return folder


def processor(folder, model):
    """The stock one with the files of `folder`. Its video part cannot be imported beside the CPU's torch."""
    stock = transformers.PROCESSOR_MAPPING[type(model.config)]
    parts = {"tokenizer": transformers.AutoTokenizer.from_pretrained(folder)}
    parts["image_processor"] = transformers.AutoImageProcessor.from_pretrained(folder)
    with (
        mock.patch.object(stock, "check_argument_for_proper_class"),
        mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
    ):
        return stock(
            **{name: parts.get(name) for name in stock.get_attributes()},
            **json.loads((folder / "processor_config.json").read_text()),
        )


def inputs(processor, paths, question, answer=None):
    chat = [{"role": "user", "content": [*({"type": "image"} for _ in paths), {"type": "text", "text": question}]}]
    chat += [] if answer is None else [{"role": "assistant", "content": [{"type": "text", "text": answer}]}]
    text = processor.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=answer is None)
    images = [[Image.open(path) for path in paths]] if paths else None
    return processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")


def mean_loss(model, processor, rows):
    losses = []
    for row in rows:
        whole = inputs(processor, row["images"], row["prompt"], row["completion"])
        start = inputs(processor, row["images"], row["prompt"]).input_ids.shape[1]
        logits = model(**whole, use_cache=False).logits[0, start - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, whole.input_ids[0, start:], reduction="none"))
    return torch.cat(losses).mean()


def answer(model, processor, row, tokens):
    asked = inputs(processor, row["images"], row["prompt"])
    output = model.generate(**asked, max_new_tokens=tokens, do_sample=False, eos_token_id=256, pad_token_id=256)
    return processor.tokenizer.decode(output[0, asked.input_ids.shape[1] :]).removesuffix("<|end|>")


def rows(folder):
    """With one image, the same, another of its size, two, and none."""
    paths = [str(folder / f"{seed}.png") for seed in range(4)]
    for seed, path in enumerate(paths):
        models.photo(seed).save(path)
    shown = [paths[:1], paths[:1], paths[3:], paths[1:3], []]
    questions = ["What is it?", "What is that?", "What is it?", "Compare.", "Hello"]
    return [
        {"images": images, "prompt": question, "completion": f"answer {number}"}
        for number, (images, question) in enumerate(zip(shown, questions, strict=True))
    ]
