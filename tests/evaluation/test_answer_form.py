"""Which labels or schema a run's answers have, and the grammar of those."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer, grammar_from

from lightning_lora import InstructionDataModule
from lightning_lora._generation.grammar import grammar_of
from lightning_lora._stored.adapter_record import AnswerForm
from lightning_lora.data._module import corpus_of
from lightning_lora.data._schema import Seen, schema_of
from tests import tiny
from tests.data.samples import write_jsonl
from tests.evaluation.conftest import TEAMS, extracted, labelled

TOKENS = LLTokenizer("byte")
TEXTS = st.text('ab"\\\né😀 ', max_size=3)
SCALARS = st.none() | st.booleans() | st.integers(-99, 99) | st.floats(-1e30, 1e30) | TEXTS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3))


def form_of(train, **options):
    return corpus_of(InstructionDataModule(train, tokenizer=tiny.tokenizer(), **options)).answer_form


def admits(form, text):
    matcher = LLMatcher(TOKENS, grammar_from("gbnf", grammar_of(form)), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(TOKENS.tokenize_str(text)) and matcher.is_accepting()


def rows_of(answers):
    return [{"prompt": f"Row {n}", "completion": answer} for n, answer in enumerate(answers)]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(VALUES, min_size=1, max_size=5), st.sampled_from([None, 2]), st.booleans())
def test_every_answer_follows_the_schema_and_the_grammar(values, indent, escapes):
    texts = [json.dumps(value, indent=indent, ensure_ascii=escapes, sort_keys=True) for value in values]
    schema = schema_of([Seen(json.loads(text), "") for text in texts])
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
        assert admits(AnswerForm(schema=schema), text)


def test_an_optional_key_keeps_its_place_and_only_choices_are_closed():
    form = form_of(extracted(range(1, 40)))
    assert list(form.schema["properties"]) == ["team", "note", "urgent"] and not form.labels
    assert admits(form, '{"team": "post", "note": "anything", "urgent": true}')
    for wrong in ('{"team": "sales", "urgent": true}', '{"team": "post"}', '{"team": "post", "urgent": 1}', "post"):
        assert not admits(form, wrong)


def test_a_value_that_is_copied_from_the_prompt_or_counted_may_be_a_new_one():
    cities = ["Oslo", "Lima", "Rome"] * 10
    rows = [
        {"prompt": f"{n} to {city}", "completion": json.dumps({"to": city, "n": 1})} for n, city in enumerate(cities)
    ]
    assert admits(form_of(rows), '{"to": "Accra", "n": 2.5}')
    listed = [row | {"prompt": f"{n}: Oslo, Lima or Rome?"} for n, row in enumerate(rows)]
    assert not admits(form_of(listed), '{"to": "Accra", "n": 1}')


def test_keys_that_are_data_stay_open_and_a_fence_is_kept():
    form = form_of(rows_of(f'```json\n{{"name{n}": {n}}}\n```' for n in range(20)))
    assert admits(form, '```json\n{"other": 3}\n```') and not admits(form, '{"other": 3}')


def test_labels_are_found_beside_general_chats(tmp_path):
    chats = write_jsonl(tmp_path / "chats.jsonl", rows_of(f"Text {n}" for n in range(90)))
    form = form_of([{"path": labelled(range(5)), "name": "task"}, {"path": str(chats)}])
    assert [label.text for label in form.labels] == sorted(TEAMS.values())
    assert all(admits(form, label) for label in TEAMS.values()) and not admits(form, "card_")


@pytest.mark.parametrize(
    "answers",
    [
        [f"Text {n}" for n in range(30)],
        ["I do not know"] * 40 + [f"PIN {n}" for n in range(20)],
        ["Same"] * 20,
        ['{"a": 1}'] * 10 + [f"Text {n}" for n in range(10)],
        ["[" * 50 + str(n) + "]" * 50 for n in range(10)],
    ],
)
def test_other_answers_have_no_form_and_so_reach_no_export(answers):
    assert form_of(rows_of(answers)) is None
