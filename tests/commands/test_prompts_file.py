import json

import pytest

from lightning_lora._inference.prompts_file import read_prompts
from lightning_lora.errors import UserError
from tests import tiny

PROMPTS = ["Name a café, please.", "What is 2 + 2?"]
USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(tmp_path, name, text, encoding="utf-8", **options):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_prompts(tmp_path / name, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\r\n\r\n".join(PROMPTS)),
        ("a.json", json.dumps(PROMPTS)),
        ("a.json", json.dumps({"data": [{"prompt": prompt} for prompt in PROMPTS]})),
        ("a.jsonl", lines({"text": prompt} for prompt in PROMPTS)),
        ("a.jsonl", lines({"instruction": prompt, "input": "", "output": "x"} for prompt in PROMPTS)),
        ("a.jsonl", lines({"question": prompt, "answer": 4} for prompt in PROMPTS)),
        ("a.jsonl", lines({"conversations": [{"from": "human", "value": prompt}]} for prompt in PROMPTS)),
        ("a.csv", "Prompt\n" + "\n".join(PROMPTS)),
        ("a.csv", 'prompt\n"{}"\n{}\n'.format(*PROMPTS)),
        ("a.csv", "My prompts\n\nid;question\n1;{}\n;\n2;{}\n".format(*PROMPTS)),
    ],
)
def test_each_form_gives_the_same_prompts(name, text, encoding, tmp_path):
    assert [question.conversation.prompt for question in read(tmp_path, name, text, encoding)] == PROMPTS


def test_a_chats_last_answer_is_the_reference_and_the_rest_is_the_prompt(tmp_path):
    rows = [{"messages": [USER, ANSWER, USER, ANSWER]}, {"prompt": "Hi", "system": "Be brief."}]
    first, second = (row.conversation for row in read(tmp_path, "a.jsonl", lines(rows)))
    assert (first.prompt, first.columns) == ([USER, ANSWER, USER], {"reference": "Hello"})
    assert (second.prompt, second.answer) == ([{"role": "system", "content": "Be brief."}, USER], None)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "mr,ref\na,b\n", 'line 2: it is not clear which of "mr", "ref" is the prompt. Name it with column='),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": ""}\n', 'line 2: "prompt" is empty'),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}\n', "line 2"),
        ("a.jsonl", lines([{"messages": [ANSWER]}]), "line 1: .*no prompt"),
        ("a.csv", "id,prompt\n", "holds no prompt"),
        ("a.txt", "\n", "is empty"),
    ],
)
def test_a_bad_file_is_refused_by_line(name, text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, text)


@pytest.mark.skipif(not tiny.SHARED_DATA.is_dir(), reason="needs the public data sets")
@pytest.mark.parametrize(
    ("name", "column", "count"),
    [("e2e_dev.csv", "mr", 4672), ("seed_tasks.jsonl", None, 175), ("foundry_stock_tools.jsonl", None, 86)],
)
def test_public_files_give_a_prompt_a_row(name, column, count):
    questions = read_prompts(tiny.SHARED_DATA / name, column)
    assert len(questions) == count and all(question.conversation.prompt for question in questions)
    assert all(question.conversation.tools for question in questions) == ("tools" in name)


@pytest.mark.parametrize("column", ["What did the customer write to us?", "Team"])
def test_a_long_header_is_the_header(column, tmp_path):
    rows = read(tmp_path, "a.csv", "What did the customer write to us?,Team\nno bill,pay\nno box,post\n", column=column)
    assert [row.conversation.prompt for row in rows] == (["pay", "post"] if column == "Team" else ["no bill", "no box"])
