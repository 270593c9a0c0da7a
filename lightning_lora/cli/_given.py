"""The arguments and config files of a run, put into the one form that the parser takes.

Paths, names and templates stay as they were typed, where YAML would read `1e3` as a number. A subclass's arguments go
by their usual names: LightningCLI's own mode for subclasses would rename every flag to `--model.init_args.x`.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from lightning_lora._system.files import is_url, local_copy
from lightning_lora.errors import UserError

_Pairs = list[tuple[yaml.Node, yaml.Node]]

_LISTS = ("data.train", "data.val", "data.test", "samples.prompts")
_COLUMNS = "data.columns"
_TIME = "trainer.val_check_interval"  # YAML reads 10:00:00:00 as a number in base 60
_TEXTS = {
    *("out", "ckpt_path", "export.dirpath", "profile.dirpath", "trainer.default_root_dir", "task.data"),
    *(f"model.{name}" for name in ("base", "base_path", "revision", "adapter", "teacher", "tokenizer")),
    *("data.tokenizer", "data.system"),
}
_ENTRY_TEXTS = ("path", "name", "system", "columns")  # of a mapping in a list of data
_WITH_CLASSES = ("model", "data")
SECTIONS = (*_WITH_CLASSES, "trainer", "schedule", "loss_scaling", "profile", "export", "checkpoint", "samples", "task")
_CLASS_PATH = re.compile(r"([^\W\d]\w*\.)*[^\W\d]\w*")
_STRING, _MAP = "tag:yaml.org,2002:str", "tag:yaml.org,2002:map"


@dataclass
class Given:
    args: list[str] = field(default_factory=list)  # each config is in there as its text
    class_paths: dict[str, str] = field(default_factory=dict)  # by section
    values: dict[str, str | None] = field(default_factory=dict)  # each setting's last, where that is a single word
    texts: set[str] = field(default_factory=set)  # the values that the parser must not read as YAML
    grid: list[str] | None = None  # the words after each --grid, which the parser does not get
    has_merges: bool = False  # whether a config has YAML's `<<`, whose settings are not among the `values`

    @classmethod
    def read(cls, args: list[str], *, with_grid: bool = False) -> "Given":
        given = cls()
        if with_grid:
            given.grid, args = _split_grid(args)
        for flag, value in _flags(args):
            given._add_flag(flag, value)
        return given

    def __add__(self, later: "Given") -> "Given":
        return Given(
            args=self.args + later.args,
            class_paths=self.class_paths | later.class_paths,
            values=self.values | later.values,
            texts=self.texts | later.texts,
            grid=later.grid,
            has_merges=self.has_merges or later.has_merges,
        )

    def _add_flag(self, flag: str, value: str | None) -> None:
        key = re.sub(r"^(model|data)\.init_args\b", r"\1", flag.removeprefix("--"))
        section, _, name = key.partition(".")
        if value is None:
            self.args.append(flag)
            self.values |= {key: None} if flag.startswith("--") else {}
        elif key in ("config", "-c"):
            self._add_config(value)
        elif section in _WITH_CLASSES and name == "class_path":
            self.class_paths[section] = value
        elif key in SECTIONS:
            node = _text(value) if os.path.isfile(value) else _compose(value, f"The value of --{key}")
            self._add_settings([(_text(key), node or _text(value))], Path())
        else:
            self.values[key.removesuffix("+")] = value
            self.args.append(f"--{key}={self._as_typed(key.removesuffix('+'), value)}")

    def _as_typed(self, key: str, text: str) -> str:
        if (node := _structure(key, text)) is not None:
            return yaml.serialize(_verbatim(key if key in _LISTS else _COLUMNS, node))
        if key in (*_TEXTS, *_LISTS) or key.startswith(f"{_COLUMNS}."):
            self.texts.add(text)
        return text

    def _add_config(self, name: str) -> None:
        """A file, a URL, a pipe, or the config's own text."""
        file = local_copy(name) if is_url(name) else Path(name)
        if not os.path.exists(file):
            if not name.lstrip().startswith("{") and ": " not in name:
                raise UserError(f"There is no config {name}.")
            root = _compose(name, "The config")
        else:
            root = _read(file)
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"The config {name} {'is empty' if root is None else 'must map settings to values'}.")
        self._add_settings(root.value, file.parent)

    def _add_settings(self, settings: _Pairs, folder: Path) -> None:
        kept = []
        for key, node in settings:
            if key.value not in SECTIONS:
                kept.append(self._setting("", key, node))
            elif arguments := self._arguments(key.value, node, folder):
                pairs = [self._setting(f"{key.value}.", name, value) for name, value in arguments]
                kept.append((key, yaml.MappingNode(_MAP, pairs)))
        if kept:
            self.args += ["--config", yaml.serialize(yaml.MappingNode(_MAP, kept))]

    def _setting(self, prefix: str, name: yaml.Node, node: yaml.Node) -> tuple[yaml.Node, yaml.Node]:
        key = f"{prefix}{name.value}".removesuffix("+")
        self.has_merges |= name.value == "<<"
        if name.value != "<<":
            self.values[key] = node.value if isinstance(node, yaml.ScalarNode) and not _is_null(node) else None
        if key in (*_TEXTS, *_LISTS) and (text := self.values[key]) is not None:
            self.texts.add(text)
        return name, _verbatim(key, node)

    def _arguments(self, section: str, node: yaml.Node | None, folder: Path) -> _Pairs:
        """A section may also be the name of a file beside its config, or of a class."""
        if isinstance(node, yaml.ScalarNode) and os.path.isfile(folder / node.value):
            node = _read(folder / node.value)
        if node is None or _is_null(node):
            return []
        if isinstance(node, yaml.ScalarNode) and section in _WITH_CLASSES:
            if node.value.endswith((".yaml", ".yml", ".json")):
                raise UserError(f"There is no config {node.value}.")
            self.class_paths[section] = node.value
            return []
        if not isinstance(node, yaml.MappingNode):
            raise UserError(f"{section} must map settings to values, or name a YAML file that does.")
        if section not in _WITH_CLASSES:
            return list(node.value)
        arguments: _Pairs = []
        for name, value in node.value:
            if name.value == "class_path":
                self.class_paths[section] = str(value.value)
            elif name.value == "init_args":
                arguments += value.value if isinstance(value, yaml.MappingNode) else []
            else:
                arguments.append((name, value))
        return arguments


def is_class_path(text: str) -> bool:
    return "." in text and bool(_CLASS_PATH.fullmatch(text))


def _split_grid(args: list[str]) -> tuple[list[str] | None, list[str]]:
    """The words after each --grid, if there is one, and all the others."""
    words, others, is_grid = [], [], False
    for arg in args:
        flag, _, value = arg.partition("=")
        if arg.startswith("--"):
            is_grid = flag == "--grid"
        if not is_grid:
            others.append(arg)
        elif word := value if flag == "--grid" else arg:
            words.append(word)
    return None if others == args else words, others


def _flags(args: list[str]) -> Iterator[tuple[str, str | None]]:
    """Each with its value. Any other word comes alone."""
    rest = list(reversed(args))
    while rest:
        word = rest.pop()
        flag, equals, value = word.partition("=")
        if not (word.startswith("--") or word == "-c"):
            yield word, None
        elif equals:
            yield flag, value
        else:
            has_value = rest and not (rest[-1].startswith("--") or rest[-1] == "-c")
            yield flag, rest.pop() if has_value else None


def _structure(key: str, text: str) -> yaml.Node | None:
    """The list or the mapping that a flag's value spells, where that may hold texts."""
    if key == _COLUMNS and os.path.isfile(text):
        return _read(Path(text))
    may_nest = key in _LISTS or key.startswith(f"{_COLUMNS}.")
    if key != _COLUMNS and not (may_nest and text.startswith(("[", "{")) and not os.path.lexists(text)):
        return None
    try:
        return yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:  # as for the template "{a}: {b}"
        return None


def _verbatim(key: str, node: yaml.Node) -> yaml.Node:
    """A copy, since an alias may share the node with a number."""
    if isinstance(node, yaml.ScalarNode):
        is_text = key in (*_TEXTS, *_LISTS, _COLUMNS) or (key == _TIME and node.value.count(":") == 3)
        return _text(node.value) if is_text and not _is_null(node) else node
    if key not in (*_LISTS, _COLUMNS):
        return node
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_verbatim(key, item) for item in node.value], flow_style=True)
    pairs = [
        (name, _verbatim(_COLUMNS, value) if key == _COLUMNS or name.value in _ENTRY_TEXTS else value)
        for name, value in node.value
    ]
    return yaml.MappingNode(node.tag, pairs, flow_style=True)


def _read(file: Path) -> yaml.Node | None:
    try:
        content = file.read_bytes()
        text = content.decode(json.detect_encoding(content))  # the UTF forms, which YAML shares with JSON
    except UnicodeError as error:
        raise UserError(f"The config {file} must be UTF-8 or UTF-16: {error}.") from error
    except OSError as error:
        raise UserError(f"The config {file} cannot be read: {error.strerror}.") from error
    return _compose(text, f"The config {file}")


def _compose(text: str, place: str) -> yaml.Node | None:
    """Nodes keep each value as it was spelled."""
    try:
        return yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{place} is not YAML: {error}") from error


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _text(text: str) -> yaml.Node:
    return yaml.ScalarNode(_STRING, text, style='"')
