"""An example begins as a server's prompt does, and holds each call, result and thought of its row once, in order."""

import json
import random
import re

import pytest

from lightning_lora.data._module import corpus_of
from lightning_lora.errors import UserError
from tests.data.samples import TOOLS, call, examples, learned, make_tokenizer, own_ids, prepared, turns
from tests.data.test_masks import NAMES

pytestmark = pytest.mark.slow

WORDS = re.compile(r"(?:USER|THOUGHT|PORT|RESULT|ANSWER)\d+")


def random_chat(seed, *, with_tools):
    """As a server gets it, and as a file may have it: with the results in any order."""
    rng, numbers, served, stored = random.Random(seed), iter(range(10, 99)), [], []

    def thinking(turn):
        return turn | {"reasoning_content": f"THOUGHT{next(numbers)}"} if seed % 2 else turn

    for _ in range(2):
        question, calls, results = turns(f"USER{next(numbers)}"), [], []
        if with_tools:
            ids = [f"call000{next(numbers)}" for _ in range(1 + seed // 2 % 2)]
            made = [call({"port": f"PORT{id[-2:]}"}, id=id)["tool_calls"][0] for id in ids]
            calls = [thinking({"role": "assistant", "content": "", "tool_calls": made})]
            results = [{"role": "tool", "tool_call_id": id, "content": f"RESULT{id[-2:]}"} for id in ids]
        answer = thinking({"role": "assistant", "content": f"ANSWER{next(numbers)}"})
        served += [*question, *calls, *results, answer]
        stored += [*question, *calls, *rng.sample(results, len(results)), answer]
    return served, stored


def servers_prompt(tokenizer, history, tools):
    """None where stock transformers cannot show these turns as they are."""
    try:
        ids = own_ids(tokenizer, history, tools=tools, add_generation_prompt=True)
    except Exception:
        return None
    return ids if WORDS.findall(str(history[-1]))[-1] in tokenizer.decode(ids) else None


@pytest.mark.parametrize("name", NAMES)
def test_each_turn_follows_a_servers_prompt_and_says_all_that_it_holds(name, shipped):
    tokenizer, accepted = make_tokenizer(shipped(name)), 0
    for seed, tools in [(0, None), (1, None), (1, TOOLS), (2, TOOLS), (3, TOOLS)]:
        served, stored = random_chat(seed, with_tools=bool(tools))
        try:
            data = prepared([{"messages": stored, "tools": tools}], tokenizer)
        except UserError as error:
            assert "the chat template" in str(error)
            continue
        accepted += 1
        starts = [
            ids[:at] for ids, labels in examples(data) for at in range(1, len(ids)) if labels[at] >= 0 > labels[at - 1]
        ]
        said = [stretch for example in learned(data, tokenizer) for stretch in example]
        answers = [index for index, turn in enumerate(served) if turn["role"] == "assistant"]
        for index, prompt, text in zip(answers, starts, said, strict=True):
            turn = served[index]
            assert WORDS.findall(text) == WORDS.findall(
                str([turn.get(key) for key in ("reasoning_content", "content", "tool_calls")])
            )
            before = [word for word in WORDS.findall(tokenizer.decode(prompt)) if not word.startswith("THOUGHT")]
            assert before == [word for word in WORDS.findall(str(served[:index])) if not word.startswith("THOUGHT")]
            assert servers_prompt(tokenizer, served[:index], tools) in (prompt, None)
    assert accepted


def test_a_token_that_spans_the_end_of_the_prompt_is_taken_apart(tokenizer):
    chat = turns("Q1", "\n\nB1", "Q2", "\n\nB2")
    data = prepared([{"messages": chat}], tokenizer)
    for (ids, _), end in zip(examples(data), (1, 3), strict=True):
        prompt = own_ids(tokenizer, chat[:end], add_generation_prompt=True)
        assert ids[: len(prompt)] == prompt
    assert learned(data, tokenizer) == [["\n\nB1<|im_end|>"], ["\n\nB2<|im_end|>"]]


@pytest.mark.parametrize("name", ["qwen2_5", "deepseek_r1_distill", "qwen3", "qwen3_8"])
def test_reasoning_is_learned_once_however_the_row_gives_it(name, shipped):
    tokenizer = make_tokenizer(shipped(name))
    rows = [
        {"question": "Q", "reasoning": "Because.", "answer": "B"},
        {"messages": turns("Q", "<think>\nBecause.\n</think>\n\nB")},
        {
            "messages": [
                *turns("Q"),
                {"role": "assistant", "content": "Because.", "channel": "analysis"},
                turns("", "B")[1],
            ]
        },
    ]
    first, *others = [tokenizer.decode(ids) for ids, _ in examples(prepared(rows, tokenizer))]
    assert others == [first, first]
    assert first.count("<think>") == 1 and "<think>\nBecause.\n</think>\n\nB" in first


def test_what_a_template_has_no_place_for_is_refused(shipped):
    thinking = {"question": "Q", "reasoning": "Because.", "answer": "B"}
    with pytest.raises(UserError, match="tells the model to answer without"):
        prepared([thinking], make_tokenizer(shipped("qwen3")), chat_template_kwargs={"enable_thinking": False})
    with pytest.raises(UserError, match="the text beside a tool call"):
        prepared([{"messages": [*turns("Q"), call({}, "Looking.")]}], make_tokenizer(shipped("llama3_1")))


CALL = {"name": "tide", "arguments": {"port": "Leith"}}
SCHEMA = TOOLS[0]["function"]
STANDARD = [*turns("Q"), call(CALL["arguments"]), {"role": "tool", "content": "18:04"}, turns("", "B")[1]]
GLAIVE_CALL = """ASSISTANT: <functioncall> {"name": "tide", "arguments": '{"port": "Leith"}'} <|endoftext|>"""
SPELLINGS = {
    "camel case": {"messages": json.loads(json.dumps(STANDARD).replace("tool_calls", "toolCalls")), "tools": TOOLS},
    "GLM-4": {"messages": [{"role": "system", "content": "", "tools": TOOLS}, *STANDARD]},
    "Anthropic's schema": {
        "messages": STANDARD,
        "tools": [{"name": "tide", "description": SCHEMA["description"], "input_schema": SCHEMA["parameters"]}],
    },
    "Hermes": {
        "tools": json.dumps(TOOLS),
        "conversations": [
            {"from": "human", "value": "Q"},
            {"from": "gpt", "value": f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"},
            {"from": "tool", "value": "<tool_response>\n18:04\n</tool_response>"},
            {"from": "gpt", "value": "B"},
        ],
    },
    "Glaive": {
        "system": f"SYSTEM: {json.dumps(SCHEMA, indent=4)}\n",
        "chat": f"USER: Q\n\n\n{GLAIVE_CALL}\n\n\nFUNCTION RESPONSE: 18:04\n\n\nASSISTANT: B <|endoftext|>",
    },
}


@pytest.mark.parametrize("name", ["qwen2_5", "gptoss", "llama3_1"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_of_a_tool_chat_give_the_same_tokens(spelling, name, shipped):
    tokenizer = make_tokenizer(shipped(name))
    expected = examples(prepared([{"messages": STANDARD, "tools": TOOLS}], tokenizer))
    assert examples(prepared([SPELLINGS[spelling]], tokenizer)) == expected


@pytest.mark.parametrize("columns", [None, {"prompt": "query", "response": "answers"}])
def test_an_xlam_row_is_a_call_with_a_schema(columns, shipped):
    tokenizer = make_tokenizer(shipped("qwen2_5"))
    tools = [SCHEMA | {"parameters": {"port": {"type": "str", "description": "Where."}}}]
    row = {"query": "Q", "answers": json.dumps([CALL]), "tools": json.dumps(tools)}
    [(ids, _)] = examples(prepared([row], tokenizer, columns=columns))
    assert ids == own_ids(tokenizer, STANDARD[:2], tools=TOOLS)


def test_calls_in_turns_of_their_own_are_one_answer(shipped):
    tokenizer = make_tokenizer(shipped("qwen2_5"))
    chat = [*turns("Q"), *[{"role": "tool_call", "content": json.dumps(CALL)}] * 2]
    [[said]] = learned(prepared([{"messages": chat, "tools": TOOLS}], tokenizer), tokenizer)
    assert said.count("<tool_call>") == 2


def two_calls(*results, ids=False):
    calls = [{"name": name, "arguments": {}} | ({"id": name[0]} if ids else {}) for name in ("tide", "moon")]
    answered = [{"role": "tool", **result} for result in results]
    return {"messages": [*turns("Q"), {"role": "assistant", "tool_calls": calls}, *answered, turns("", "B")[1]]}


def test_results_without_ids_are_named_after_their_own_calls(shipped):
    tokenizer = make_tokenizer(shipped("gemma4"))
    high, full = {"content": "high"}, {"content": "full"}
    for row in (two_calls(high, full), two_calls(full | {"name": "moon"}, high | {"name": "tide"})):
        text = tokenizer.decode(examples(prepared([row], tokenizer))[-1][0])
        assert re.findall(r"response:(\w+).*?(high|full)", text) == [("tide", "high"), ("moon", "full")]


@pytest.mark.parametrize(("identity", "cause"), [("m", "pair them wrongly"), ("x", "no unanswered call")])
def test_a_result_that_cannot_be_paired_is_a_bad_row(identity, cause, shipped):
    with pytest.raises(UserError, match=cause):
        prepared(
            [two_calls({"content": "full", "tool_call_id": identity}, ids=True)], make_tokenizer(shipped("qwen2_5"))
        )


def test_a_rows_own_template_arguments_apply_and_are_stored_where_all_rows_share_them(shipped):
    tokenizer = make_tokenizer(shipped("qwen3"))
    plain = {"messages": turns("Q", "B")}
    own = plain | {"chat_template_kwargs": {"enable_thinking": False}}
    mixed = prepared([own, plain], tokenizer)
    assert learned(mixed, tokenizer) == [["B<|im_end|>"], ["<think>\n\n</think>\n\nB<|im_end|>"]]
    assert corpus_of(mixed).prompt_format.chat_template_kwargs == {}
    assert corpus_of(prepared([own], tokenizer)).prompt_format.chat_template_kwargs == {"enable_thinking": False}
