"""A run's config.yaml: every setting, by section, as the command line reads it."""

import hashlib
import json
from collections.abc import Mapping
from copy import deepcopy

import yaml

from lightning_lora._runs.folder import RunFolder
from lightning_lora._stored.migrate import config_digest_1
from lightning_lora._system.files import exists
from lightning_lora._system.types import Json
from lightning_lora.data._readers.entries import with_absolute_paths
from lightning_lora.errors import UserError

_OUTPUTS = ("out", "export.dirpath", "profile.dirpath", "trainer.default_root_dir")
_INPUTS = (
    "ckpt_path",
    "task.data",
    *(f"model.{name}" for name in ("base", "adapter", "teacher", "tokenizer")),
    *(f"data.{name}" for name in ("train", "val", "test", "tokenizer", "chat_template")),
)


def rewards_in(config: Json) -> str | None:
    """As `evaluate` takes them."""
    rewards = arguments_in(config, "model").get("rewards")
    return ",".join(map(str, rewards)) if isinstance(rewards, list) else rewards


def arguments_in(config: Json, section: str) -> Json:
    """Also where the section names a subclass. Changing them changes `config`."""
    found: Json = config.get(section) or {}
    return found["init_args"] or {} if "init_args" in found else found


def config_text(config: Json) -> str:
    """With absolute paths, so that the run resumes from any working directory."""
    config = deepcopy(config)
    for key in (*_OUTPUTS, *_INPUTS):
        section, _, name = key.rpartition(".")
        arguments = arguments_in(config, section) if section else config
        if given := arguments.get(name):
            arguments[name] = str(RunFolder(given).path) if key in _OUTPUTS else with_absolute_paths(given)
    return yaml.safe_dump(config, allow_unicode=True, sort_keys=False)


def read_config(folder: RunFolder) -> Json:
    """Empty if there is none."""
    if not exists(folder.config):
        return {}
    try:
        config = yaml.safe_load(folder.config.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{folder.config} is not as fit wrote it ({type(error).__name__}).") from error
    return config if isinstance(config, dict) else {}


def config_digest(config: Json) -> str:
    return hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode()).hexdigest()


def has_finished_with(folder: RunFolder, config: Json, defaults: Json) -> bool:
    """A setting that the stored config lacks counts as having its value in `defaults`."""
    summary, stored = folder.read_summary(), read_config(folder)
    if not summary.get("finished") or not stored:
        return False
    is_unedited = summary.get("config_sha256") in (config_digest(stored), config_digest_1(stored))
    return is_unedited and _comparable(stored, defaults) == _comparable(config, defaults)


def _comparable(config: Json, defaults: Json) -> Json:
    """Only the Trainer tells 1 from 1.0."""
    flat: Json = {}
    for key, value in config.items():
        if not isinstance(value, Mapping):
            flat[key] = value
            continue
        flat[f"{key}.class_path"] = value.get("class_path")
        for name, own in arguments_in(config, key).items():
            if repr(own) != repr(default := defaults.get(key, {}).get(name)) and (key == "trainer" or own != default):
                flat[f"{key}.{name}"] = [repr(own) if key == "trainer" else own]
    return {key: value for key, value in flat.items() if value is not None}
