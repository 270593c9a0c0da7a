import importlib.util
from pathlib import Path

import pytest

from lightning_lora._system.spelling import spelled_as
from lightning_lora.cli._spelling import Flags
from tests.data.samples import make_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return make_tokenizer()


@pytest.fixture(scope="session")
def shipped():
    """The text of one of trl's chat templates, by name."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return lambda name: (folder / f"{name}.jinja").read_text(encoding="utf-8")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A token cache of this test's own."""
    monkeypatch.setenv("LIGHTNING_LORA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def _advice_as_flags():
    """tests/api has Python's spelling."""
    with spelled_as(Flags("fit")):
        yield
