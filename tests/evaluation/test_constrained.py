"""Constrained answers, their confidence, and what `evaluate` makes of them."""

import json
import shlex
import shutil

import jsonschema
import peft
import pytest
import torch
from transformers import AutoTokenizer, LlamaTokenizer

import lightning_lora
from lightning_lora import commands
from lightning_lora._evaluation import formatting
from lightning_lora._evaluation.coverage import Judged, threshold_for
from lightning_lora._export.gguf.server import serving
from lightning_lora._generation import complete
from lightning_lora._inference.model import InferenceModel
from lightning_lora._objectives.preference.scoring import InferenceScorer
from lightning_lora._stored.adapter_record import Label
from lightning_lora._stored.lookup import read_record
from lightning_lora.commands._label_scores import LabelScorer
from lightning_lora.errors import UserError
from tests import exports, tiny
from tests.evaluation.conftest import QUIET, TEAMS, extracted, labelled
from tests.gguf_export import models

PROMPTS = ["77 card", "what?", "5 post mail " * 30]


def stock_shares(base, run, prompt):
    """Of each label with its stop token, one row at a time."""
    tokenizer = AutoTokenizer.from_pretrained(run / "adapter")
    model = peft.PeftModel.from_pretrained(exports.load(base), run / "adapter")
    chat = [{"role": "user", "content": prompt}]
    start = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    stop = read_record(run / "adapter").stop_token_ids
    sums = []
    for label in TEAMS.values():
        ids = torch.tensor([start + tokenizer.encode(label, add_special_tokens=False) + stop])
        log_probs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        sums.append(log_probs[len(start) - 1 :].sum())
    return dict(zip(TEAMS.values(), torch.stack(sums).softmax(0).tolist(), strict=True))


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_the_confidence_is_pefts_probability_among_the_labels(name, tmp_path):
    base = tiny.save_base(tmp_path / "base", name)
    run = lightning_lora.fit(base, labelled(range(8)), out=tmp_path / "run", trainer={"max_steps": 12}, **QUIET)
    for prompt, answer in zip(PROMPTS, run.generate(PROMPTS, constrain=True), strict=True):
        shares = stock_shares(base, run.path, prompt)
        assert answer == max(shares, key=shares.get) and answer.confidence == pytest.approx(shares[answer], abs=1e-4)


@pytest.mark.parametrize("second_tokens_fit", [True, False])
def test_leaving_out_unlikely_labels_stays_within_the_tolerance(second_tokens_fit):
    model = tiny.model(initializer_range=0.6).requires_grad_(False)
    prompts = [[5, 6, 7 + n] for n in range(40)]
    labels = [Label("", [first, *[9] * (not second_tokens_fit)]) for first in range(200)]
    scorer, counts = InferenceScorer(model), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    exact = torch.stack(list(LabelScorer(scorer, labels).shares(prompts)))
    of_all = sum(counts)
    quick = torch.stack(list(LabelScorer(scorer, labels, 1e-3).shares(prompts)))
    assert (quick - exact).abs().max() < 1.1e-3 and torch.equal(quick.argmax(1), exact.argmax(1))
    assert sum(counts) < 1.5 * of_all or not second_tokens_fit


def test_a_prompt_is_computed_once_for_all_labels(label_run):
    run, counts = lightning_lora.load(label_run), []
    run.generate("a", max_new_tokens=1)
    embeddings = run.weights._model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    run.generate("x" * 1500, constrain=True)
    assert 1500 < sum(counts) < 1800


def test_a_copy_of_the_adapter_answers_on_the_command_line(label_run, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("LIGHTNING_LORA_CACHE", str(tmp_path / "cache"))
    copy = shutil.copytree(label_run / "adapter", tmp_path / "copy")
    printed = exports.cli(capsys, "generate", copy, "--prompt", "what?", "--constrain")
    assert printed.out.strip() in TEAMS.values() and "Confidence 0." in printed.err
    (tmp_path / "prompts.txt").write_text("a\nb\n")
    for _ in range(2):  # its own file may be replaced
        flags = "--prompts", tmp_path / "prompts.txt", "--out", tmp_path / "a.jsonl"
        exports.cli(capsys, "generate", copy, *flags, "--constrain", "--compare")
    rows = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    assert all(row["base_answer"] in TEAMS.values() and 0.25 <= row["base_confidence"] <= 1 for row in rows)


def test_json_follows_the_schema_in_every_way_of_batching(json_run, monkeypatch):
    schema = read_record(json_run / "adapter").data.answers.schema
    together = commands.generate(json_run, prompts=PROMPTS, constrain=True)
    alone = [commands.generate(json_run, prompt, constrain=True)[0] for prompt in PROMPTS]
    monkeypatch.setattr(complete, "_room_in_cache", lambda *_: 0)
    padded = commands.generate(json_run, prompts=PROMPTS, constrain=True)
    for rows in zip(together, alone, padded, strict=True):
        jsonschema.validate(json.loads(rows[0]["answer"]), schema)
        assert len({row["answer"] for row in rows}) == 1 and 0 < rows[0]["confidence"] < 1
        assert [row["confidence"] for row in rows] == pytest.approx([rows[0]["confidence"]] * 3, rel=1e-3)


def test_a_free_answer_that_follows_the_schema_is_left_as_it_is(base_folder, tmp_path):
    rows = [{"prompt": f"T{n}", "completion": '```json\n{"ok": true}\n```'} for n in range(8)]
    run = lightning_lora.fit(base_folder, rows, out=tmp_path, trainer={"max_steps": 80}, **QUIET)
    assert run.generate("T9", constrain=True) == rows[0]["completion"]


def test_what_cannot_be_constrained_is_refused(label_run, base_folder):
    with pytest.raises(UserError, match="closed set of labels, or JSON"):
        commands.generate(base_folder, "a", constrain=True)
    with pytest.raises(UserError, match="does not go with sampling"):
        commands.generate(label_run, "a", constrain=True, temperature=1)
    with pytest.raises(UserError, match="no room for an answer"):
        commands.generate(label_run, "a" * 2040, constrain=True)


def test_a_run_that_stored_no_labels_has_them_from_its_data(label_run, tmp_path):
    copy = shutil.copytree(label_run, tmp_path / "run")
    file = copy / "adapter" / "lightning_lora.json"
    exports.edit_json(file, data=json.loads(file.read_text())["data"] | {"answers": None, "digest": None})
    assert commands.generate(copy, "a", constrain=True) == commands.generate(label_run, "a", constrain=True)


def test_the_threshold_is_the_lowest_that_keeps_the_accuracy_on_enough_rows():
    verdicts = [True] * 12 + [False] + [True] * 7 + [False] * 3 + [True]
    answers = [Judged(1 - index / 64, right) for index, right in enumerate(verdicts)]
    kept = threshold_for(0.95, answers)
    assert (kept.rows, kept.accuracy, kept.threshold) == (20, 0.95, 0.7031)
    assert threshold_for(1, answers).rows == 12 and threshold_for(0.9, answers).rows == 20
    assert threshold_for(0.95, answers[:9]) is None
    assert threshold_for(0.95, [Judged(0.5, right) for right in verdicts]) is None  # a tie cannot be split


def test_evaluate_scores_what_generate_gives_and_chooses_on_validation_rows(label_run, monkeypatch):
    rows = labelled(range(100, 106))
    result = commands.evaluate(label_run, data=rows, wanted_accuracy=0.2, general=False)
    given = commands.generate(label_run, prompts=rows, constrain=True)
    right = [row["answer"] == row["reference"] for row in given]
    found = result["constrained"]
    assert found["scores"]["exact_match"] == pytest.approx(sum(right) / len(right))
    kept = [one for one, row in zip(right, given, strict=True) if row["confidence"] >= found["threshold"]]
    assert found["on_these_rows"]["rows"] == len(kept) and found["validation_rows"] == 16
    own = commands.evaluate(label_run, wanted_accuracy=0.2, general=False)
    assert own["constrained"]["threshold"] == found["threshold"] and own["constrained"]["on_these_rows"] is None
    assert "Confirm that on other rows" in " ".join(formatting.remarks(own))
    assert formatting.score_table(result)[0][:4] == ["Base", "Prompted base", "Tuned", "Constrained"]

    monkeypatch.delattr(InferenceModel, "_load")
    assert commands.evaluate(label_run, data=rows, wanted_accuracy=0.2, general=False) == result


def test_the_prompted_base_is_the_stock_base_with_the_labels_and_training_examples(
    label_run, base_folder, tmp_path, monkeypatch
):
    asked, stock = [], complete.complete

    def watch(model, prompter, prompts, *args, **options):
        asked.extend(prompts)
        return stock(model, prompter, prompts, *args, **options)

    monkeypatch.setattr("lightning_lora._generation.completer.complete", watch)
    out = tmp_path / "answers.jsonl"
    result = commands.evaluate(label_run, data=labelled([500])[:1], out=out, general=False, max_new_tokens=5)
    tokenizer, longest = AutoTokenizer.from_pretrained(base_folder), max(asked, key=len)
    text = tokenizer.decode(longest)
    assert "\n".join(sorted(TEAMS.values())) in text and text.count("500 card") == 1
    assert result["prompted"]["examples"] == 8 and all(text.count(f" {word}") >= 2 for word in TEAMS)
    ids = exports.load(base_folder).generate(torch.tensor([longest]), max_new_tokens=5, do_sample=False)
    assert json.loads(out.read_text())["prompted_answer"] == tokenizer.decode(ids[0, len(longest) :])


def test_rows_of_another_task_neither_lead_the_report_nor_reach_the_card(label_run, tmp_path):
    run = shutil.copytree(label_run, tmp_path / "run", ignore=shutil.ignore_patterns("evaluation"))
    commands.evaluate(run, data=labelled(range(100, 102)), general=False)
    card = (run / "adapter" / "README.md").read_text()
    other = tiny.write_chats(tmp_path / "a.jsonl", 20)
    result = commands.evaluate(run, data=other, general=False, compare=False)
    assert result["is_own_task"] is False and result["constrained"] is None
    assert (run / "adapter" / "README.md").read_text() == card
    page = (run / "report.html").read_text()
    assert page.index("8 prompts") < page.index('class="confusion"') < page.index("prompts of a.jsonl")
    assert "<span>é &#34;x&#34;</span>" in page


def test_going_on_from_an_adapter_scores_its_task_too(label_run, tmp_path):
    run = lightning_lora.fit(
        None, extracted(range(20)), adapter=label_run, out=tmp_path, trainer={"max_steps": 20}, **QUIET
    )
    (task,) = run.evaluate(compare=False, max_new_tokens=4)["earlier_tasks"]
    assert task["before"] == commands.evaluate(label_run, general=False)["tuned"]["exact_match"]
    assert (task["rows"], task["metric"], task["tuned"]) == (16, "exact_match", 0)
    advice = formatting.remarks({"earlier_tasks": [task | {"before": 0.9}]})[1]
    assert "mixed in" in advice and str(label_run / "given-rows" / "train.jsonl") in advice
    assert not commands.evaluate(label_run)["earlier_tasks"]


@pytest.mark.slow
@models.needs_llama_cpp
@pytest.mark.parametrize("rows", [labelled(range(8)), extracted(range(30))], ids=["labels", "json"])
def test_llama_server_keeps_to_the_exported_grammar(rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a GGUF file's scores are written there
    tokens = models.byte_level("llama-bpe", ["<|im_start|>", "<|im_end|>"], chat_template=models.template("qwen2_5"))
    tiny.model(vocab_size=len(tokens)).save_pretrained(tmp_path / "base")
    tokens.save_pretrained(tmp_path / "base")
    run = lightning_lora.fit(tmp_path / "base", rows, out=tmp_path / "run", trainer={"max_steps": 25}, **QUIET)
    result = run.export(tmp_path / "gguf", format="gguf", quantize="f32")
    form = read_record(run.path / "adapter").data.answers
    flags = shlex.split(result["serve_constrained"])
    with serving([*flags[1:3], *flags[-2:]], context=512) as server:
        for prompt in PROMPTS[:2]:
            request = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 200}
            answer = server._post("/v1/chat/completions", request)["choices"][0]["message"]["content"]
            if form.labels:
                assert answer.strip() in TEAMS.values()
            else:
                jsonschema.validate(json.loads(answer), json.loads((tmp_path / "gguf/answers.schema.json").read_text()))
    served = commands.evaluate(result["file"], compare=False, max_new_tokens=100)
    assert served["constrained"]["scores"]["stopped"] == 1 and "threshold" not in served["constrained"]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "thinking"])
@pytest.mark.parametrize("answers", [['{"é": "a"}', '{"é": "b"}'], ["yes", "no"]], ids=["json", "labels"])
def test_what_is_learned_is_admitted_with_each_kind_of_tokenizer(kind, answers, tmp_path):
    options = {"trainer": {"max_steps": 60}, "train_on_bytes": kind == "bytes", "val_fraction": 0}
    if kind == "sentencepiece":
        turn = "'[I] ' + m.content + ' [/I]' if m.role == 'user' else ' ' + m.content + eos_token"
        template = "{% for m in messages %}{{ " + turn + " }}{% endfor %}"
        tokens = models.sentencepiece_tokenizer(LlamaTokenizer, [], template)
    else:
        tokens = models.byte_level("qwen2", ["<|im_start|>", "<|im_end|>"], chat_template=models.template("qwen3"))
        tokens.add_tokens(["<think>", "</think>"])
    tiny.model(vocab_size=len(tokens), eos_token_id=tokens.eos_token_id).save_pretrained(tmp_path / "base")
    if kind != "bytes":
        tokens.save_pretrained(tmp_path / "base")
    rows = [{"prompt": f"{n} {'ab'[n % 2]}", "completion": answers[n % 2]} for n in range(16)]
    run = lightning_lora.fit(tmp_path / "base", rows, out=tmp_path / "run", **options, **QUIET)
    found = run.generate(["2 a", "3 b"], constrain=True)
    assert found == answers and all(0 < answer.confidence < 1 for answer in found)
