"""A path, a name or a prompt reaches the run as it was typed, and comes back from config.yaml the same."""

import json
from unittest.mock import ANY

import pytest
import yaml

from lightning_lora._runs.config_file import config_text
from lightning_lora.cli._config import RunCLI
from lightning_lora.cli._given import Given

TEXTS = [
    "# Rules",
    "~",
    "---",
    "Null",
    "1e3",
    "no",
    "a: b",
    "To: {name}",
    "- a",
    "10:30",
    "東京 #1",
    "'q'",
    "*x",
]
SETTINGS = {
    "data.system": lambda text: text,
    "data.train": lambda text: text,
    "data.val": lambda text: [text, {"path": text, "system": text, "columns": {"prompt": text}}],
    "data.columns": lambda text: {"prompt": text, "response": {"field": text}},
    "samples.prompts": lambda text: [text],
    "model.base": lambda text: text,
    "model.adapter": lambda text: text,
    "model.teacher": lambda text: text,
    "export.dirpath": lambda text: text,
}


def parsed(*args):
    settings = RunCLI("fit", Given.read(list(args))).settings()
    sections = {"model": settings.model, "data": settings.data, **settings.callbacks}
    return {key: sections[key.split(".")[0]][key.split(".")[1]] for key in SETTINGS}, settings.config


@pytest.mark.parametrize("text", TEXTS)
def test_as_flags_and_from_the_stored_config(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = {key: make(text) for key, make in SETTINGS.items()}
    flags = [f"--{key}={value if value == text else json.dumps(value)}" for key, value in expected.items()]
    found, config = parsed(*flags)
    assert found == expected
    (tmp_path / "config.yaml").write_text(config_text(config), encoding="utf-8")
    assert yaml.safe_load(config_text(config))["data"]["val"] == expected["data.val"]
    assert parsed("--config", "config.yaml")[0] == expected | {"export.dirpath": ANY}
    assert parsed(f"--data.columns.prompt={text}")[0]["data.columns"] == {"prompt": text}
