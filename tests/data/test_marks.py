"""What a file says not to learn is not learned, and advice is safe to follow. The sample text is model-written."""

import json
import re

import pytest

from lightning_lora.errors import UserError
from tests.data.samples import TOOLS, learned, make_tokenizer, own_ids, pairs, prepared, turns, write_jsonl
from tests.data.samples import examples as examples_of


def answers(rows, tokenizer, **arguments):
    return [
        text.removesuffix("<|im_end|>")
        for row in learned(prepared(rows, tokenizer, **arguments), tokenizer)
        for text in row
    ]


def retried(flags):
    messages = turns("2+2?", "Five.", "Again.", "Four.")
    messages[1] |= flags
    return {"messages": messages}


@pytest.mark.parametrize(
    ("name", "off", "on"),
    [
        ("loss", False, True),
        ("train", "False", "true"),
        ("loss_mask", 0, 1),
        ("loss_weight", 0.0, 1.0),
        ("Training", False, None),
        ("masked", True, False),
        ("label", False, "greeting"),
    ],
)
def test_a_flag_on_a_turn_decides_whether_it_is_learned(name, off, on, tokenizer):
    assert answers([retried({name: off})], tokenizer) == ["Four."]
    assert answers([retried({name: on})], tokenizer) == ["Five.", "Four."]


def test_flags_on_parts_on_pairs_and_beside_the_turns_count_too(tokenizer):
    rows = [
        retried({"content": [{"type": "text", "text": "Five.", "weight": 0}]}),
        retried({}) | {"loss_mask": [0, 0, 0, 1]},
        {"conversation": [{"input": "2+2?", "output": "Five.", "loss": False}, {"input": "Again.", "output": "Four."}]},
    ]
    assert answers(rows, tokenizer) == ["Four."] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"loss_weight": 0.5}, "must be 0 or 1"),
        ({"mask": True}, "could mean either"),
        ({"content": [{"text": "Fi", "train": False}, {"text": "ve."}]}, "whole or not at all"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_a_bad_row(flags, message, tokenizer):
    with pytest.raises(UserError, match=message):
        prepared([retried(flags)], tokenizer)


def labelled(*rows, name="label"):
    return [{"prompt": prompt, "completion": answer, name: label} for prompt, answer, label in rows]


@pytest.mark.parametrize(
    "rows",
    [
        labelled(("2+2?", "Five.", False), ("1+3?", "Four.", True)),
        labelled(("2+2?", "Five.", "FALSE"), ("1+3?", "Four.", "TRUE")),
        labelled(("2+2?", "Five.", 0), ("2+2?", "Four.", 1)),
        labelled(("2+2?", "Five.", -1), ("2+2?", "Four.", 1)),
        labelled(
            *((json.dumps(turns("2+2?")), json.dumps(turns("", a)[1:]), a == "Four.") for a in ("Five.", "Four."))
        ),
        labelled(("2+2?", "Five.", 0), ("1+3?", "Four.", 1), name="kto_tag"),
        labelled(("2+2?", "Five.", 0.0), ("1+3?", "Four.", 1.0), name="weight"),
        [{"messages": turns("2+2?", answer), "label": answer == "Four."} for answer in ("Five.", "Four.")],
    ],
)
@pytest.mark.parametrize("named", [False, True])
def test_a_row_with_a_false_verdict_is_left_out_and_counted(rows, named, tokenizer, caplog):
    columns = {"messages": "messages"} if "messages" in rows[0] else {"prompt": "prompt", "response": "completion"}
    data = prepared(rows, tokenizer, columns=columns if named else None)
    assert learned(data, tokenizer) == [["Four.<|im_end|>"]] and data.describe()["unwanted"] == 1
    assert "1 of 2 rows: left out" in caplog.text


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        (labelled(("Dull.", "negative", 0), ("Fun.", "positive", 1), ("Slow.", "negative", 0)), None),
        (labelled(("Dull.", "Sorry.", 0), ("Fun.", "Thanks.", 2)), None),
        (labelled(("Is it?", "No.", False), ("And this?", "Yes.", True)), None),
        (labelled(("Win!", "x", False), ("Hi.", "x", True)), {"prompt": "prompt", "response": "label"}),
        (labelled(("Win!", "spam", False), ("Hi.", "ham", True)), {"label": None}),
    ],
)
def test_a_label_that_is_a_class_is_left_alone(rows, columns, tokenizer, caplog):
    assert len(answers(rows, tokenizer, columns=columns)) == len(rows) and "label" not in caplog.text


def test_a_label_that_could_be_either_is_refused_with_a_way_to_say_which(tokenizer):
    rows = labelled(("a", "One.", 0), ("b", "Two.", 1), ("c", "Three.", 0))
    with pytest.raises(UserError, match='"label": "label"'):
        answers(rows, tokenizer)
    assert answers(rows, tokenizer, columns={"label": "label"}) == ["Two."]


def test_one_odd_row_does_not_change_what_the_labels_mean(tokenizer):
    verdicts = labelled(*((f"Q{n}", f"A{n}", n % 2 == 0) for n in range(20)), ("x", "y", "N/A"))
    assert prepared(verdicts, tokenizer).describe()["unwanted"] == 10
    classes = labelled(*((f"Q{n}", f"A{n}", n % 2) for n in range(20)), ("Q0", "y", 1))
    with pytest.raises(UserError, match="may mark a bad answer, or be a class"):
        prepared(classes, tokenizer)
    claims = labelled(("Dent?", "None.", 0), name="loss")
    assert answers(claims, tokenizer, columns={"label": None}) == ["None."]


@pytest.mark.parametrize("asked", [turns("2+2?"), turns("Hi", "Hello", "2+2?")])
def test_a_chat_whose_answer_is_in_another_column_says_how_to_learn_it(asked, tokenizer):
    rows = [{"messages": asked, "response": "Four."}]
    with pytest.raises(UserError, match="does not end with an answer") as error:
        prepared(rows, tokenizer)
    assert answers(rows, tokenizer, columns=json.loads(re.search("'({.*})'", str(error.value))[1])) == ["Four."]


def as_turn(text):
    return {"from": "gpt", "value": text}


@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be brief.", "question": "2+2?", "chosen": "Four.", "rejected": "Five."},
        {"conversations": turns("Hi", "Hello", "2+2?"), "chosen": as_turn("Four."), "rejected": as_turn("Five.")},
        {"conversations": turns("2+2?"), "chosen": as_turn("Four."), "rejected": as_turn("Five.")},
        {"prompt": "2+2?", "chosen": turns("2+2?", "Four."), "rejected": turns("2+2?", "Five.")},
        {"prompt": "2+2?", "chosen": turns("2+2?", "Four.", system="Be brief."), "rejected": turns("2+2?", "Five.")},
        {"instruction": "Add.", "input": "2+2?", "chosen": "Four.", "rejected": "Five."},
        {
            "input": {"messages": turns("2+2?")},
            "preferred_output": turns("", "Four.")[1:],
            "non_preferred_output": turns("", "Five.")[1:],
        },
        {"chosen": turns("2+2?", "Four."), "rejected": turns("2+2?", "Five.")},
    ],
)
def test_preference_rows_are_known_and_their_advice_learns_the_chosen_answer(row, tokenizer):
    with pytest.raises(UserError, match="preference data") as error:
        prepared([row], tokenizer)
    assert "on_bad_row" not in str(error.value)
    columns = json.loads(re.search("'({.*})'", str(error.value))[1])
    assert answers([row], tokenizer, columns=columns) == ["Four."]
    assert tokenizer.decode(examples_of(prepared([row], tokenizer, columns=columns))[0][0]).count("2+2?") == 1


def test_a_preference_row_with_an_ordinary_answer_learns_that(tokenizer):
    row = {"instruction": "2+2?", "output": "4", "chosen": "Four, please.", "rejected": "Five."}
    assert answers([row], tokenizer) == ["4"]


@pytest.mark.parametrize("media", [{"images": ["a.jpg"]}, {"Audio": {"path": "a.wav"}}, {"video_url": "a.mp4"}])
def test_a_row_with_media_is_bad_unless_its_text_is_named(media, tokenizer):
    row = {"question": "What is it?", "answer": "A boat."}
    with pytest.raises(UserError, match="which the model would never see"):
        prepared([row | media], tokenizer)
    assert answers([row | media], tokenizer, columns={"prompt": "question", "response": "answer"}) == ["A boat."]
    assert answers([row | {"images": [], "audio": None, "video_id": "7"}], tokenizer) == ["A boat."]


def test_no_second_stop_token_is_added(tokenizer):
    for text in ("Four.<|im_end|>\n", "Four.<eos>\n", "Four.<eos>"):
        assert examples_of(prepared([{"text": text}], tokenizer))[0][0] == tokenizer.encode(text)
    for stop in ("<|im_end|>", "<eos>\n"):
        found = examples_of(prepared([{"prompt": "2+2?", "completion": f"Four.{stop}"}], tokenizer))
        assert found[0][0] == own_ids(tokenizer, turns("2+2?", "Four."))


@pytest.mark.parametrize(("system", "count"), [(f"Use: {json.dumps(TOOLS)}", 1), ('Say {"name": "tide"}.', 1)])
def test_tools_are_shown_once(system, count, tokenizer):
    data = prepared(
        [{"messages": turns("Hi", "Hello", system=system), "tools": TOOLS}], tokenizer, chat_template="chatml"
    )
    assert tokenizer.decode(examples_of(data)[0][0]).count("Next high water.") == count


def test_a_template_that_needs_tools_works_for_rows_that_have_them(tokenizer):
    needy = make_tokenizer("{% for t in tools %}{{ t | tojson }}{% endfor %}" + tokenizer.chat_template)
    row = {"messages": turns("Hi", "Hello"), "tools": TOOLS}
    assert examples_of(prepared([row], needy))[0][0] == own_ids(needy, row["messages"], tools=TOOLS)
    with pytest.raises(UserError, match="template refuses it"):
        prepared(pairs(1), needy)


@pytest.mark.parametrize("lost", [None, ""])
def test_rows_without_their_instruction_are_counted(lost, tokenizer):
    rows = [{"instruction": text, "input": "Tide.", "output": "Marée."} for text in (lost, "Translate.", "Again.")]
    assert prepared(rows, tokenizer).describe()["no_instruction"] == 1


def test_advice_names_no_column_by_guess_and_skipping_only_where_rows_would_be_left(tokenizer, tmp_path):
    ticket = {"ticket_id": "7", "subject": "Late", "body": "Where is it?", "reply": "On its way."}
    with pytest.raises(UserError, match='"prompt": "COLUMN", "response": "COLUMN"') as error:
        prepared(write_jsonl(tmp_path / "all.jsonl", [ticket] * 3), tokenizer)
    assert "on_bad_row" not in str(error.value)
    with pytest.raises(UserError, match=r"(?s)line 1.*on_bad_row skip"):
        prepared(write_jsonl(tmp_path / "some.jsonl", [ticket, ticket, *pairs(1)]), tokenizer)
