"""Splits in a folder, shaped columns, weighted sources and streams. The sample text is model-written."""

import itertools
import json
from collections import Counter

import datasets
import pytest
import torch
from torch.utils.data import IterableDataset

from lightning_lora.errors import UserError
from tests.data.samples import examples, learned, own_ids, pairs, prepared, turns, write_jsonl


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(root / name, [{"prompt": f"Which is {name}?", "completion": name}])
    return root


def names_by_split(data):
    files = data.describe()["files"]
    return {
        split: [file["name"].split("/set/")[1] for file in files if file["split"] == split]
        for split in ("train", "val", "test")
    }


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [
        ("train.jsonl", "valid.jsonl", "test.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
        ("train/test_cases.jsonl", "dev/a.jsonl", "Test/a.jsonl"),
        ("training/train.jsonl", "training/self_eval_val.jsonl", "training/training_data_test.jsonl"),
        ("train_test_split/train.jsonl", "devset.jsonl", "TestData.jsonl"),
        ("contest.jsonl", "my_val1.jsonl", "my.eval.jsonl"),
    ],
)
@pytest.mark.parametrize("ending", ["", "/**/*.jsonl"])
def test_files_go_to_the_split_that_they_are_named_for(train, val, test, ending, tokenizer, tmp_path, caplog):
    data = prepared(f"{folder_of(tmp_path / 'set', train, val, test)}{ending}", tokenizer)
    assert names_by_split(data) == {"train": [train], "val": [val], "test": [test]}
    assert learned(data, tokenizer) == [[f"{train}<|im_end|>"]] and len(data.test_dataloader().dataset) == 1
    assert "Used for validation" in caplog.text


def test_what_is_given_comes_before_what_a_name_says(tokenizer, tmp_path, caplog):
    root = folder_of(tmp_path / "set", "train.jsonl", "dev.jsonl", "test.jsonl")
    assert names_by_split(prepared(root, tokenizer, val=root / "test.jsonl"))["val"] == ["test.jsonl"]
    assert "Left out of train" in caplog.text
    assert names_by_split(prepared(root / "test.jsonl", tokenizer, val=root)) == {
        "train": ["test.jsonl"],
        "val": ["dev.jsonl"],
        "test": [],
    }
    assert names_by_split(prepared(f"{root}/te*", tokenizer))["train"] == ["test.jsonl"]
    with pytest.raises(UserError, match="named for another split"):
        prepared(folder_of(tmp_path / "other", "test.jsonl"), tokenizer)


TICKET = {"Subject": "Late {body}", "body": "Où?", "team": "shipping", "urgent": True, "note": None}


@pytest.mark.parametrize(
    ("columns", "prompt", "answer"),
    [
        ({"prompt": "Subject: {subject}\n{body}", "response": "team"}, "Subject: Late {body}\nOù?", "shipping"),
        ({"prompt": ["{{{body}}}{note}", "team"], "response": "{urgent}!"}, "{Où?}\n\nshipping", "true!"),
        (
            {"prompt": "body", "response": {"u": "urgent", "to": {"team": "team", "why": "{body}!"}, "n": "note"}},
            "Où?",
            '{"u": true, "to": {"team": "shipping", "why": "Où?!"}, "n": null}',
        ),
    ],
)
def test_templates_and_mappings_only_fill_in_columns(columns, prompt, answer, tokenizer):
    found = examples(prepared([TICKET], tokenizer, columns=columns))
    assert found[0][0] == own_ids(tokenizer, turns(prompt, answer))


@pytest.mark.parametrize("field", ["body.__class__", "body[0]", "body!r", "body:>9", "0"])
def test_a_template_evaluates_nothing(field, tokenizer):
    with pytest.raises(UserError, match="there is no column"):
        prepared([TICKET], tokenizer, columns={"prompt": f"{{{field}}}", "response": "team"})


def test_the_order_of_a_mappings_keys_is_not_lost_in_the_cache(tokenizer):
    for keys in (["team", "urgent"], ["urgent", "team"]):
        data = prepared([TICKET], tokenizer, columns={"prompt": "body", "response": {key: key for key in keys}})
        assert list(json.loads(learned(data, tokenizer)[0][0].removesuffix("<|im_end|>"))) == keys


def test_system_goes_to_the_rows_that_have_none(tokenizer):
    rows = [{"prompt": "a", "completion": "b"}, {"messages": turns("a", "b", system="Own.")}]
    found = [ids for ids, _ in examples(prepared(rows, tokenizer, system="Be brief."))]
    assert found == [own_ids(tokenizer, turns("a", "b", system=system)) for system in ("Be brief.", "Own.")]


def mixed(tokenizer, **arguments):
    tickets = [{"body": f"Ticket {index}", "team": "a"} for index in range(4)]
    entries = [{"path": pairs(10), "weight": 0.5}, {"path": tickets, "name": "tickets", "weight": 3}]
    entries[1]["columns"] = {"prompt": "body", "response": "team"}
    return prepared(entries, tokenizer, batch_size=1, **arguments)


def test_a_weight_is_how_often_an_epoch_visits_a_row_and_the_seed_decides_the_order(tokenizer):
    def epochs(**arguments):
        loader = mixed(tokenizer, **arguments).train_dataloader()
        return [[tokenizer.decode(batch["input_ids"]) for batch in loader] for _ in range(2)]

    first, second = epochs()
    assert sorted(Counter(first).values()) == [1] * 5 + [3] * 4
    assert sorted(Counter(first + second).values()) == [1] * 10 + [6] * 4
    assert [first, second] == epochs() != epochs(seed=1)


def test_validation_data_is_prompted_as_the_one_source_of_training_is(tokenizer):
    data = prepared([{"path": pairs(2), "system": "Add."}], tokenizer, val=pairs(3)[2:])
    explicit = prepared(pairs(2), tokenizer, val=pairs(3)[2:], system="Add.")
    assert examples(data, "val") == examples(explicit, "val")


def test_validation_data_that_no_one_source_stands_for_is_pointed_out(tokenizer, caplog):
    train = [{"path": pairs(2), "system": "Add."}, {"path": pairs(2), "system": "Subtract."}]
    prepared(train, tokenizer, val=pairs(3)[2:])
    assert "has no system prompt, and each entry of train has its own" in caplog.text


def test_each_source_has_its_own_validation_rows(tokenizer):
    batches = mixed(tokenizer, val_fraction=0.25).val_dataloader()
    assert Counter(name for batch in batches for name in batch["sources"]) == {"rows": 2, "tickets": 1}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"weight": 0}, "above 0"),
        ({"wieght": 2}, "'wieght'"),
        ({"max_rows": 0}, "at least 1"),
        ({"name": "a/b"}, "letters"),
    ],
)
def test_a_wrong_entry_is_refused(entry, message, tokenizer):
    with pytest.raises(UserError, match=message):
        prepared([{"path": pairs(2)} | entry], tokenizer)


def endless():
    return ({"prompt": f"Question {index}?", "completion": f"Answer {index}."} for index in itertools.count())


class Endless(IterableDataset):
    def __iter__(self):
        return endless()


@pytest.mark.parametrize(
    "make", [endless, lambda: endless, Endless, lambda: datasets.IterableDataset.from_generator(endless)]
)
def test_a_stream_is_read_once_and_up_to_its_limit(make, tokenizer):
    data = prepared(make(), tokenizer, max_rows=5)
    data.setup()
    assert examples(data) == examples(prepared(pairs(5), tokenizer))


def test_a_limit_counts_over_an_entrys_files_and_a_stream_may_hold_tensors(tokenizer, tmp_path):
    for name in "abc":
        write_jsonl(tmp_path / f"{name}.jsonl", pairs(2))
    stream = iter([{"input_ids": torch.tensor([1, 2, 3])}])
    found = examples(prepared([{"path": f"{tmp_path}/*.jsonl", "max_rows": 3}, stream], tokenizer))
    assert len(found) == 4 and found[-1] == ([1, 2, 3], [-100, 2, 3])
    assert all(example in examples(prepared(pairs(2), tokenizer)) for example in found[:3])


def test_a_stream_that_failed_does_not_pass_for_a_short_one(tokenizer):
    def failing():
        yield from pairs(2)
        raise RuntimeError("lost")

    data = prepared(pairs(1), tokenizer)
    data.train = failing()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="lost"):
            data.setup()
