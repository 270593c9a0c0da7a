import json
from pathlib import Path

import pytest
import transformers

from lightning_lora._chat.messages import assistant_turn, user_turn
from lightning_lora.data._formats import detect
from lightning_lora.data._formats.row import RowFormat
from lightning_lora.errors import UserError
from tests.data.samples import TOOLS, call, examples, learned, own_ids, prepared, turns

SHARED = Path(__file__).parents[3] / "shared" / "data"
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
PARTS = [{"type": "text", "text": "Q"}, {"type": "text", "text": "!"}]


@pytest.mark.parametrize(
    ("format", "row", "chat"),
    [
        ("messages", {"messages": turns("Q", "A", system="S"), "id": 1}, turns("Q", "A", system="S")),
        ("messages", {"messages": json.dumps(turns("Q", "A"))}, turns("Q", "A")),
        ("messages", turns("Q", "A"), turns("Q", "A")),
        ("messages", {"messages": turns(PARTS, "A")}, turns("Q!", "A")),
        ("messages", {"messages": [{"role": "Developer", "content": "S"}, *SHAREGPT]}, turns("Q", "A", system="S")),
        ("sharegpt", {"conversations": SHAREGPT, "system": "S"}, turns("Q", "A", system="S")),
        ("alpaca", {"instruction": "Q", "input": "", "output": "A", "text": "T"}, turns("Q", "A")),
        ("alpaca", {"instruction": "Q", "input": float("nan"), "output": "A"}, turns("Q", "A")),
        ("alpaca", {"instruction": "Q", "input": "I", "output": "A"}, turns("Q\n\nI", "A")),
        ("alpaca", {"instruction": "Q", "output": "A", "history": [["q", "a"]]}, turns("q", "a", "Q", "A")),
        ("instruction/response", {"instruction": "Q", "context": "C", "response": "A"}, turns("Q\n\nC", "A")),
        ("prompt/completion", {"prompt": "Q ->", "completion": " A"}, turns("Q ->", " A")),
        ("question/answer", {"Question": "Q", "ANSWER ": "A", "System Prompt": "S"}, turns("Q", "A", system="S")),
        ("input/output", {"input": "Q", "output": "A"}, turns("Q", "A")),
        ("self-instruct", {"instruction": "Q", "instances": [{"input": "I", "output": "A"}]}, turns("Q\n\nI", "A")),
    ],
)
def test_each_format_is_detected_and_gives_its_chat(format, row, chat, tokenizer):
    data = prepared([row], tokenizer)
    assert data.describe()["format"] == format
    assert [ids for ids, _ in examples(data)] == [own_ids(tokenizer, chat)]
    assert learned(data, tokenizer) == [[f"{m['content']}<|im_end|>" for m in chat if m["role"] == "assistant"]]


def test_columns_choose_join_and_spell_values(tokenizer):
    row = {"Task": "Q", "body": "B", "gold": {"n": 4}, "rules": "S", "answer": "unused"}
    data = prepared([row], tokenizer, columns={"prompt": ["task", "body"], "response": "gold", "system": "rules"})
    assert examples(data)[0][0] == own_ids(tokenizer, turns("Q\n\nB", '{"n": 4}', system="S"))
    assert data.describe()["unused_columns"] == ["answer"]


def test_only_the_completion_of_a_conversational_pair_is_learned(tokenizer):
    chat = turns("q", "a", "Q", "A")
    assert learned(prepared([{"prompt": chat[:3], "completion": chat[3:]}], tokenizer), tokenizer) == [["A<|im_end|>"]]


def test_each_instance_is_an_example_and_a_file_may_mix_formats(tokenizer):
    instances = {"instruction": "Q", "instances": [{"output": "A"}, {"input": "I", "output": "B"}]}
    data = prepared([instances, {"conversations": SHAREGPT}, {"text": "-T"}], tokenizer)
    assert learned(data, tokenizer) == [["A<|im_end|>"], ["B<|im_end|>"], ["A<|im_end|>"], ["T<eos>"]]


def test_every_spelling_of_a_tool_call_renders_alike(tokenizer):
    text, function = '{"port": "Åre"}', TOOLS[0]["function"]
    legacy = {"role": "assistant", "content": None, "function_call": {"name": "tide", "arguments": text}}
    sharegpt = {"from": "function_call", "value": json.dumps({"name": "tide", "arguments": {"port": "Åre"}})}
    rows = [
        {"messages": [*turns("Q"), call({"port": "Åre"}), {"role": "tool", "content": '{"at": 6}'}], "tools": TOOLS},
        {"messages": [*turns("Q"), call(text), {"role": "tool", "content": {"at": 6}}], "tools": json.dumps(TOOLS)},
        {"messages": [*turns("Q"), legacy, {"role": "function", "content": '{"at": 6}'}], "functions": [function]},
        {"conversations": [SHAREGPT[0], sharegpt, {"from": "observation", "value": '{"at": 6}'}], "tools": [function]},
    ]
    data = prepared(rows, tokenizer, chat_template="chatml")
    assert examples(data) == examples(data)[:1] * 4
    assert learned(data, tokenizer)[0] == [f'<tool_call>{{"name": "tide", "arguments": {text}}}</tool_call><|im_end|>']


def test_every_spelling_of_reasoning_renders_alike(tokenizer):
    answers = [{"content": "A", key: "R"} for key in ("reasoning_content", "reasoning", "thinking")]
    answers.append({"content": [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]})
    rows = [{"messages": [*turns("Q"), {"role": "assistant", **answer}]} for answer in answers]
    data = prepared([*rows, {"question": "Q", "reasoning": "R", "answer": "A"}], tokenizer, chat_template="plain")
    assert learned(data, tokenizer) == [["<think>\nR\n</think>\nA<eos>"]] * 5


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"instruction": "Q", "output": 4}, '"output" is a number'),
        ({"instruction": "Q", "output": " "}, '"output" is empty'),
        ({"instruction": "Q", "text": "not a document"}, '"output" is missing'),
        ({"input": "I", "output": "A"}, '"instruction" is missing'),
        ({"instruction": "Q", "input": ["I"], "output": "A"}, '"input" is a list'),
        ({"question": "Q"}, '"answer" is missing'),
        ({"text": "T", "summary": "L"}, '"text", "summary" match no known format'),
        ({"problem": "Q", "solution": "S", "answer": "A"}, "more than one way"),
        ({}, "the row is empty"),
        (3, "the row is a number"),
        ({"messages": turns("Q")}, '"messages" has no assistant turn'),
        ({"messages": {"role": "user"}}, '"messages" is an object, not a list'),
        ({"messages": [{"role": "narrator", "content": "x"}]}, r'"messages\[0\].role" is .narrator'),
        ({"messages": turns("Q", 7)}, r'"messages\[1\].content" is a number'),
        ({"messages": turns("Q", None)}, r'"messages\[1\].content" is empty'),
        ({"messages": turns([{"type": "image_url"}], "A")}, "only text"),
        ({"messages": [*turns("Q"), call("{port")]}, r'tool_calls\[0\].arguments" is text that is not valid JSON'),
        ({"messages": [*turns("Q"), call('"{}"')]}, "is text once parsed"),
        ({"messages": [*turns("Q"), {"role": "assistant", "content": "A", "weight": 0.5}]}, "must be 0 or 1"),
        ({"messages": [*turns("Q"), {"role": "assistant", "content": "A", "weight": 0}]}, "weight of 1"),
        ({"messages": turns("Q", "A", system="S"), "system": "other"}, "different system prompts"),
    ],
)
def test_a_bad_row_is_named_with_its_field(row, cause, tokenizer):
    with pytest.raises(UserError, match=rf"train\[1\]: .*{cause}"):
        prepared([{"instruction": "Q", "input": "", "output": "A"}, row], tokenizer)


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public data sets in ../shared/data")
@pytest.mark.parametrize(
    ("name", "rows", "arguments"),
    [
        ("gsm8k_train_2000.jsonl", 2000, {}),
        ("rasbt_instructions.json", 1100, {}),
        ("fastchat_dummy.json", 500, {}),
        ("azure_prompt_completion.jsonl", 178, {}),
        ("seed_tasks.jsonl", 175, {}),
        ("e2e_dev.csv", 4672, {"columns": {"prompt": "mr", "response": "ref"}}),
        ("foundry_stock_tools.jsonl", 86, {"chat_template": "chatml"}),
        ("azure_stock_functions.jsonl", 96, {"chat_template": "chatml"}),
        ("foundry_retail_tools_12.jsonl", 12, {"chat_template": "chatml", "max_length": 8192}),
    ],
)
def test_public_files_train_as_they_are(name, rows, arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    data = prepared(SHARED / name, tokenizer, val_fraction=0.05, **arguments)
    train, val = examples(data), examples(data, "val")
    assert len(train) + len(val) == rows
    assert {[label for label in labels if label >= 0][-1] for _, labels in train} == {tokenizer.eos_token_id}

    def prompts(side):
        return {tuple(ids[: next(i for i, label in enumerate(labels) if label >= 0)]) for ids, labels in side}

    assert val
    assert not prompts(train) & prompts(val)


def test_a_new_format_is_one_function_in_the_list(tokenizer, monkeypatch, tmp_path):
    def convert(row):
        question = user_turn("Translate into French: " + row.text("prompt", required=True))
        return [row.chat([question, assistant_turn(row.text("response", required=True))])]

    def detect_translation(names):
        if {"english", "french"} <= names:
            return RowFormat("translation", {"prompt": ["english"], "response": ["french"]}, convert)

    monkeypatch.setattr(detect, "FORMATS", [*detect.FORMATS, detect_translation])
    (file := tmp_path / "rows.csv").write_text("Words\nEnglish;French;System\ntide;flot;S\n")
    data = prepared(file, tokenizer)
    assert data.describe()["format"] == "translation"
    assert examples(data)[0][0] == own_ids(tokenizer, turns("Translate into French: tide", "flot", system="S"))
    with pytest.raises(UserError, match='"french" is empty'):
        prepared([{"english": "tide", "french": ""}], tokenizer)
