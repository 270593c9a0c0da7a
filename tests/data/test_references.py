"""With each of TRL's chat templates, an answer as training teaches it is scored as right, and another one is not."""

from collections import Counter

import pytest

from lightning_lora._chat.conversation import Conversation
from lightning_lora._chat.messages import Chat, read_messages
from lightning_lora._chat.prompter import Prompter
from lightning_lora._evaluation.cases import make_cases, read_exchanges
from lightning_lora._evaluation.metrics import Reply
from lightning_lora._evaluation.results import replies_of
from lightning_lora._evaluation.scoring import Scorer
from lightning_lora._evaluation.tool_calls import NamedCalls
from lightning_lora._generation.complete import Completion
from lightning_lora.data._module import corpus_of
from lightning_lora.data._selection import Selection
from lightning_lora.errors import UserError
from tests.data.samples import TOOLS, call, examples, make_tokenizer, prepared, turns
from tests.data.test_masks import NAMES

pytestmark = pytest.mark.slow


def scores_of(tokenizer, references, answers):
    """Each answer is the tokens that training would teach for it. All are scored against the first reference."""
    rows = [{"messages": [*turns(f"Q{index}"), last]} for index, last in enumerate([*references, *answers])]
    has_calls = "tool_calls" in references[0]
    data = prepared([row | ({"tools": TOOLS} if has_calls else {}) for row in rows], tokenizer, max_length=20_000)
    prompter = Prompter(data.export_tokenizer(), corpus_of(data).prompt_format)
    exchanges = read_exchanges(Selection.of(corpus_of(data), "train"), "last", Counter())
    cases = make_cases(exchanges, prompter, None, Counter())[: len(references)]
    scorer, found = Scorer(cases, ["auto"]), []
    for _, labels in examples(data)[len(references) :]:
        text = prompter.decode(prompter.before_stop(label for label in labels if label != -100))
        found.append(scorer.score([Reply(prompter.final_text(text), True)] * len(cases)).by_row)
    return found


@pytest.mark.parametrize("name", NAMES)
def test_reasoning_and_the_templates_own_tags_are_no_part_of_an_answer(name, shipped):
    answer = {"role": "assistant", "content": "Leith"}
    answers = [answer, answer | {"reasoning_content": "Not Oban."}, answer | {"content": "Oban"}]
    try:
        found = scores_of(make_tokenizer(shipped(name)), [answer], answers)
    except UserError as error:
        assert "reasoning" in str(error)
        pytest.skip("the template takes no reasoning as it is")
    assert [rows[0]["exact_match"] for rows in found] == [True, True, False]


@pytest.mark.parametrize("name", NAMES)
def test_a_tool_call_is_read_in_the_templates_own_spelling(name, shipped):
    right, text = call({"port": "Leith", "days": 2}), {"role": "assistant", "content": "I would use tide, but no."}
    other_function = call({"port": "Leith", "days": 2})
    other_function["tool_calls"][0]["function"]["name"] = "moon"
    answers = [call({"days": 2, "port": "Leith"}, id="call_2"), call({"port": "Oban", "days": 2}), other_function, text]
    try:
        found = scores_of(make_tokenizer(shipped(name)), [right, text], answers)
    except UserError as error:
        assert "the chat template" in str(error)
        pytest.skip("the template cannot show tools")
    assert [rows[0]["tool_name"] for rows in found] == [True, True, False, False]
    assert [rows[0]["tool_arguments"] for rows in found] == [True, False, False, False]
    assert [rows[1]["no_call"] for rows in found] == [False, False, False, True]


def test_an_argument_in_a_cdata_block_is_its_text():
    text = '<function name="tide"><param name="port"><![CDATA[a </param> & b]]></param><param name="days">2</param>'
    assert NamedCalls([(text, ["tide"])])(text) == [("tide", {"port": "a </param> & b", "days": 2})]


def test_calls_are_scored_besides_the_last_answer(shipped):
    chat = [*turns("Q0", "B0", "Q1"), call({"port": "Leith"}), {"role": "tool", "content": "6"}, turns("", "B1")[1]]
    data = prepared([{"messages": chat, "tools": TOOLS}], make_tokenizer(shipped("qwen2_5")))
    for which, expected in {"auto": [1, 2], "last": [2], "all": [0, 1, 2]}.items():
        exchanges = read_exchanges(Selection.of(corpus_of(data), "train"), which, Counter())
        assert [exchange.position[2] for exchange in exchanges] == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", "<think>\nIs it 12"),
        ("deepseek_r1_distill", "Is it 12"),
        ("gptoss", "<|channel|>analysis<|message|>12"),
    ],
)
def test_an_answer_that_is_cut_off_in_its_reasoning_is_empty(name, text, shipped):
    assert replies_of([Completion(text, False)], Prompter(make_tokenizer(shipped(name)))) == [("", False)]


def test_a_call_has_no_stop_token_in_its_reference_for_a_model_that_was_not_trained_here(shipped):
    chat = Chat(read_messages([*turns("Q"), call({"port": "Leith"})], ""), TOOLS)
    assert Prompter(make_tokenizer(shipped("gemma4"))).answer_text(chat).endswith("<tool_call|>")


def test_a_prompt_past_the_limit_is_refused(tokenizer):
    with pytest.raises(UserError, match="limit of 1,000,000 characters"):
        Prompter(tokenizer).encode(Conversation("a b " * 3_900_000))
