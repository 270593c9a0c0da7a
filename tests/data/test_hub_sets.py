"""Data sets on the hub, through the real `datasets`."""

import sys

import datasets
import huggingface_hub
import pytest

from lightning_lora.errors import MissingFileError
from tests.data.samples import examples, pairs, prepared, write_jsonl
from tests.hub import MEMBER

ROWS = pairs(7)
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: train.jsonl}
  - {split: test, path: test.jsonl}
---
"""


@pytest.fixture
def publish(hub, tmp_path, monkeypatch):
    settings = {
        "HF_ENDPOINT": hub.url,
        "HF_DATASETS_CACHE": tmp_path / "cache",
        "DOWNLOADED_DATASETS_PATH": tmp_path / "cache" / "downloads",
        "HF_HUB_OFFLINE": False,
        "HF_UPDATE_DOWNLOAD_COUNTS": False,  # these two would call other hosts
        "USE_PARQUET_EXPORT": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(datasets.config, name, value)
    (folder := tmp_path / "set").mkdir()
    write_jsonl(folder / "train.jsonl", ROWS[:4])
    write_jsonl(folder / "test.jsonl", ROWS[4:])
    (folder / "README.md").write_text(CARD)
    huggingface_hub.HfFileSystem.clear_instance_cache()
    yield lambda access="public": hub.publish("datasets/owner/set", folder, access=access)
    huggingface_hub.HfFileSystem.clear_instance_cache()


def both_sides(tokenizer, train="owner/set", val="owner/set:main@test"):
    data = prepared(train, tokenizer, val=val)
    return examples(data), examples(data, "val")


@pytest.mark.parametrize("outage", ["offline", "down"])
def test_a_config_and_a_split_give_their_rows_online_and_then_offline(hub, publish, tokenizer, monkeypatch, outage):
    publish()
    passing = hub.fail("HEAD .*README", 503, times=1)
    expected = both_sides(tokenizer, ROWS[:4], ROWS[4:])
    assert both_sides(tokenizer) == expected and not passing.times
    hub.stop()
    for module in (datasets.config, huggingface_hub.constants):
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", outage == "offline")
    assert both_sides(tokenizer) == expected


def test_a_limit_streams_the_rows_that_it_draws_from(publish, tokenizer, tmp_path):
    publish()
    assert examples(prepared("owner/set", tokenizer, max_rows=3)) == examples(prepared(ROWS[:4], tokenizer, max_rows=3))
    assert not list((tmp_path / "cache").rglob("*.arrow"))


def test_test_data_comes_from_the_test_split(publish, tokenizer):
    publish()
    found, expected = (prepared(ROWS[:4], tokenizer, test=test).describe() for test in ("owner/set", ROWS[4:]))
    assert found["test_examples"] == expected["test_examples"] == 3


@pytest.mark.parametrize(("access", "message"), [("gated", "is a gated dataset"), ("private", "no such dataset")])
def test_a_closed_set_needs_a_token(publish, tokenizer, monkeypatch, access, message):
    publish(access)
    with pytest.raises(MissingFileError, match=f"{message}.*hf auth login"):
        prepared("owner/set", tokenizer)
    monkeypatch.setenv("HF_TOKEN", MEMBER)
    assert len(examples(prepared("owner/set", tokenizer))) == 4


def test_what_cannot_be_loaded_says_why(hub, publish, tokenizer, monkeypatch):
    publish()
    for name, message in {"owner/set@dev": 'Unknown split "dev"', "owner/other": "no such dataset"}.items():
        with pytest.raises(MissingFileError, match=message):
            prepared(name, tokenizer)
    hub.stop()
    with pytest.raises(MissingFileError, match=r"from the hub or its cache.*Couldn't reach"):
        prepared("owner/other", tokenizer)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(MissingFileError, match="pip install datasets"):
        prepared("owner/set", tokenizer)
