import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from lightning_lora.data._tokens import cache as cache_file
from lightning_lora.data._tokens.build import Builder
from lightning_lora.errors import UserError
from tests.data.samples import CHATML, examples, make_tokenizer, pairs, prepared, write_jsonl


@pytest.fixture
def builds(monkeypatch, cache):
    """The folder of each build that starts."""
    started, build = [], Builder.build
    monkeypatch.setattr(Builder, "build", lambda self, folder: (started.append(folder), build(self, folder)))
    return started


def test_the_key_is_the_content_the_tokenizer_the_template_and_the_settings(builds, tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", pairs(3))
    first = examples(prepared(path, tokenizer))
    assert examples(prepared(write_jsonl(tmp_path / "b.jsonl", pairs(3)), make_tokenizer(), batch_size=2)) == first
    assert len(builds) == 1

    before = path.stat()
    path.write_text(path.read_text().replace("Answer", "Answes"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert examples(prepared(path, tokenizer)) != first
    prepared(path, make_tokenizer(rstrip=True))
    prepared(path, tokenizer, chat_template="-" + CHATML)
    prepared(path, tokenizer, chat_template_kwargs={"role": 1})
    prepared(path, tokenizer, max_length=99)
    prepared(path, tokenizer, train_on="all")
    assert len(builds) == 7


@pytest.mark.parametrize("file", ["_chat/turns.py", "data/_formats/builtin.py", "data/_readers/text.py"])
def test_the_key_follows_the_code_that_makes_the_tokens(builds, tmp_path, tokenizer, monkeypatch, file):
    prepared(pairs(3), tokenizer)
    for folder, change, expected in (("moved", "", 1), ("changed", "\n", 2)):
        copy = shutil.copytree(cache_file._PACKAGE, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
        (copy / file).write_text((copy / file).read_text() + change)
        monkeypatch.setattr(cache_file, "_PACKAGE", copy)
        prepared(pairs(3), tokenizer)
        assert len(builds) == expected


def test_warnings_come_from_the_cache_too_and_name_the_file_at_hand(builds, tmp_path, tokenizer, caplog):
    for name in ("a.jsonl", "b.jsonl"):
        prepared(write_jsonl(tmp_path / name, [*pairs(1), {"prompt": "Q"}]), tokenizer, on_bad_row="skip")
        assert f"{name}, line 2" in caplog.text
    assert len(builds) == 1


def test_of_several_at_once_only_one_builds(builds):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: examples(prepared(pairs(300), make_tokenizer())), range(3)))
    assert results == results[:1] * 3
    assert len(builds) == 1


def test_an_unfinished_or_damaged_build_is_not_taken_for_a_whole_one(builds, cache, tokenizer):
    expected = examples(prepared(pairs(9), tokenizer))
    [folder] = [path for path in cache.iterdir() if path.is_dir()]
    folder.rename(builds[0])  # as a kill just before the last step leaves it
    assert examples(prepared(pairs(9), tokenizer)) == expected
    for name in ("tokens.bin", "index.bin", "report.json"):
        os.truncate(folder / name, (folder / name).stat().st_size - 48)
        assert examples(prepared(pairs(9), tokenizer)) == expected
    assert len(builds) == 5
    assert [path for path in cache.iterdir() if path.is_dir()] == [folder]


def test_a_file_that_changes_during_the_build_is_not_cached(cache, tmp_path, tokenizer, monkeypatch):
    path, build = write_jsonl(tmp_path / "a.jsonl", pairs(3)), Builder.build
    monkeypatch.setattr(Builder, "build", lambda self, folder: (write_jsonl(path, pairs(4)), build(self, folder)))
    with pytest.raises(UserError, match="changed while it was being read"):
        prepared(path, tokenizer)
    assert not [path for path in cache.iterdir() if path.is_dir()]


def test_entries_unused_for_a_month_go_and_nothing_else_does(cache, tokenizer):
    prepared(pairs(1), tokenizer)
    [old] = [path for path in cache.iterdir() if path.is_dir()]
    (cache / "tokens-mine").mkdir()
    for path in (old, cache / "tokens-mine"):
        os.utime(path, (0, 0))
    prepared(pairs(2), tokenizer)
    assert (old.exists(), (cache / "tokens-mine").exists()) == (False, True)


def test_a_cache_that_cannot_be_written_names_the_variable(cache, tokenizer):
    cache.write_text("a file")
    with pytest.raises(UserError, match="LIGHTNING_LORA_CACHE"):
        prepared(pairs(1), tokenizer)


def test_examples_pickle_without_their_tokens(tokenizer):
    store = prepared([{"text": "x" * 50_000}], tokenizer).train_dataloader().dataset
    ids, _ = store[3]
    assert len(pickle.dumps(store)) < 1000
    assert pickle.loads(pickle.dumps(store))[3][0].tolist() == ids.tolist()
