"""The rows that are held out where the user gave no fraction."""

from collections import Counter

import pytest

from lightning_lora import InstructionDataModule
from tests import tiny


def labelled(counts):
    return [{"prompt": f"{label} {n}", "completion": label} for label, count in counts.items() for n in range(count)]


def held_out(data):
    tokenizer = tiny.tokenizer()
    rows = (labels for batch in data.val_dataloader() for labels in batch["labels"].split(batch["lengths"]))
    return Counter(tokenizer.decode(labels[labels >= 0], skip_special_tokens=True).strip() for labels in rows)


@pytest.mark.parametrize(("rows", "expected"), [(4, 0), (54, 5), (240, 24), (800, 50), (2000, 100)])
def test_a_small_file_gives_a_tenth_and_a_large_one_a_twentieth(rows, expected):
    texts = [{"prompt": f"Say {n}", "completion": str(n)} for n in range(rows)]
    assert InstructionDataModule(texts, tokenizer=tiny.tokenizer()).describe()["val_examples"] == expected


@pytest.mark.parametrize("seed", range(3))
def test_each_label_is_there_in_proportion_and_a_rare_one_stays_in_training(seed):
    rows = labelled({"common": 150, "usual": 40, "few": 4, "fewer": 3, "pair": 2, "single": 1})
    found = held_out(InstructionDataModule(rows, tokenizer=tiny.tokenizer(), seed=seed))
    assert found == {"common": 14, "usual": 4, "few": 1, "fewer": 1}


def test_many_labels_get_more_rows():
    rows = labelled({f"label{n}": 5 for n in range(30)})
    assert list(held_out(InstructionDataModule(rows, tokenizer=tiny.tokenizer())).values()) == [1] * 30


def test_a_checkpoint_keeps_the_split_that_it_began_with():
    rows = labelled({"a": 60, "b": 40})
    earlier = InstructionDataModule(rows, tokenizer=tiny.tokenizer(), val_fraction=0.05)
    now = InstructionDataModule(rows, tokenizer=tiny.tokenizer())
    assert now.describe()["val_examples"] == 10
    now.load_state_dict(earlier.state_dict())
    assert now.describe()["val_examples"] == 5 and now.state_dict() == earlier.state_dict()
    assert next(iter(now.val_dataloader()))["input_ids"].equal(next(iter(earlier.val_dataloader()))["input_ids"])
