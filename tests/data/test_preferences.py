"""Preference rows in the forms that are published, and what is learned from each."""

import csv
import json

import pytest

from lightning_lora.commands import preview
from lightning_lora.errors import UserError
from tests import tiny


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def shown(base, rows, objective="dpo", **options):
    """Each answer with its prompt, and with brackets around what has loss."""
    result = preview(str(base), rows, objective=objective, val_fraction=0, **options)
    sides = [side for example in result for side in (example, example.rejected) if side]
    return ["".join(f"[{text}]" if loss else text for text, loss in result.segments(side)) for side in sides]


def pair_after(prompt):
    return [f"{prompt}<|assistant|>[{answer}<|end|>]" for answer in ("It is 4.", "It is 5.")]


ANSWERS = {"chosen": "It is 4.", "rejected": "It is 5."}
ASKED, SYSTEM = "<|user|>2+2?<|end|>", {"role": "system", "content": "Be brief."}
EARLIER, EARLIER_TEXT = [user("Hi"), bot("Hello")], "<|user|>Hi<|end|><|assistant|>Hello<|end|>"
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: 2+2?\n\nAssistant:"


def each(make):
    return {side: make(text) for side, text in ANSWERS.items()}


ONE_TURN = {
    "strings": {"prompt": "2+2?"} | ANSWERS,
    "turn lists": {"prompt": [user("2+2?")]} | each(lambda text: [bot(text)]),
    "a text and turns": {"prompt": "2+2?"} | each(lambda text: [bot(text)]),
    "whole": each(lambda text: [user("2+2?"), bot(text)]),
    "whole, and the prompt": {"prompt": "2+2?"} | each(lambda text: [user("2+2?"), bot(text)]),
    "whole, and the prompt's turns": {"prompt": [user("2+2?")]} | each(lambda text: [user("2+2?"), bot(text)]),
    "ultrafeedback": {"prompt": "2+2?", "messages": [user("2+2?"), bot("It is 4.")], "score_chosen": 8}
    | each(lambda text: [user("2+2?"), bot(text)]),
    "alpaca": {"instruction": "2+2?", "input": "", "output": "Four."} | ANSWERS,
    "messages with the chosen answer": {"messages": [user("2+2?"), bot("It is 4.")]} | ANSWERS,
    "other names": {"Question": "2+2?", "chosen_response": "It is 4.", "rejected_response": "It is 5."}
    | {"chosen_model": "a", "rejected_model": "b"},
    "the prompt in both texts": {"prompt": "2+2?"} | each(lambda text: f"2+2? {text}"),
    "openai": {
        "input": {"messages": [user("2+2?")], "tools": [], "parallel_tool_calls": True},
        "preferred_output": [bot("It is 4.")],
        "non_preferred_output": [bot("It is 5.")],
    },
}
TWO_TURNS = {
    "whole": each(lambda text: [*EARLIER, user("2+2?"), bot(text)]),
    "whole, and the first question": {"prompt": "Hi"} | each(lambda text: [*EARLIER, user("2+2?"), bot(text)]),
    "whole, and the last question": {"prompt": "2+2?"} | each(lambda text: [*EARLIER, user("2+2?"), bot(text)]),
    "continued": {"prompt": [user("Hi")]} | each(lambda text: [bot("Hello"), user("2+2?"), bot(text)]),
    "history": {"instruction": "2+2?", "history": [["Hi", "Hello"]]} | ANSWERS,
    "sharegpt": {
        "conversations": [{"from": who, "value": text} for who, text in [("human", "Hi"), ("gpt", "Hello")]]
        + [{"from": "human", "value": "2+2?"}]
    }
    | each(lambda text: {"from": "gpt", "value": text}),
    "transcripts": each(lambda text: f"{TRANSCRIPT} {text}"),
    "transcripts from Windows": each(lambda text: f"{TRANSCRIPT} {text}".strip().replace("\n", "\r\n")),
    "a transcript as the prompt": {"prompt": TRANSCRIPT} | each(lambda text: f" {text}"),
}


@pytest.mark.parametrize("form", ONE_TURN)
def test_every_form_gives_the_same_pair(form, base_folder):
    assert shown(base_folder, [ONE_TURN[form]]) == pair_after(ASKED)


@pytest.mark.parametrize("form", TWO_TURNS)
def test_only_the_turn_that_differs_is_compared(form, base_folder):
    assert shown(base_folder, [TWO_TURNS[form]]) == pair_after(EARLIER_TEXT + ASKED)


def test_one_file_may_mix_forms_and_a_csv_may_hold_turns(base_folder, tmp_path):
    assert shown(base_folder, list(ONE_TURN.values())) == pair_after(ASKED) * len(ONE_TURN)
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(ANSWERS), map(json.dumps, TWO_TURNS["whole"].values())])
    assert shown(base_folder, tmp_path / "pairs.csv") == pair_after(EARLIER_TEXT + ASKED)


def test_system_prompts_and_named_columns(base_folder):
    expected = pair_after(f"<|system|>Be brief.<|end|>{ASKED}")
    assert shown(base_folder, [{"system": "Be brief.", "question": "2+2?"} | ANSWERS]) == expected
    assert shown(base_folder, [ONE_TURN["whole"]], system="Be brief.") == expected
    assert shown(base_folder, [ONE_TURN["whole"] | {"prompt": [SYSTEM, user("2+2?")]}]) == expected
    columns = {"prompt": "{a}+{a}?", "chosen": "good", "rejected": "It is {bad}."}
    assert shown(base_folder, [{"a": 2, "good": "It is 4.", "bad": 5}], columns=columns) == pair_after(ASKED)


def test_conversations_that_part_early_are_compared_from_there(base_folder):
    row = {side: [user("2+2?"), bot(text), user("Sure?"), bot("Yes.")] for side, text in ANSWERS.items()}
    rest = "<|user|>Sure?<|end|><|assistant|>[Yes.<|end|>]"
    assert shown(base_folder, [row]) == [text + rest for text in pair_after(ASKED)]


def test_tools_are_shown_and_a_call_is_an_answer(base_folder):
    tool = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": "{}"}}]}
    row = ONE_TURN["openai"] | {"input": {"messages": [user("2+2?")], "tools": [tool]}, "preferred_output": [call]}
    chosen, rejected = shown(base_folder, [row], chat_template="plain")
    as_supervised = {"messages": [user("2+2?"), call], "tools": [tool]}
    assert [chosen] == shown(base_folder, [as_supervised], "sft", chat_template="plain")
    assert '"add"' in rejected and "[It is 5." in rejected


def test_texts_with_no_prompt_are_plain_text(base_folder, caplog):
    assert shown(base_folder, [ANSWERS]) == ["It is [4.<|end|>]", "It is [5.<|end|>]"]
    assert "read as plain text" in caplog.text


def test_pairs_that_do_not_differ_are_dropped_and_counted(base_folder):
    rows = [
        ONE_TURN["strings"],
        {"prompt": "2+2?", "chosen": "4", "rejected": "4"},
        {"prompt": "2+2?", "chosen": "4", "rejected": "4<|end|>"},
        {"prompt": "2+2?", "chosen": "Well, " * 9 + "4", "rejected": "Well, " * 9 + "5"},
        {"prompt": "2+2? " * 9} | ANSWERS,
        {"prompt": "2+2?", "chosen": "4", "rejected": "Well, " * 9},
    ]
    found = preview(str(base_folder), rows, objective="dpo", max_length=30, val_fraction=0).description
    counts = [found[name] for name in ("train_examples", "identical", "identical_when_cut", "dropped", "cut")]
    assert counts == [2, 2, 1, 1, 1]
    with pytest.raises(UserError, match="the answers differ only beyond max_length"):
        shown(base_folder, rows[3:4], max_length=30)
    with pytest.raises(UserError, match="the chosen answer is the rejected one"):
        shown(base_folder, rows[1:2])


@pytest.mark.parametrize(
    "rows",
    [
        [ONE_TURN["strings"]],
        [{"prompt": "2+2?", "completion": text, "label": side == "chosen"} for side, text in ANSWERS.items()],
        [{"instruction": "2+2?", "output": text, "kto_tag": int(side == "chosen")} for side, text in ANSWERS.items()],
        [
            {"prompt": "2+2?", "completion": f"It is {n}.", "label": word}
            for n, word in ((4, "Good"), (5, "thumbs down"))
        ],
        [{"messages": [user("2+2?"), bot(text)], "label": str(side == "chosen")} for side, text in ANSWERS.items()],
    ],
)
def test_kto_takes_labels_or_pairs(rows, base_folder):
    assert shown(base_folder, rows, "kto") == pair_after(ASKED)
    assert [example.desirable for example in preview(str(base_folder), rows, objective="kto")] == [True, False]


def test_a_label_is_for_the_last_answer_alone(base_folder, caplog):
    row = {"messages": [*EARLIER, user("2+2?"), bot("It is 5.")], "thumb": 0}
    assert shown(base_folder, [row], "kto", columns={"label": "thumb"}) == pair_after(EARLIER_TEXT + ASKED)[1:]
    assert "Every answer in training is undesirable" in caplog.text


@pytest.mark.parametrize(
    ("objective", "row", "message"),
    [
        ("sft", ONE_TURN["strings"], "--model.objective dpo"),
        ("sft", TWO_TURNS["transcripts"], "--model.objective dpo"),
        ("dpo", {"prompt": "2+2?", "completion": "4"}, "--model.objective sft"),
        ("dpo", {"text": "Some words."}, "--model.objective sft"),
        ("kto", {"prompt": "2+2?", "completion": "4"}, "no label.*--model.objective sft"),
        ("dpo", {"prompt": "2+2?", "completion": "4", "label": True}, "--model.objective kto"),
        ("kto", {"prompt": "2+2?", "completion": "4", "label": "maths"}, "must be true or false.*not 'maths'"),
        ("dpo", {"prompt": "2+2?", "response_0": "4", "response_1": "5", "better_response_id": 0}, "row to row"),
        ("dpo", {"history": "2+2?", "human_ref_A": "4", "human_ref_B": "5", "labels": 1}, "row to row"),
        ("dpo", {"prompt": "2+2?", "response1": "4", "response2": "5", "overall_preference": -2}, "row to row"),
        ("dpo", {"q": "2+2?", "a": "4", "b": "5"}, '"chosen": "COLUMN"'),
        ("dpo", {"task": "What is 2+2?"} | ANSWERS, "no prompt that is known"),
        ("dpo", {"prompt": "2+2?", "question": "3+1?"} | ANSWERS, "could be the prompt"),
        ("dpo", {"prompt": ""} | ANSWERS, '"prompt" is empty'),
        ("dpo", ONE_TURN["strings"] | {"rejected": " "}, '"rejected" is empty'),
        ("dpo", ONE_TURN["whole"] | {"rejected": [user("3+3?"), bot("5")]}, "first differ in a user turn"),
        ("dpo", ONE_TURN["whole"] | {"prompt": "Name a colour."}, "the row's prompt is not in them"),
        ("dpo", {"messages": [user("2+2?"), bot("Four.")]} | ANSWERS, "an answer of its own"),
        ("dpo", ONE_TURN["strings"] | {"image": "a.png"}, "would never see"),
    ],
)
def test_a_row_that_does_not_suit_gets_its_cause(objective, row, message, base_folder):
    with pytest.raises(UserError, match=message):
        shown(base_folder, [row], objective)


def test_supervised_training_says_that_it_leaves_the_preference_unused(base_folder, caplog):
    assert shown(base_folder, [ONE_TURN["alpaca"]], "sft") == [f"{ASKED}<|assistant|>[Four.<|end|>]"]
    assert "--model.objective dpo" in caplog.text
    with pytest.raises(UserError, match=r"--model\.objective dpo"):
        shown(base_folder, [ONE_TURN["strings"]], "sft", columns={name: name for name in ONE_TURN["strings"]})


def test_the_published_pairs(base_folder):
    if not (file := tiny.SHARED_DATA / "rasbt_preferences.json").exists():
        pytest.skip("The public datasets are not here.")
    found = preview(str(base_folder), file, objective="dpo").description
    assert (found["identical"], found["train_examples"] + found["val_examples"]) == (6, 1094)
