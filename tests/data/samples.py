"""Tokenizers and rows for the tests of data. The sample text is model-written."""

import json
import re
from itertools import groupby
from pathlib import Path

import tokenizers
import transformers

from lightning_lora.data import InstructionDataModule

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "Next high water.",
            "parameters": {
                "type": "object",
                "properties": {"port": {"type": "string", "description": "Where."}},
                "required": ["port"],
            },
        },
    }
]


def make_tokenizer(template=CHATML, *, adds_bos=False, rstrip=False):
    """Byte-level BPE whose few merges cross the edges of turns. Each tag in the template is a special token."""
    merges = [("Ċ", "Ċ"), ("Ġ", "Ġ"), ("Ġ", "A"), ("t", "h"), ("th", "e")]
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tags = re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|</?(?:\w+_of_\w+|s|assistant)>|\[/?INST\]", template or "")
    backend.add_special_tokens(
        [tokenizers.AddedToken(tag, rstrip=rstrip, special=True) for tag in ["<bos>", "<eos>", *sorted(set(tags))]]
    )
    bos = [("<bos>", backend.token_to_id("<bos>"))]
    processors = [tokenizers.processors.ByteLevel(trim_offsets=True)]
    processors += [tokenizers.processors.TemplateProcessing(single="<bos> $A", special_tokens=bos)] if adds_bos else []
    backend.post_processor = tokenizers.processors.Sequence(processors)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", pad_token="<eos>", chat_template=template
    )


def turns(*texts, system=None):
    """A user and the assistant in turn."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def call(arguments, content="", id="call_1"):
    function = {"name": "tide", "arguments": arguments}
    return {
        "role": "assistant",
        "content": content,
        "tool_calls": [{"id": id, "type": "function", "function": function}],
    }


def pairs(count):
    return [{"prompt": f"Question {index}?", "completion": f"Answer {index}."} for index in range(count)]


def write_jsonl(path: Path, rows) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def prepared(train, tokenizer, **arguments):
    data = InstructionDataModule(train, tokenizer=tokenizer, **{"val_fraction": 0, **arguments})
    data.setup()
    return data


def examples(data, side="train"):
    loader = data.train_dataloader() if side == "train" else data.val_dataloader()
    return [tuple(array.tolist() for array in loader.dataset[index]) for index in range(len(loader.dataset))]


def learned(data, tokenizer):
    """For each example, the stretches of text that have loss."""
    return [
        [tokenizer.decode(list(run)) for has_loss, run in groupby(labels, lambda label: label != -100) if has_loss]
        for _, labels in examples(data)
    ]


def own_ids(tokenizer, messages, **arguments):
    return tokenizer.apply_chat_template(messages, return_dict=False, **arguments)
