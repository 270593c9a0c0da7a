"""Keeping paths, names and prompt templates as they were typed.

jsonargparse reads every value as YAML, where `1e3` is a number and `a: b.jsonl` a mapping. Such a
value is swapped for a placeholder before parsing, and restored afterwards.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence

import yaml

_LIST_KEYS = ("data.train", "data.val", "data.test", "samples.prompts")
_COLUMNS_KEY = "data.columns"  # its texts may be nested
_TIME_KEY = "trainer.val_check_interval"  # YAML reads 10:00:00:00 as a number in base 60
OUTPUT_KEYS = ("out", "export.dirpath", "profile.dirpath", "trainer.default_root_dir")
SOURCE_KEYS = (
    "ckpt_path",
    "model.base",
    "model.adapter",
    "model.teacher",
    "model.tokenizer",
    "data.tokenizer",
    "task.data",
)
TEXT_KEYS = (
    *_LIST_KEYS,
    _TIME_KEY,
    *OUTPUT_KEYS,
    *SOURCE_KEYS,
    "model.base_path",
    "model.revision",
    "data.system",
    _COLUMNS_KEY,
)
_ENTRY_TEXTS = ("path", "name", "system", "columns")  # of a mapping in a list of data
_PLACEHOLDER = re.compile(r"verbatim-(\d+)-text")


class Placeholders:
    def __init__(self) -> None:
        self._texts: list[str] = []

    def hide(self, key: str, value: object) -> object:
        if isinstance(value, list):
            return [self.hide(key, item) for item in value]
        if isinstance(value, dict):
            return {name: self.hide(key, item) for name, item in value.items()}
        return self._hide_text(key, value) if isinstance(value, str) else value

    def hide_in_arguments(self, args: Sequence[str]) -> list[str]:
        hidden = list(args)
        for index, arg in enumerate(args):
            flag, equals, value = arg.partition("=")
            key = flag.removeprefix("--").removesuffix("+")
            if not flag.startswith("--") or not (key in (*TEXT_KEYS, "data") or key.startswith(f"{_COLUMNS_KEY}.")):
                continue
            if equals:
                hidden[index] = f"{flag}={self._hide_argument(key, value)}"
            elif index + 1 < len(args) and not args[index + 1].startswith("--"):
                hidden[index + 1] = self._hide_argument(key, args[index + 1])
        return hidden

    def hide_in_yaml(self, text: str, root_key: str = "") -> str:
        try:
            root = yaml.compose(text, yaml.SafeLoader)
        except yaml.YAMLError:  # the parser will say what is wrong
            return text
        nodes = {node.start_mark.index: (key, node) for key, node in _text_values(root, root_key)}  # aliases repeat
        for _, (key, node) in sorted(nodes.items(), reverse=True):
            start, end = node.start_mark.index, node.end_mark.index
            is_simple = not text[start:end].startswith(("&", "!"))
            if is_simple and not node.tag.endswith(":null") and _is_misread(key, node.value):
                text = text[:start] + self._hide_text(key, node.value) + "\n" * (node.style in ("|", ">")) + text[end:]
        return text

    def restore(self, value: object) -> object:
        if isinstance(value, list):
            return [self.restore(item) for item in value]
        if isinstance(value, dict):
            return {name: self.restore(item) for name, item in value.items()}
        match = _PLACEHOLDER.fullmatch(value) if isinstance(value, str) and self._texts else None
        return self._texts[int(match[1])] if match else value

    def restore_quoted(self, text: str) -> str:
        """For dumped YAML, and for error messages."""
        return _PLACEHOLDER.sub(lambda match: json.dumps(self.restore(match[0]), ensure_ascii=False), text)

    def _hide_argument(self, key: str, text: str) -> str:
        if key in ("data", _COLUMNS_KEY):  # a mapping, or the name of a file that holds one
            return text if os.path.lexists(text) else self.hide_in_yaml(text, key)
        if key.startswith(_COLUMNS_KEY) and text.startswith(("[", "{")):
            return self.hide_in_yaml(text, _COLUMNS_KEY)
        is_yaml = text.startswith("{") or (text.startswith("[") and key in _LIST_KEYS)
        if is_yaml and not os.path.lexists(text):
            return self.hide_in_yaml(text, key)
        return text if text == "null" else self._hide_text(key, text)

    def _hide_text(self, key: str, text: str) -> str:
        if not _is_misread(key, text):
            return text
        if text not in self._texts:
            self._texts.append(text)
        return f"verbatim-{self._texts.index(text)}-text"


def _text_values(node: yaml.Node | None, key: str) -> Iterator[tuple[str, yaml.ScalarNode]]:
    """The values of TEXT_KEYS, in the text's order."""
    if isinstance(node, yaml.ScalarNode) and key in TEXT_KEYS:
        yield key, node
    elif isinstance(node, yaml.SequenceNode) and key in (*_LIST_KEYS, _COLUMNS_KEY):
        for item in node.value:
            yield from _text_values(item, key)
    elif isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            if value.start_mark.index < name.end_mark.index:  # an alias of an earlier value
                continue
            if key == _COLUMNS_KEY or (key in _LIST_KEYS and name.value in _ENTRY_TEXTS):
                yield from _text_values(value, _COLUMNS_KEY)
            elif key in ("", *(known.partition(".")[0] for known in TEXT_KEYS)):
                yield from _text_values(value, f"{key}.{name.value}".lstrip(".").removesuffix("+"))


def _is_misread(key: str, text: str) -> bool:
    if not text or (key == _TIME_KEY and text.count(":") != 3):
        return False
    try:  # unlike PyYAML, jsonargparse reads 1e3 as a number
        return yaml.safe_load(text) != text or bool(re.fullmatch(r"[-+\d._]+[eE][-+]?\d+", text))
    except (yaml.YAMLError, ValueError):
        return True
