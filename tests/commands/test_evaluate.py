"""evaluate, against counts of stock PEFT's own answers."""

import json
import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import transformers
from huggingface_hub import ModelCard

from lightning_lora import commands
from lightning_lora.cli import main
from lightning_lora.commands import merge
from lightning_lora.errors import UserError
from tests import exports, tiny
from tests.data.samples import TOOLS, turns, write_jsonl
from tests.exports import cli

TEAMS = {"bill": "pay", "card": "pay", "fee": "pay", "box": "post", "van": "post", "map": "post"}
ROWS = [{"word": word, "team": team, "n": index % 2} for index, (word, team) in enumerate(TEAMS.items())]
COLUMNS = {"prompt": "Route {word}", "response": {"team": "team", "odd": "n"}}
# Three prompts of training, one with another reference and one with two, and a new prompt.
HELD = [ROWS[0], ROWS[3] | {"team": "pay"}, ROWS[4] | {"n": 1}, ROWS[4], {"word": "other", "team": "pay", "n": 0}]
# Only what a tiny model has learned by heart is ever right, and what it has not learned never ends.
evaluate = partial(commands.evaluate, include_seen=True, max_new_tokens=40)
ALL_PROMPTS = ["--include_seen", "--max_new_tokens", 40]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lightning_lora._runs.report.write.charts", lambda *_: [])


def fit(base, out, train, *flags):
    common = ["--model.base", base, "--data.train", train, "--out", out, "--trainer.accelerator", "cpu"]
    quick = ["--model.dtype", "float32", "--samples.count", 0, "--trainer.enable_checkpointing", False]
    main(["fit", *map(str, [*common, *quick, "--task.max_rows", 0, *flags])])
    return out


@pytest.fixture(scope="module")
def trained(base_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("routing")
    flags = ["--data.columns", json.dumps(COLUMNS), "--data.system", "Be brief.", "--data.val_fraction", 0]
    flags += ["--data.test", write_jsonl(folder / "held.jsonl", HELD), "--trainer.enable_checkpointing", True]
    flags += ["--model.lr", 1e-2, "--model.targets", "all-linear,lm_head", "--trainer.max_steps", 90]
    return fit(base_folder, folder / "run", write_jsonl(folder / "train.jsonl", ROWS), *flags)


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def test_the_scores_are_counts_of_stock_pefts_answers(run, base_folder, capsys):
    result = json.loads(cli(capsys, "evaluate", run, "--json", "--batch_size", 3, *ALL_PROMPTS).out)
    model = peft.PeftModel.from_pretrained(exports.load(base_folder), run / "adapter")
    tokenizer, references = transformers.AutoTokenizer.from_pretrained(run / "adapter"), {}
    for row in HELD:
        references.setdefault(f"Route {row['word']}", []).append({"team": row["team"], "odd": row["n"]})

    def answers():
        chats = ([{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}] for text in references)
        return [exports.stock_answer(model, tokenizer, chat, result["max_new_tokens"]) for chat in chats]

    def parsed(answer):
        try:
            return dict(json.loads(answer))
        except (ValueError, TypeError):
            return {}

    def counts(texts):
        pairs = list(zip(texts, references.values(), strict=True))
        fields = {
            f"field/{name}": sum(any(parsed(text).get(name) == one[name] for one in wanted) for text, wanted in pairs)
            for name in ("team", "odd")
        }
        matches = sum(text in map(json.dumps, wanted) for text, wanted in pairs)
        return fields | {"exact_match": matches, "json_valid": sum(bool(parsed(text)) for text in texts)}

    tuned = answers()
    with model.disable_adapter():
        base = answers()
    written = lines(result["answers"])
    assert [row["answer"] for row in written] == tuned and [row["base_answer"] for row in written] == base
    for side, texts in (("tuned", tuned), ("base", base)):
        assert {name: count / 4 for name, count in counts(texts).items()}.items() <= result[side].items()
    assert result["tuned"]["exact_match"] >= 0.5 and result["base"]["exact_match"] == 0
    assert (result["rows"], result["references"], result["in_training"], result["split"]) == (4, 5, 3, "test")
    assert [row["in_training"] for row in written] == [True, True, True, False]


def test_it_prints_the_table_the_warning_and_the_wrong_answers_and_exits_below_a_minimum(run, capsys):
    printed = cli(
        capsys, "evaluate", run, *ALL_PROMPTS, "--min", "json_valid=0.5", "--min", "exact_match=0.9", status=1
    )
    assert "Difference (95% interval)" in printed.out and "3 of these prompts were also in training" in printed.out
    assert "held.jsonl, line 2 (also in training)\n  Prompt        Route box" in printed.out
    assert "below the minimum of 0.9" in printed.err and "json_valid" not in printed.err
    cli(capsys, "evaluate", run, *ALL_PROMPTS, "--min", "exact_match=0.5")


def test_prompts_that_were_trained_on_count_in_no_score(run, capsys):
    printed = cli(capsys, "evaluate", run, "--min", "exact_match=0.5", status=1).out
    assert "on 1 test prompt of" in printed and "3 more prompts were trained on, and are left out" in printed
    assert [row["prompt"][-1]["content"] for row in lines(run / "evaluation/test.jsonl")] == ["Route other"]


def test_the_base_may_answer_at_more_length_than_the_references_have(run):
    [row] = lines(commands.evaluate(run)["answers"])
    assert row["base_finished"] or len(row["base_answer"]) > 200


def test_wrong_answers_that_the_base_got_right_come_first(run):
    def is_garbled(answer, reference, prompt):
        return "other" in str(prompt) and not answer.startswith("{")

    result = evaluate(run, metrics=is_garbled)
    assert [(row["place"][-1], row["base_right"]) for row in result["wrong_answers"][:2]] == [("5", True), ("1", False)]
    assert result["wrong_where_base_is_right"] == 1


def test_a_checkpoint_and_a_merged_model_score_as_the_adapter_does_and_runs_are_compared(run, base_folder):
    merge(run, "merged")
    exports.by_peft("other", base_folder, target_modules=["q_proj"])
    result = evaluate(run, run / "checkpoints/last.ckpt", "merged", "other", base_folder)
    adapter, checkpoint, merged, other, plain = result["runs"]
    assert adapter["tuned"] == checkpoint["tuned"] == merged["tuned"] and adapter["base"] == merged["base"]
    assert other["against_first"]["json_valid"][1] < 0 and merged["against_first"]["json_valid"][1] > 0
    assert plain["base"] is None and plain["tuned"] == other["base"] and plain["in_training"] is None
    by_default = commands.evaluate(run, run / "checkpoints/last.ckpt", "merged", compare=False)["runs"]
    assert [Path(one["answers"]).name for one in by_default] == [
        "test.jsonl",
        "test-last.jsonl",
        "merged-test.jsonl",
    ]


def test_an_interrupted_evaluation_goes_on_and_other_weights_start_over(run):
    def progress(stop_at=None):
        seen = []

        def note(done, total):
            seen.append(done)
            if done == stop_at:
                raise KeyboardInterrupt

        return seen, note

    whole = evaluate(run, out="whole.jsonl", batch_size=1)
    with pytest.raises(KeyboardInterrupt):
        evaluate(run, out="cut.jsonl", batch_size=1, on_progress=progress(5)[1])
    assert not Path("cut.jsonl").exists()
    seen, note = progress()
    assert evaluate(run, out="cut.jsonl", batch_size=1, on_progress=note)["tuned"] == whole["tuned"]
    assert seen == list(range(5, 17))
    for cut, uncut in zip(lines("cut.jsonl"), lines("whole.jsonl"), strict=True):  # other batches round otherwise
        assert cut == {key: pytest.approx(one, abs=1e-4) if type(one) is float else one for key, one in uncut.items()}
    assert sorted(file.name for file in Path().glob("*.jsonl*")) == ["cut.jsonl", "whole.jsonl"]
    assert not (run / "evaluation").exists()

    exports.edit_json(run / "adapter/adapter_config.json", lora_alpha=1)
    seen, note = progress()
    assert evaluate(run, out="cut.jsonl", on_progress=note)["tuned"]["exact_match"] == 0
    assert seen == [8, 12, 16]  # only the answers of the base, prompted or not, are kept


def test_rows_of_a_file_are_shaped_as_in_training_unless_told_otherwise(run):
    Path("rows.csv").write_text("word,team,n,question\nbill,pay,0,Hi\n")
    [row] = lines(evaluate(run, data="rows.csv", compare=False)["answers"])
    assert [turn["content"] for turn in row["prompt"]] == ["Be brief.", "Route bill"] and "base_answer" not in row
    [row] = lines(
        evaluate(run, data="rows.csv", columns={"prompt": "question", "response": "team"}, system="Go.")["answers"]
    )
    assert [turn["content"] for turn in row["prompt"]] == ["Go.", "Hi"] and row["references"] == ["pay"]
    assert evaluate(run, data=iter(ROWS), max_rows=2)["tuned"]["exact_match"] == 1
    alike = [{"messages": turns("Route it", "Yes", system=f"Rule {index}")} for index in range(5)]
    assert evaluate(run, data=alike, max_rows=2, max_new_tokens=1)["rows"] == 2


def test_validation_rows_are_found_again_and_changed_data_is_refused(base_folder, tmp_path, monkeypatch):
    train = tiny.write_chats(tmp_path / "chats.jsonl", 12)
    run = fit(base_folder, tmp_path / "split", train, "--data.val_fraction", 0.25, "--samples.count", 3)
    result = evaluate(run, max_new_tokens=2)
    shown = {sample["prompt"] for sample in json.loads((run / "samples.json").read_text())["samples"]}
    assert {f"<|user|>{row['prompt']}<|end|><|assistant|>" for row in lines(result["answers"])} == shown
    assert (result["rows"], result["in_training"], result["split"]) == (3, 0, "validation")
    train.write_text(train.read_text().replace("Count", "Tally"))
    with pytest.raises(
        UserError, match=r"training data has changed since: .*chats\.jsonl\. Give held-out rows with data=\."
    ):
        evaluate(run)
    assert commands.evaluate(run, data=lines(train)[:1], compare=False)["in_training"] == 0
    (run / "run.json").unlink()
    monkeypatch.setenv("LIGHTNING_LORA_CACHE", str(tmp_path / "of-another-machine"))
    assert commands.evaluate(run, data=lines(train)[:1], compare=False)["in_training"] is None
    assert "Held-out prompts (1, not checked against training)" in (run / "adapter/README.md").read_text()


def test_the_results_reach_the_report_and_the_card_and_no_row_reaches_the_card(run):
    new = [row | {"word": f"new {row['word']}"} for row in ROWS]
    result = commands.evaluate(run, compare=False)
    commands.evaluate(run, data=new, compare=False)
    held_out = commands.evaluate(run, data=[*ROWS, *new[:2]], compare=False)
    evaluate(run, data=ROWS)
    merge(run, "merged")
    assert "1 test prompt, at step 90" in (run / "report.html").read_text()
    assert "Route other" not in (run / "report.html").read_text()  # it has no sample answers
    for folder in (run / "adapter", Path("merged")):
        card = ModelCard.load(folder / "README.md")
        found = {
            one.dataset_name: one.metric_value for one in card.data.eval_results if one.metric_type == "exact_match"
        }
        assert found == {
            "Test prompts (1)": result["tuned"]["exact_match"],
            "Held-out prompts (2)": held_out["tuned"]["exact_match"],
        }
        assert not any(word in str(card) for word in ("Route", "team", "post", "Be brief", "held.jsonl"))
        assert card.text.count("## Results") == 1 and "| Peak learning rate | 0.01 |" in card.text


def test_no_evaluation_replaces_one_of_other_rows_or_options_or_a_file_of_the_users(run, base_folder):
    other = fit(base_folder, Path("other"), tiny.write_chats(Path("chats.jsonl"), 2), "--trainer.max_steps", 1)
    evaluate = partial(commands.evaluate, compare=False)
    evaluate(run)
    (gold := run / "evaluation/gold.json").write_text(json.dumps(HELD[-1:]))
    kept = {file: file.read_bytes() for file in [*(run / "evaluation").iterdir(), run / "adapter/README.md"]}
    evaluate(run, max_rows=1, max_new_tokens=1)
    evaluate(run, data=gold, system="Be rude.")
    assert evaluate(run, other, compare=False, max_new_tokens=1)["runs"][1]["options"]["rows_of"] == str(run)
    assert {file: file.read_bytes() for file in kept} == kept
    assert "Evaluated with --system Be rude." in (run / "report.html").read_text()
    assert "Test prompts" not in (other / "adapter/README.md").read_text()

    files = [
        evaluate(run, data=data)["answers"] for data in (gold, write_jsonl(Path("test.jsonl"), HELD[-1:]), gold, None)
    ]
    assert len(set(files)) == 3 and Path(files[-1]).name == "test.jsonl" and gold.read_bytes() == kept[gold]


def test_a_model_that_calls_a_tool_for_no_reason_is_caught_even_if_no_reference_calls_one(base_folder):
    rows = [{"messages": turns("Hi", "Hello to you too."), "tools": TOOLS}]
    run = fit(base_folder, Path("tools"), write_jsonl(Path("rows.jsonl"), rows), "--data.chat_template", "plain")
    assert "no_call" in evaluate(run, data=rows, max_new_tokens=1)["tuned"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min exact_match=90", "lies between 0 and 1"),
        ("--min exact_match", "give a metric and a number"),
        ("--min accuracy=0.5", "accuracy, which is not among the metrics: exact_match, json_valid"),
        ("--min tool_name=0.5", "needs a reference that is a tool call"),
        ("--metrics torchmetrics.text.WordErrorRate --min word_error_rate=0.5", "A lower word_error_rate is better"),
        ("--metrics f1", "Unknown metric 'f1'"),
        ("--data absent.jsonl", "absent.jsonl"),
        ("--data text.txt", "they are plain text"),
        ("--data bad.jsonl", "bad.jsonl, line 2"),
        ("--data bad.jsonl --on_bad_row skip --out bad.jsonl", "bad.jsonl exists, and is not as evaluate writes it"),
        ("--out run", "is not as evaluate writes it"),
        ("--data seen.jsonl --min exact_match=0.5", "All 6 prompts of seen.jsonl were trained on"),
        ("--data unshaped.jsonl", "line 1: training built its rows from the columns"),
        ("--system Hi", "are for the rows of --data"),
        ("--max_rows 0", "max_rows must be a whole number"),
    ],
)
def test_a_mistake_is_named_before_any_weights_load(flags, message, run, capsys, monkeypatch):
    monkeypatch.setattr("lightning_lora._inference.model.load_weights", None)
    write_jsonl(Path("seen.jsonl"), ROWS)
    write_jsonl(Path("unshaped.jsonl"), [{"prompt": "parcel", "completion": "post"}])
    Path("text.txt").write_text("Only some words.")
    bad = write_jsonl(Path("bad.jsonl"), [HELD[-1], {"word": "box"}]).read_text()
    assert message in cli(capsys, "evaluate", run, *flags.split(), status=2).err
    assert Path("bad.jsonl").read_text() == bad and not (run / "evaluation").exists()


def test_a_users_text_stays_text_in_the_terminal(run, capsys):
    rows = [{"prompt": f"Route [red]\x1b[2J{index}", "completion": f"[/b]{index % 2}"} for index in range(4)]
    printed = cli(capsys, "evaluate", run, "--data", write_jsonl(Path("odd.jsonl"), rows), "--max_new_tokens", 2).out
    assert "[red]\\x1b[2J0" in printed and "\x1b" not in printed
    assert ["[/b]1", "0", "0", "2"] in [line.split() for line in printed.splitlines()]
