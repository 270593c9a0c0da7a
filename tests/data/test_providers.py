"""The same chat gives the same tokens in whichever form it was saved. The sample text is model-written."""

import datetime

import datasets
import openpyxl
import pandas
import pytest

from lightning_lora.errors import UserError
from tests.data.samples import TOOLS, call, examples, own_ids, pairs, prepared, turns

FUNCTION, PORT = TOOLS[0]["function"], {"port": "Leith"}
PLAIN = turns("2+2?", "Four.", system="Be brief.")


def blocks(key, wrap, **roles):
    return [{"role": roles.get(turn["role"], turn["role"]), key: [wrap(turn["content"])]} for turn in PLAIN[1:]]


GEMINI = {
    "systemInstruction": {"parts": [{"text": "Be brief."}]},
    "contents": blocks("parts", lambda text: {"text": text}, assistant="model"),
}
BEDROCK = {"system": [{"text": "Be brief."}], "messages": blocks("content", lambda text: {"text": text})}


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (GEMINI, None),
        (GEMINI, {"messages": "contents"}),
        (GEMINI, {"messages": "contents", "system": "systemInstruction"}),
        (BEDROCK, None),
        (BEDROCK, {"messages": "messages", "system": "system"}),
        ({"system": "Be brief.", "messages": blocks("content", lambda text: {"type": "text", "value": text})}, None),
        ({"system": "Be brief.", "conversation": [{"human": "2+2?", "assistant": "Four."}]}, None),
        ({"conversation": [{"system": "Be brief.", "input": "2+2?", "output": "Four."}]}, None),
    ],
)
def test_each_form_gives_the_templates_own_tokens(row, columns, tokenizer):
    found = examples(prepared([row], tokenizer, columns=columns))
    assert found[0][0] == own_ids(tokenizer, PLAIN) and found == examples(prepared([{"messages": PLAIN}], tokenizer))


def exchange(key, speaker, *parts):
    return [{"role": (speaker if index % 2 else "user"), key: [part]} for index, part in enumerate(parts)]


ASK, SAY = {"text": "Tide?"}, {"text": "At six."}
SPEC = {"name": "tide", "description": FUNCTION["description"], "inputSchema": {"json": FUNCTION["parameters"]}}


@pytest.mark.parametrize(
    "row",
    [
        {
            "tools": [{"functionDeclarations": [FUNCTION]}],
            "contents": exchange(
                "parts", "model", ASK, {"functionCall": {"name": "tide", "args": PORT}},
                {"functionResponse": {"name": "tide", "response": {"at": 6}}}, SAY,
            ),
        },
        {
            "toolConfig": {"tools": [{"toolSpec": SPEC}]},
            "messages": exchange(
                "content", "assistant", ASK, {"toolUse": {"toolUseId": "a", "name": "tide", "input": PORT}},
                {"toolResult": {"toolUseId": "a", "content": [{"json": {"at": 6}}]}}, SAY,
            ),
        },
        {
            "tools": TOOLS,
            "messages": exchange(
                "content", "assistant", ASK, {"type": "tool_use", "id": "a", "name": "tide", "input": PORT},
                {"type": "tool_result", "tool_use_id": "a", "content": '{"at": 6}'}, SAY,
            ),
        },
    ],
    ids=["gemini", "bedrock", "anthropic"],
)  # fmt: skip
def test_tool_calls_in_blocks_give_the_same_tokens_as_openais(row, tokenizer):
    messages = [*turns("Tide?"), call(PORT), {"role": "tool", "content": '{"at": 6}'}, turns("", "At six.")[1]]
    expected = {"messages": messages, "tools": TOOLS}
    found, wanted = (examples(prepared([one], tokenizer, chat_template="chatml")) for one in (row, expected))
    assert found == wanted


@pytest.mark.parametrize("part", [{"inlineData": {"data": "AA"}}, {"image": {"format": "png"}}])
def test_a_block_of_media_is_a_bad_row(part, tokenizer):
    with pytest.raises(UserError, match=r"takes only text|neither text nor an image"):
        prepared([{"contents": exchange("parts", "model", part, SAY)}], tokenizer)


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("rows", [pairs(1), pairs(3), [{"messages": PLAIN}] * 2], ids=["one", "three", "chats"])
def test_each_orient_of_pandas_gives_its_rows(orient, rows, tokenizer, tmp_path):
    pandas.DataFrame(rows).to_json(tmp_path / "rows.json", orient=orient)
    assert examples(prepared(tmp_path / "rows.json", tokenizer)) == examples(prepared(rows, tokenizer))


def test_tokenized_rows_keep_their_ids_and_labels_and_lose_their_padding(tokenizer):
    rows = [
        {"text": "Its source.", "input_ids": [1, 5, 6, 7], "labels": [-100, -100, 6, 7]},
        {"input_ids": [0, 1, 5, 6, 7, 0], "attention_mask": [0, 1, 1, 1, 1, 0], "completion_mask": [0, 0, 0, 1, 1, 1]},
    ]
    assert examples(prepared(rows, tokenizer)) == [([1, 5, 6, 7], [-100, -100, 6, 7])] * 2
    tensors = datasets.Dataset.from_list(rows[:1]).with_format("torch")
    assert examples(prepared(tensors, tokenizer, max_length=3)) == [([1, 5, 6], [-100, -100, 6])]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"labels": [5, 6, -100]}, "not shifted"),
        ({"my_mask": [0, 1, 1]}, "may say which tokens"),
        ({"labels": [1]}, "has 1 values"),
        ({"labels": [-100] * 3}, "nothing to learn"),
        ({"position_ids": [0, 1, 0]}, "packed"),
    ],
)
def test_tokenized_rows_that_would_be_mislearned_are_bad(more, message, tokenizer):
    with pytest.raises(UserError, match=message):
        prepared([{"input_ids": [1, 5, 6]} | more], tokenizer)


def test_arrow_files_and_saved_datasets_give_their_rows_by_split(tokenizer, tmp_path):
    rows = pairs(5)
    splits = {"train": datasets.Dataset.from_list(rows[:3]), "validation": datasets.Dataset.from_list(rows[3:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda _: {"more": 1})  # leaves its cache files there
    data, expected = prepared(tmp_path / "saved", tokenizer), prepared(rows[:3], tokenizer, val=rows[3:])
    assert (examples(data), examples(data, "val")) == (examples(expected), examples(expected, "val"))
    pandas.DataFrame(rows[:3]).to_feather(tmp_path / "rows.feather")
    assert examples(prepared(tmp_path / "rows.feather", tokenizer)) == examples(expected)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_gives_the_text_of_its_one_table(tokenizer, tmp_path):
    cells = {"007": "007", 5: "5", 0.1 + 0.2: "0.3", datetime.date(2024, 2, 1): "2024-02-01", True: "TRUE"}
    table = [["Our questions"], [], [None, "Question", "Answer"], [], *([None, "What?", cell] for cell in cells)]
    found = prepared(workbook(tmp_path / "book.xlsx", Notes=[["Read me"]], Data=table), tokenizer)
    expected = prepared([{"question": "What?", "answer": text} for text in cells.values()], tokenizer)
    assert examples(found) == examples(expected)


def test_a_workbook_that_is_ambiguous_or_has_errors_says_where(tokenizer, tmp_path):
    table = [["question", "answer"], ["What?", "#N/A"]]
    with pytest.raises(UserError, match="'Train', 'Test' all hold examples"):
        prepared(workbook(tmp_path / "two.xlsx", Train=table, Test=table), tokenizer)
    with pytest.raises(UserError, match=r'row 2: "answer" is of type ExcelError'):
        prepared(workbook(tmp_path / "one.xlsx", Train=table), tokenizer)
