"""Keeping paths and names as they were typed. The parser reads every value as YAML, where `1e3` is a number and
`a: b.jsonl` a mapping. So such a value goes through it as a placeholder."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

_LISTS = ("data.train", "data.val", "samples.prompts")
_TIME = "trainer.val_check_interval"  # as in 10:00:00:00, which YAML takes for a number in base 60
KEYS: tuple[str, ...] = (
    *_LISTS,
    _TIME,
    "out",
    "ckpt_path",
    "export.dirpath",
    "profile.dirpath",
    "trainer.default_root_dir",
)
KEYS += ("model.base", "model.base_path", "model.revision", "model.adapter", "model.teacher", "model.tokenizer")
KEYS += ("data.tokenizer",)
_PLACEHOLDER = re.compile(r"verbatim-(\d+)-text")


class Verbatim:
    def __init__(self) -> None:
        self._texts: list[str] = []

    def in_arguments(self, args: Sequence[str]) -> list[str]:
        hidden = list(args)
        for index, arg in enumerate(args):
            flag, joined, value = arg.partition("=")
            key = flag.removeprefix("--").removesuffix("+")
            if not flag.startswith("--") or key not in KEYS:
                continue
            if joined:
                hidden[index] = f"{flag}={self._typed(key, value)}"
            elif index + 1 < len(args) and not args[index + 1].startswith("--"):
                hidden[index + 1] = self._typed(key, args[index + 1])
        return hidden

    def in_yaml(self, text: str, prefix: str = "") -> str:
        try:
            root = yaml.compose(text, yaml.SafeLoader)
        except yaml.YAMLError:  # the parser will say what is wrong
            return text
        for key, node in reversed(list(_scalars(root, prefix))):
            start, end = node.start_mark.index, node.end_mark.index
            is_simple = node.style in (None, "'", '"') and not text[start:end].startswith(("&", "!"))
            if is_simple and not node.tag.endswith(":null") and (hidden := self.hide(key, node.value)) != node.value:
                text = text[:start] + hidden + text[end:]
        return text

    def hide(self, key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self.hide(key, item) for item in value]
        if not isinstance(value, str) or not _is_misread(value) or (key == _TIME and value.count(":") != 3):
            return value
        if value not in self._texts:
            self._texts.append(value)
        return f"verbatim-{self._texts.index(value)}-text"

    def reveal(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.reveal(item) for item in value]
        match = _PLACEHOLDER.fullmatch(value) if isinstance(value, str) and self._texts else None
        return self._texts[int(match[1])] if match else value

    def quoted_in(self, text: str) -> str:
        """For YAML that was dumped with placeholders, and for messages."""
        return _PLACEHOLDER.sub(lambda match: json.dumps(self.reveal(match[0]), ensure_ascii=False), text)

    def _typed(self, key: str, text: str) -> str:
        if text in ("", "null"):
            return text
        if text.startswith(("[", "{")) and not os.path.lexists(text) and (key in _LISTS or text[0] == "{"):
            return self.in_yaml(text, key)
        return self.hide(key, text)


def _scalars(node: yaml.Node | None, key: str) -> Iterator[tuple[str, yaml.ScalarNode]]:
    """The values of KEYS, in the order of the text."""
    if isinstance(node, yaml.ScalarNode) and key in KEYS:
        yield key, node
    elif isinstance(node, yaml.SequenceNode) and key in _LISTS:
        yield from ((key, item) for item in node.value if isinstance(item, yaml.ScalarNode))
    elif isinstance(node, yaml.MappingNode) and key in ("", *(name.partition(".")[0] for name in KEYS)):
        for name, value in node.value:
            if value.start_mark.index >= name.end_mark.index:  # and not an alias of an earlier value
                yield from _scalars(value, f"{key}.{name.value}".lstrip(".").removesuffix("+"))


def _is_misread(text: str) -> bool:
    try:
        return bool(text) and (yaml.safe_load(text) != text or bool(re.fullmatch(r"[-+\d._]+[eE][-+]?\d+", text)))
    except (yaml.YAMLError, ValueError):
        return True
