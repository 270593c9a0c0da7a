"""`class_path` and `init_args` for the module and the data module.

LightningCLI's own mode for subclasses would rename every flag to `--model.init_args.x`, and in config.yaml too. Here
the class is found first. The parser then gets that class's flags under the usual names, whichever form was written.
"""

import atexit
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from lightning_lora._system.imports import import_object
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import UserError
from lightning_lora.module import LoRAModule

_BASES = {"model": LoRAModule, "data": InstructionDataModule}
_CLASS_PATH = re.compile(r"([^\W\d]\w*\.)*[^\W\d]\w*")
_FLAG = re.compile(r"--(model|data)(\.class_path)?(?:=(.*))?", re.DOTALL)


def find_classes(args: list[str]) -> tuple[dict[str, str], dict[str, Any]]:
    """By section, the last `class_path` that the arguments or their configs give, and its class. Ours have none."""
    paths: dict[str, str] = {}
    flat_arguments(args, paths)
    classes = {section: _import(section, path) for section, path in paths.items()}
    classes = {section: found for section, found in classes.items() if found is not _BASES[section]}
    return {section: paths[section] for section in classes}, classes


def flat_arguments(args: list[str], paths: dict[str, str] | None = None) -> list[str]:
    """Without `class_path` and `init_args`. The class paths go into `paths`."""
    flat, rest, paths = [], iter(args), {} if paths is None else paths
    for arg in rest:
        if match := _FLAG.fullmatch(arg):
            value = match[3] if match[3] is not None else next(rest, "")
            flat += _flat_section(match[1], value, paths, is_class=bool(match[2]))
            continue
        if flat[-1:] in (["--config"], ["-c"]) and (file := Path(arg)).is_file():
            flat_config(read_config(file), file.parent, paths)
        flat.append(re.sub(r"^--(model|data)\.init_args\b", r"--\1", arg))
    return flat


def flat_config(text: str, folder: Path, paths: dict[str, str] | None = None) -> str:
    """The same for a config's text. A section that is in a file of its own is looked for in `folder`."""
    root, changed = _compose(text), False
    for index, (key, section) in _sections(root):
        if isinstance(section, yaml.ScalarNode) and os.path.isfile(folder / section.value):
            section = _compose(read_config(folder / section.value))
        elif isinstance(section, yaml.ScalarNode) and _is_class_path(section.value):
            section = _mapping([(_text("class_path"), section)])
        parts = {name.value: value for name, value in section.value} if isinstance(section, yaml.MappingNode) else {}
        if root is None or section is None or not parts.keys() & {"class_path", "init_args"}:
            continue
        if "class_path" in parts and paths is not None:
            paths[key.value] = str(parts["class_path"].value)
        arguments = [pair for pair in section.value if pair[0].value not in ("class_path", "init_args")]
        arguments += parts["init_args"].value if isinstance(parts.get("init_args"), yaml.MappingNode) else []
        root.value[index], changed = (key, _mapping(arguments)), True
    return yaml.serialize(root, allow_unicode=True) if root is not None and changed else text


def nested_config(text: str, paths: Mapping[str, str]) -> str:
    """The inverse of `flat_config`."""
    if not paths or (root := _compose(text)) is None:
        return text
    present = {key.value for _, (key, _) in _sections(root)}
    root.value += [(_text(section), _mapping([])) for section in paths if section not in present]
    for index, (key, section) in _sections(root):
        if key.value in paths:
            parts = [(_text("class_path"), _text(paths[key.value])), (_text("init_args"), section)]
            root.value[index] = key, _mapping(parts)
    return yaml.serialize(root, allow_unicode=True)


def read_config(file: Path) -> str:
    try:
        content = file.read_bytes()
        return content.decode(json.detect_encoding(content))  # the UTF forms, which YAML shares with JSON
    except UnicodeError as error:
        raise UserError(f"The config {file} must be UTF-8 or UTF-16: {error}.") from error


def temporary_config(content: bytes) -> Path:
    with tempfile.NamedTemporaryFile(suffix=".yaml", delete=False) as file:
        file.write(content)
    atexit.register(os.unlink, file.name)
    return Path(file.name)


def _flat_section(section: str, value: str, paths: dict[str, str], *, is_class: bool) -> list[str]:
    """`--model VALUE`, where the value is a class, a file or YAML."""
    if is_class or _is_class_path(value):
        paths[section] = value
        return []
    node = _compose(read_config(Path(value)) if os.path.isfile(value) else value)
    text = "" if node is None else yaml.serialize(_mapping([(_text(section), node)]), allow_unicode=True)
    flat = flat_config(text, Path(), paths)
    return [f"--{section}", value] if flat == text else ["--config", str(temporary_config(flat.encode()))]


def _is_class_path(text: str) -> bool:
    is_file = text.endswith((".yaml", ".yml", ".json")) or os.path.isfile(text)
    return bool(_CLASS_PATH.fullmatch(text)) and not is_file and text != "null"


def _import(section: str, path: str) -> type:
    base = _BASES[section]
    if path == base.__name__:
        return base
    if "." not in path or not _CLASS_PATH.fullmatch(path):
        way_out = "--model.base" if section == "model" else "--data.train"
        raise UserError(
            f"--{section} takes a class as module.Class, or a YAML file, not {path!r}. Did you mean {way_out}?"
        )
    found = import_object(path, f"the {section} class")
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"The {section} class {path} must be a subclass of {base.__name__}.")
    return found


def _compose(text: str) -> yaml.Node | None:
    """Nodes keep each value as it was spelled. Where the text is no YAML, the parser will say so."""
    try:
        return yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:
        return None


def _sections(root: yaml.Node | None) -> Iterator[tuple[int, tuple[yaml.Node, yaml.Node | None]]]:
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    return ((index, pair) for index, pair in enumerate(pairs) if str(pair[0].value) in _BASES)


def _text(text: str) -> yaml.Node:
    return yaml.ScalarNode("tag:yaml.org,2002:str", text)


def _mapping(pairs: list[tuple[yaml.Node, Any]]) -> yaml.Node:
    return yaml.MappingNode("tag:yaml.org,2002:map", pairs, flow_style=False)
