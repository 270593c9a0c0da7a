"""Whatever runs an adapter prompts it as training did. Stock transformers is the judge."""

import json
from datetime import date
from pathlib import Path

import pytest
import transformers

from lightning_lora import InstructionDataModule, LoRAModule, commands
from lightning_lora._chat.conversation import Conversation
from lightning_lora._chat.prompter import Prompter
from lightning_lora._export.saved import SavedModel
from lightning_lora.errors import UserError
from tests import exports, runs, tiny
from tests.data.samples import turns, write_jsonl
from tests.exports import cli

SYSTEM = 'Say "it" {{ 1 + 1 }} {# #} \\n\nas it\'s meant, 東京.'
TEMPLATE = (
    "{{ mood }} {{ strftime_now('%d %b %Y') }}{% if enable_thinking is not false %} think{% endif %}"
    + tiny.tokenizer().chat_template
)
TICKETS = [{"subject": f"Box {index}", "team": ("pay", "post")[index % 2]} for index in range(6)]
COLUMNS = {"prompt": "Route {subject}", "response": "team"}


def chats(name, *systems):
    rows = [{"messages": turns(f"Q{index}", "A", system=system)} for index, system in enumerate(systems)]
    return write_jsonl(Path(name), rows)


def our_prompt(model, **options):
    saved = SavedModel(model, None, None, False)
    return saved.tokenizer.decode(Prompter(saved.tokenizer, saved.record.prompt).encode(Conversation("Hi", **options)))


def stock_prompt(folder, system=None, **arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(
        turns("Hi", system=system), add_generation_prompt=True, tokenize=False, **arguments
    )


def first_example(capsys, *flags):
    printed = cli(capsys, "preview", "--json", *flags).out
    return tiny.tokenizer().decode(json.loads(printed.splitlines()[0])["input_ids"])


@pytest.mark.parametrize("given_as", ["rows", "flag", "column"])
def test_a_shared_system_prompt_reaches_every_export(given_as, fit, base):
    train = chats("rows.jsonl", *[SYSTEM if given_as == "rows" else None] * 4)
    if given_as == "column":
        write_jsonl(train, [{"system": SYSTEM, "prompt": f"Q{index}", "completion": "A"} for index in range(4)])
    run = fit("run", *(["--data.system", SYSTEM] if given_as == "flag" else []), train=train)
    commands.merge(run, "merged")
    commands.export(run / "checkpoints/last.ckpt", "exported")
    expected = stock_prompt(base, SYSTEM)
    for folder in (run / "adapter", "merged", "exported"):
        assert our_prompt(folder) == stock_prompt(folder) == expected
        assert our_prompt(folder, system="Other.") == stock_prompt(folder, "Other.") == stock_prompt(base, "Other.")
        assert commands.verify(folder)["passed"]
    assert our_prompt(run, system="") == stock_prompt(base)
    module = LoRAModule.load_from_checkpoint(run / "checkpoints/last.ckpt")
    assert module.generate("Hi", max_new_tokens=6) == exports.stock_answer(
        exports.load("merged"), tiny.tokenizer(), turns("Hi", system=SYSTEM), 6
    )


@pytest.mark.parametrize(
    ("systems", "expected"),
    [
        (["S"] * 9 + ["S "], "S"),
        (["S"] * 9 + [None], None),
        (["S"] * 6 + ["T"] * 4, None),
        ([f"Document {index}" for index in range(30)], None),
    ],
)
def test_only_a_system_prompt_of_nearly_all_rows_is_the_default(systems, expected, fit, base):
    assert our_prompt(fit("run", train=chats("rows.jsonl", *systems))) == stock_prompt(base, expected)


def test_where_each_file_has_its_own_system_prompt_one_must_be_chosen(fit):
    run = fit("run", train=json.dumps([str(chats("a.jsonl", "Add.", "Add.")), str(chats("b.jsonl", "Cut.", "Cut."))]))
    with pytest.raises(UserError, match=r"its own system prompt \('Add.' or 'Cut.'\)"):
        commands.generate(run, "Hi")
    assert commands.generate(run, "Hi", system="Add.", max_new_tokens=1)


def test_the_templates_arguments_and_date_reach_every_export_and_a_later_stage(base, chats_file, capsys):
    arguments = {"mood": "glad", "enable_thinking": False}
    data = InstructionDataModule(chats_file, chat_template=TEMPLATE, chat_template_kwargs=arguments)
    data._date = date(1999, 2, 3)
    runs.trainer(max_steps=1).fit(module := LoRAModule(base, lr=0.01, dtype="float32"), data)
    module.save_adapter("adapter")
    commands.merge("adapter", "merged")
    for folder in ("adapter", "merged"):
        assert our_prompt(folder) == stock_prompt(folder) == "glad 03 Feb 1999" + stock_prompt(base)
        assert stock_prompt(folder, mood="sad").startswith("sad 03 Feb 1999<")
    assert first_example(capsys, "--model.adapter", "adapter", "--data.train", chats_file).startswith(
        "glad 03 Feb 1999<"
    )


def test_verify_fails_for_a_merged_model_whose_template_has_lost_the_system_prompt(fit, base):
    commands.merge(fit("run", "--data.system", "Be brief."), "merged")
    Path("merged/chat_template.jinja").write_text((base / "chat_template.jinja").read_text())
    assert [check["name"] for check in commands.verify("merged")["checks"] if check["passed"] is False] == ["prompt"]


def test_a_merged_model_keeps_its_defaults_as_the_base_of_another_run(fit, base):
    commands.merge(fit("first", "--data.system", "Be brief."), "merged")
    second = fit("second", base="merged")
    assert our_prompt(second) == stock_prompt(second / "adapter") == stock_prompt(base, "Be brief.")
    assert commands.verify(second)["passed"]


@pytest.fixture
def router(fit):
    flags = ["--data.columns", json.dumps(COLUMNS), "--data.system", "Be brief."]
    return fit("router", *flags, train=write_jsonl(Path("tickets.jsonl"), TICKETS))


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        (TICKETS[1], [], ("Be brief.", "Route Box 1", "post")),
        (TICKETS[1], ["--data.system", "Go."], ("Go.", "Route Box 1", "post")),
        (TICKETS[1], ["--data.system", ""], (None, "Route Box 1", "post")),
        (TICKETS[1], ["--data.columns", "{prompt: team, response: subject}"], ("Be brief.", "post", "Box 1")),
        ({"subject": "Van", "answer": "post"}, [], ("Be brief.", "Route Van", "post")),
        ({"prompt": "Hi", "completion": "Yes"}, [], ("Be brief.", "Hi", "Yes")),
        (
            {"subject": "Van", "chosen": "a", "rejected": "b"},
            ["--model.objective", "dpo"],
            ("Be brief.", "Route Van", "a"),
        ),
        ({"subject": "Van", "team": "a", "label": True}, ["--model.objective", "kto"], ("Be brief.", "Route Van", "a")),
    ],
)
def test_a_later_stage_inherits_what_it_is_not_given(row, flags, expected, router, capsys):
    system, *texts = expected
    found = first_example(
        capsys, "--model.adapter", router, "--data.train", write_jsonl(Path("new.jsonl"), [row]), *flags
    )
    assert found == tiny.tokenizer().apply_chat_template(turns(*texts, system=system), tokenize=False)


def test_rows_that_would_turn_a_task_into_plain_text_are_refused(router, capsys):
    rows = write_jsonl(Path("new.jsonl"), [{"text": "Box", "queue": "post"}])
    printed = cli(capsys, "preview", "--model.adapter", router, "--data.train", rows, status=2)
    assert 'would be learned as plain text, without "queue"' in printed.err


def test_an_inherited_format_lasts_through_a_resume_without_the_first_adapter(router, fit, tmp_path):
    second = fit("second", "--model.adapter", router, base=None, train="tickets.jsonl")
    checkpoint = second / "checkpoints/last.ckpt"
    router.rename(tmp_path / "gone")
    module = LoRAModule.load_from_checkpoint(checkpoint)
    runs.trainer(max_steps=3).fit(module, InstructionDataModule("tickets.jsonl"), ckpt_path=checkpoint)
    module.save_adapter("third")
    assert "Be brief." in stock_prompt("third")


def test_prompts_that_lack_the_words_of_training_are_refused(router):
    Path("bare.txt").write_text("Box 9\n")
    Path("whole.txt").write_text("Route Box 9\n")
    with pytest.raises(UserError, match="lacks the words that training put around its text"):
        commands.generate(router, prompts="bare.txt")
    assert commands.generate(router, prompts="whole.txt", max_new_tokens=1)[0]["prompt"] == "Route Box 9"
