"""`audit` lists the rows that are most likely wrong."""

import json

import peft
import pytest
import torch
from transformers import AutoTokenizer

import lightning_lora
from lightning_lora import commands
from lightning_lora._evaluation.neighbours import neighbours_of
from lightning_lora.errors import UserError
from tests import exports, tiny
from tests.data.samples import write_jsonl
from tests.evaluation.conftest import QUIET, labelled


def test_a_row_among_those_of_another_label_has_the_lowest_agreement():
    torch.manual_seed(0)
    true = torch.tensor([0] * 30 + [1] * 30 + [2] * 2)
    states = 5 * torch.randn(3, 2, 16)[true] + torch.randn(62, 2, 16)
    labels = true.index_put((torch.tensor([4]),), torch.tensor(1))
    found = neighbours_of(states, labels)
    assert int(found.relative.argmin()) == 4 and labels[found.commonest[4]] == 0
    assert found.agreement[-2:].tolist() == [1, 1]  # a rare label is not doubted for being rare


def test_flipped_labels_and_repeated_prompts_are_listed(base_folder, tmp_path, capsys):
    rows = labelled(range(20))
    rows[6]["completion"] = "card"
    rows.append({"prompt": "3  CARD", "completion": "delivery"})
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    run = lightning_lora.fit(base_folder, file, out=tmp_path / "run", trainer={"max_steps": 100}, **QUIET)
    result = json.loads(exports.cli(capsys, "audit", run.path, "--top", 4, "--json").out.splitlines()[-1])
    (suspect,) = (row for row in result["suspects"] if row["place"].endswith("line 7"))
    assert (suspect["reference"], suspect["neighbours_answer"]) == ("card", "delivery")
    assert suspect["answer"] == run.generate("1 post") and len(result["suspects"]) == 4
    places = {one["answer"]: one["places"] for conflict in result["conflicts"] for one in conflict["answers"]}
    assert places == {"card_lost": [f"{file}, line 13"], "delivery": [f"{file}, line 81"]}
    assert "1 prompt repeats with different answers" in exports.cli(capsys, "audit", run.path).out
    assert "é &quot;x&quot;" in run.audit(top=81)._repr_html_()

    write_jsonl(file, rows[1:])
    with pytest.raises(UserError, match="training data has changed"):
        commands.audit(run.path)


def test_free_text_is_ranked_by_pefts_loss_on_each_answer(base_folder, tmp_path):
    def chat(n):
        texts = [f"Say {n}", f"It is {n}", "Again", "zq" * n + "!"]
        return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]

    rows = [{"messages": chat(n)} for n in range(6)]
    run = lightning_lora.fit(base_folder, rows, out=tmp_path, trainer={"max_steps": 5}, **QUIET)
    result = run.audit(top=100)
    assert result["ranked_by"] == "loss" and len(result["suspects"]) == 12 and not result["conflicts"]
    tokenizer = AutoTokenizer.from_pretrained(base_folder)
    model = peft.PeftModel.from_pretrained(exports.load(base_folder), tmp_path / "adapter")
    losses = []
    for row in result["suspects"]:
        turns = [{"role": "user", "content": row["prompt"]}] if isinstance(row["prompt"], str) else row["prompt"]
        start = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(row["reference"], add_special_tokens=False) + run.summary()["data"]["stop_token_ids"]
        labels = torch.tensor([[-100] * len(start) + answer])
        losses.append(model(torch.tensor([start + answer]), labels=labels).loss.item())
    assert [row["loss"] for row in result["suspects"]] == pytest.approx(sorted(losses, reverse=True), abs=1e-4)


def test_runs_without_answers_are_refused(base_folder, tmp_path):
    run = lightning_lora.fit(base_folder, tiny.preferences(8), objective="dpo", out=tmp_path, trainer={"max_steps": 1})
    with pytest.raises(UserError, match="trained on preferences"):
        run.audit()
    with pytest.raises(UserError, match="Run fit on"):
        commands.audit(tmp_path / "given-rows" / "train.jsonl")
    with pytest.raises(UserError, match="Cannot find the training rows"):
        commands.audit(base_folder)
