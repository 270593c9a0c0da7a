"""The datamodule under a Trainer: the split, what it takes from the module, and resuming."""

import json
import pickle
import warnings

import pytest
import torch
from lightning import LightningModule, Trainer

from lightning_lora import LoRAModule
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import UserError
from tests.data.samples import CHATML, examples, make_tokenizer, pairs, prepared, turns, write_jsonl


class Recorder(LightningModule):
    def __init__(self, **attributes):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated = [], []
        vars(self).update(attributes)

    def training_step(self, batch):
        self.trained.append(batch["input_ids"].tolist())
        return self.weight * 1

    def validation_step(self, batch):
        self.validated += batch["lengths"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer(**arguments):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(**{"accelerator": "cpu", "max_epochs": 1, "num_sanity_val_steps": 0, **quiet, **arguments})


def test_the_split_is_seeded_and_keeps_a_prompt_on_one_side(tokenizer):
    rows = [{"prompt": f"{'Qq'[n % 2]} {n % 25}?{' ' * (n % 3)}", "completion": f"B{n}"} for n in range(100)]

    def sides(**arguments):
        data = prepared(rows, tokenizer, val_fraction=0.2, **arguments)
        texts = [[tokenizer.decode(ids) for ids, _ in examples(data, side)] for side in ("train", "val")]
        return [[int(text.split("B")[1].split("<")[0]) for text in side] for side in texts]

    train, val = sides()
    assert (len(val), sorted(train + val)) == (20, list(range(100)))
    assert not {n % 25 for n in train} & {n % 25 for n in val}
    assert sides() == [train, val] != sides(seed=1)
    assert len(sides(max_val_rows=9)[1]) == 8


def test_the_examples_of_one_row_stay_together(shipped):
    rows = [{"messages": turns(f"Q{n}", "A", "Q", "A")} for n in range(20)]
    description = prepared(rows, make_tokenizer(shipped("qwen3")), val_fraction=0.25).describe()
    assert (description["train_examples"], description["val_examples"]) == (30, 10)


def test_given_validation_data_is_used_but_for_the_prompts_that_are_trained_on(tokenizer, caplog):
    data = prepared(pairs(5), tokenizer, val=pairs(9)[3:], val_fraction=0.5, max_val_rows=1)
    assert (len(examples(data)), len(examples(data, "val"))) == (5, 4)
    assert "2 of 6 validation examples" in caplog.text


@pytest.mark.parametrize("arguments", [{"val_fraction": 0}, {}])
def test_with_no_validation_rows_lightning_skips_validation_quietly(arguments, tokenizer):
    module = Recorder(tokenizer=tokenizer)
    with warnings.catch_warnings(record=True) as caught:
        trainer().fit(module, InstructionDataModule(pairs(3), **arguments))
    assert (len(module.trained), module.validated) == (1, [])
    assert not [warning for warning in caught if "val" in str(warning.message).lower().split()]


def test_validation_alone_and_a_second_fit(tokenizer, caplog):
    module, data = Recorder(tokenizer=tokenizer), InstructionDataModule(val=pairs(3))
    trainer().validate(module, data)
    assert len(module.validated) == 3
    with pytest.raises(UserError, match="nothing to train on"):
        trainer().fit(module, data)

    data = InstructionDataModule([*pairs(20), {}], on_bad_row="skip")
    for other in (tokenizer, make_tokenizer(None)):
        module = Recorder(tokenizer=other)
        trainer().fit(module, data)
        assert ("### User" in other.decode(module.trained[0])) == (other is not tokenizer)
    assert caplog.text.count("skipped as bad") == 1


def test_bytes_are_opt_in():
    rows = [{"prompt": "é?", "completion": "日本"}]
    with pytest.raises(UserError, match="train_on_bytes true"):
        trainer().fit(Recorder(tokenizer=None), InstructionDataModule(rows))
    data = InstructionDataModule(rows)
    trainer().fit(Recorder(tokenizer=None, train_on_bytes=True, vocab_size=256), data)
    [(ids, labels)] = examples(data)
    assert bytes(ids).decode() == "### User:\né?\n\n### Assistant:\n日本\x03\n\n"
    assert bytes(label for label in labels if label >= 0).decode() == "日本\x03"
    assert data.export_tokenizer() is None


def test_the_model_bounds_lengths_and_ids(tokenizer, caplog):
    data = InstructionDataModule([{"prompt": "Q", "completion": "B" * 99}], val_fraction=0, max_length=500)
    trainer().fit(Recorder(tokenizer=tokenizer, max_positions=1000), data)
    assert "positions" not in caplog.text
    trainer().fit(Recorder(tokenizer=tokenizer, max_positions=40), data)
    assert data.describe()["longest"] == 40
    assert "The model has 40 positions" in caplog.text
    with pytest.raises(UserError, match="this one has 5 positions"):
        trainer().fit(Recorder(tokenizer=tokenizer, max_positions=5), data)
    with pytest.raises(UserError, match="vocabulary has 200 tokens"):
        trainer().fit(Recorder(tokenizer=tokenizer, vocab_size=200), data)


def test_the_callers_tokenizer_and_rows_are_left_alone(tokenizer):
    truncating, rows = make_tokenizer(), [{"messages": turns("Q", "B", system="S")}]
    truncating.backend_tokenizer.enable_truncation(4)
    before = truncating.backend_tokenizer.to_str(), json.dumps(rows)
    data = prepared(rows, truncating, chat_template="plain")
    assert examples(data) == examples(prepared(rows, tokenizer, chat_template="plain"))
    assert data.export_tokenizer().chat_template != truncating.chat_template == CHATML
    assert (truncating.backend_tokenizer.to_str(), json.dumps(rows)) == before


def test_the_description_counts_what_is_trained_on_and_holds_no_text(tmp_path, tokenizer):
    tokenizer.save_pretrained(tmp_path)
    rows = [*pairs(4), *pairs(2), {"messages": [{"role": "Question", "content": "Q"}]}]
    data = pickle.loads(pickle.dumps(prepared(rows, str(tmp_path), on_bad_row="skip")))
    description = json.loads(json.dumps(data.describe()))
    assert description["tokens"] == sum(len(ids) for ids, _ in examples(data))
    assert description["supervised_tokens"] == sum(label >= 0 for _, labels in examples(data) for label in labels)
    assert (description["rows"], description["repeated"], description["skipped"]) == (7, 2, 1)
    assert description["stop_token_ids"] == [tokenizer.convert_tokens_to_ids("<|im_end|>")]
    assert "question" not in str(description).lower()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"train": None}, "There is no data"),
        ({"train": []}, "train is empty"),
        ({"train": {"a", "b"}}, "not set"),
        ({"train": {"train": pairs(1)}}, "one split"),
        ({"batch_size": 0}, "batch_size"),
        ({"max_length": 1.5}, "max_length"),
        ({"val_fraction": 1}, "val_fraction"),
        ({"val_fraction": float("nan")}, "val_fraction"),
        ({"on_bad_row": "ignore"}, "on_bad_row"),
        ({"train_on": "user"}, "train_on"),
        ({"encoding": "rot13"}, "encoding"),
        ({"columns": {"response": "a"}}, "prompt and response"),
        ({"columns": {"question": "a"}}, "has the key 'question'"),
        ({"chat_template_kwargs": {"day": object()}}, "chat_template_kwargs"),
    ],
)
def test_a_bad_argument_fails_at_once(arguments, cause):
    with pytest.raises(UserError, match=cause):
        InstructionDataModule(**{"train": pairs(1), **arguments})


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, tokenizer):
    folder, first = tmp_path_factory.mktemp("resume"), trainer()
    first.fit(Recorder(tokenizer=tokenizer), InstructionDataModule(write_jsonl(folder / "a.jsonl", pairs(20))))
    first.save_checkpoint(folder / "last.ckpt")
    return folder / "last.ckpt"


def test_the_same_content_under_another_path_resumes(checkpoint, tmp_path, tokenizer):
    assert len(json.dumps(torch.load(checkpoint, weights_only=True)["InstructionDataModule"])) < 1000
    path, resumed, unbroken = (
        write_jsonl(tmp_path / "b.jsonl", pairs(20)),
        *(Recorder(tokenizer=tokenizer) for _ in "ab"),
    )
    trainer(max_epochs=2).fit(resumed, InstructionDataModule(path), ckpt_path=checkpoint)
    trainer(max_epochs=2).fit(unbroken, InstructionDataModule(path))
    assert resumed.trained == unbroken.trained[3:]


@pytest.mark.parametrize(
    ("rows", "arguments", "cause"),
    [
        (21, {}, r"the content of train \(.*b.jsonl\)"),
        (20, {"tokenizer": make_tokenizer(CHATML + "{# <|more|> #}"), "chat_template": CHATML}, "the tokenizer was"),
        (20, {"tokenizer": make_tokenizer(rstrip=True)}, "b.jsonl now gives other tokens"),
        (20, {"chat_template": "plain"}, "the chat template was"),
        (20, {"max_length": 99}, "max_length was None and is now 99"),
        (20, {"seed": 1}, "seed was 0"),
        (20, {"val_fraction": 0.1}, "val_fraction was"),
        (20, {"val": pairs(2)}, "val was 'held out'"),
    ],
)
def test_a_fit_on_other_data_is_refused_but_validation_is_not(rows, arguments, cause, checkpoint, tmp_path, tokenizer):
    module = Recorder(tokenizer=tokenizer)
    data = InstructionDataModule(write_jsonl(tmp_path / "b.jsonl", pairs(rows)), **arguments)
    with pytest.raises(UserError, match=cause):
        trainer(max_epochs=2).fit(module, data, ckpt_path=checkpoint)
    trainer().validate(module, data, ckpt_path=checkpoint)
    assert len(module.validated) == data.describe()["val_examples"] > 0


def test_a_batch_stays_on_the_host_only_for_our_module(tokenizer, base_folder):
    class Mover(Recorder):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return {"input_ids": batch["input_ids"].to(device, torch.int32)}

    def arrives_as(module):
        data = prepared(pairs(2), tokenizer)
        if module is not None:
            data.trainer = trainer()
            data.trainer.strategy.connect(module)
        ids = data.transfer_batch_to_device(next(iter(data.train_dataloader())), torch.device("meta"), 0)["input_ids"]
        return ids.device.type, ids.dtype

    assert arrives_as(LoRAModule(base_folder)) == ("cpu", torch.int64)
    assert arrives_as(Recorder()) == arrives_as(None) == ("meta", torch.int64)
    assert arrives_as(Mover()) == ("meta", torch.int32)
