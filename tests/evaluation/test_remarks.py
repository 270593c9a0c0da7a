"""What `evaluate` says beside the scores: the errors among labels, and the general questions."""

import peft
import pytest
from transformers import AutoTokenizer

import lightning_lora
from lightning_lora import commands
from lightning_lora._evaluation import formatting
from lightning_lora._evaluation.general import QUESTIONS, is_right
from lightning_lora._evaluation.label_errors import label_errors
from lightning_lora._generation.completer import LocalCompleter
from tests import exports
from tests.data.samples import write_jsonl

ROWS = [{"prompt": f"Ticket {n}", "completion": "post" if n % 3 else "billing"} for n in range(30)]


def test_the_errors_among_labels_are_counted():
    pairs = [(0, 0), (0, 0), (1, 0), (3, 1), (3, 1), (0, 1), (0, 1), (2, 2)]
    assert formatting.remarks({"label_errors": label_errors(["a", "b", "c"], pairs)}) == [
        "2 of 8 unconstrained answers are no label at all.",
        "Worst labels: b (0 of 4 right), a (2 of 3 right).",
        "Most often mistaken: b as a (2), a as b (1).",
    ]
    assert not formatting.remarks({"label_errors": label_errors(["a"], [(0, 0)])})


def test_no_question_answers_itself_and_a_part_of_a_word_is_no_answer():
    assert not any(is_right(question, question) for question in QUESTIONS)
    freezing = "What does water turn into when it freezes?"
    assert is_right(freezing, "It becomes Ice.") and not is_right(freezing, "card_service notice")


@pytest.mark.parametrize(("interval", "warns"), [([-0.7, -0.3], True), ([-0.7, 0.1], False)])
def test_only_a_certain_loss_is_called_one(interval, warns):
    lines = formatting.remarks({"general": {"rows": 30, "base": 0.6, "tuned": 0.1, "interval": interval}})
    assert "base 60.0%, tuned 10.0%, -50.0" in lines[0] and any("lost general" in line for line in lines) == warns


def test_general_answers_are_those_of_peft_without_the_tasks_prompt_and_are_reused(base_folder, tmp_path, monkeypatch):
    settings = {"system": "Route it.", "columns": {"prompt": "Route: {prompt}", "response": "completion"}}
    run = lightning_lora.fit(base_folder, ROWS, out=tmp_path, trainer={"max_steps": 2}, dtype="float32", **settings)
    result = run.evaluate(max_new_tokens=2)
    assert result["general"]["rows"] == len(QUESTIONS) and "general questions" in str(result)
    assert "general questions" in (tmp_path / "report.html").read_text()

    tokenizer = AutoTokenizer.from_pretrained(base_folder)
    stock = peft.PeftModel.from_pretrained(exports.load(base_folder), tmp_path / "adapter")
    first = result["general"]["answers"][0]
    chat = [{"role": "user", "content": first["prompt"]}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    stops = run.summary()["data"]["stop_token_ids"]
    ids = stock.generate(**inputs, max_new_tokens=48, do_sample=False, eos_token_id=stops)
    assert first["answer"] == tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    monkeypatch.delattr(LocalCompleter, "complete")
    assert run.evaluate(max_new_tokens=2)["general"] == result["general"]
    assert run.evaluate(max_new_tokens=2, general=False)["general"] is None


def test_preview_counts_the_labels(base_folder, tmp_path, capsys):
    assert commands.preview(base_folder, ROWS).label_counts() == {"post": 20, "billing": 10}
    texts = [{"prompt": f"Say {n}", "completion": str(n)} for n in range(30)]
    assert commands.preview(base_folder, texts).label_counts() == {}
    file = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    printed = exports.cli(capsys, "preview", "--model.base", base_folder, "--data.train", file).out
    assert "each of the 2 labels" in printed and "20  post" in printed
