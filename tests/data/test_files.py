"""A file as people save it gives the examples of a clean one, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import unicodedata

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import MissingFileError, UserError
from tests.data.samples import TOOLS, call, examples, learned, own_ids, pairs, prepared, turns, write_jsonl

ROWS = [
    {"question": "Café, thé; or “both”?", "answer": 'Say "both".\n\n  Then sit.'},
    {"question": "007", "answer": "NA"},
    {"question": "1/2/2024", "answer": "TRUE"},
    {"question": "null", "answer": " 1.50"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)


def table(separator=",", header=("question", "answer"), extra=(), **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n", **options)
    writer.writerows([header, *([*row.values(), *extra] for row in ROWS)])
    return text.getvalue()


def parquet(rows):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    return data.getvalue()


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


SAME = {
    "rows.jsonl": JSONL,
    "array.json": ARRAY,
    "array-named.jsonl": ARRAY,
    "lines-named.json": JSONL,
    "lines-named.csv": JSONL,
    "one-line-array": json.dumps(ROWS),
    "indented-objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "fenced.jsonl": f"```json\n// rows\n{JSONL}\n  \n```\n",
    "commas-after-lines.jsonl": JSONL.replace("}\n", "},\n"),
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "bom-on-each-line.jsonl": b"".join(line.encode("utf-8-sig") for line in JSONL.splitlines(keepends=True)),
    "bom.json": ARRAY.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "utf16-unmarked.json": ARRAY.encode("utf-16-be"),
    "nfd.jsonl": unicodedata.normalize("NFD", JSONL),
    "rows.jsonl.gz": gzip.compress(JSONL.encode()),
    "gzip-unnamed.json": gzip.compress(ARRAY.encode("utf-16")),
    "rows.csv.bz2": bz2.compress(table().encode()),
    "rows.csv.xz": lzma.compress(table().encode()),
    "rows.csv": table(),
    "table-named.txt": table("\t").encode("utf-16"),
    "table-named.json": table(),
    "semicolons.csv": table(";"),
    "bars.csv": table("|"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "crlf-1252.csv": table().replace("\n", "\r\n").encode("cp1252"),
    "cr.csv": table().replace("\n", "\r"),
    "dos-end.csv": table() + "\x1a",
    "sep-line.csv": "sep=;\n" + table(";"),
    "title.csv": "Conversations,\nExported,today\n,\n" + table(),
    "bare-title.csv": "Text\n\n" + table(";"),
    "blank-rows.csv": table().replace("007", ",\n\n  \n007") + ",\n,\n",
    "header-again.csv": table().replace("007", "question,answer\n007"),
    "header-spelling.csv": table(header=(" QUESTION ", "Answer ")),
    "empty-columns.csv": table(header=("question", "answer", "", ""), extra=("", "")),
    "notes-twice.csv": table(header=("question", "answer", "note", "note"), extra=("a", "b")),
    "padded.csv": table().replace("007,NA", " 007 ,NA "),
    "rows.parquet": parquet(ROWS),
    "parquet-named.csv": gzip.compress(parquet(ROWS)),
}


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_gives_the_same_examples(name, tmp_path, tokenizer):
    data = prepared(saved(tmp_path, name, SAME[name]), tokenizer)
    assert [ids for ids, _ in examples(data)] == [own_ids(tokenizer, turns(*row.values())) for row in ROWS]


GOOD = '{"prompt": "a", "completion": "b"}\n'
REFUSED = {
    "empty.jsonl": (" \n", "empty.jsonl is empty"),
    "empty.json": ("[]", "has no rows"),
    "header.csv": ("question,answer\n", "has no rows"),
    "broken.jsonl": (GOOD + "\n" + GOOD[:20] + "\n" + GOOD, "line 3: this is not valid JSON"),
    "broken-first.jsonl": ("oops\n" + GOOD, "line 1: this is not valid JSON"),
    "python.jsonl": ("{'prompt': 'a'}\n", "line 1: .* straight double quote"),
    "comma.jsonl": (GOOD.replace("}", ",}"), "trailing comma"),
    "cut.json": (f"[\n{GOOD},\n{GOOD}", "never closed"),
    "no-comma.json": (f"[\n{GOOD}{GOOD}]", "line 3: .* comma is missing"),
    "number.json": (f'[\n{GOOD},\n{{"prompt": "a", "completion": 4}}]', 'line 4: "completion" is a number'),
    "key-twice.jsonl": (GOOD.replace("}", ', "prompt": "c"}'), 'key "prompt" appears twice'),
    "half.jsonl": (GOOD.replace('"b"', r'"\ud83d"'), '"completion" holds half of a character'),
    "damaged.jsonl": (
        JSONL.encode() + GOOD.encode().replace(b"b", b"\xff"),
        'line 5: "completion" holds the byte 0xff',
    ),
    "cyrillic.csv": ("question,answer\nПривет,Здравствуйте\n".encode("cp1251"), "--data.encoding"),
    "chinese.csv": ("question,answer\n你好吗,我很好谢谢\n".encode("gbk"), "--data.encoding"),
    "wide.csv": ("question,answer\na,b\nc,d,e\n", "line 3: the row has 3 cells"),
    "quote.csv": ('question,answer\n"a\nb",c\nd,"e\nf,g\n', "line 4: a quoted cell is not closed"),
    "same-name.csv": ("question,answer,answer\na,b,c\n", "same name"),
    "unknown.csv": ("mr,ref\na,b\n", '"mr", "ref" .* --data.columns'),
    "unknown.txt": ("mr\tref\na\tb\n", '"mr", "ref" .* --data.columns'),
    "cell-named-text.csv": ("kind,body\nimage,a\ntext,b\ntext,c\n", '"kind", "body"'),
    "no-header.csv": ("What is it?,A thing.\nWho?,Me.\n", "no known format"),
    "nested.jsonl": (f'{{"passage": "P", "asked": [{GOOD.strip()}]}}\n' * 2, 'line 1: the columns "passage", "asked"'),
    "prose.jsonl": ("Just words.\n", "name it .txt"),
    "book.xlsx": (b"PK\x03\x04rest", "no Excel workbook"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut.parquet": (parquet(ROWS)[:-20], "damaged Parquet"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-20], "Cannot read"),
    "binary": (bytes(range(255)) * 9, "binary"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(name, tmp_path, tokenizer):
    content, cause = REFUSED[name]
    with pytest.raises(UserError, match=cause) as caught:
        prepared(saved(tmp_path, name, content), tokenizer)
    assert name in str(caught.value)


def test_a_huge_parquet_row_is_refused_before_it_is_unpacked(tmp_path, tokenizer, monkeypatch):
    path = saved(tmp_path, "a.parquet", parquet([{"text": "x" * 65_000_000}]))
    monkeypatch.delattr(pyarrow.parquet.ParquetFile, "iter_batches")
    with pytest.raises(UserError, match="longer than the limit"):
        prepared(path, tokenizer)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("answer", ["Hyvää päivää", "£3 ± 2°", "It’s “fine”…", "Não há ação"])
def test_western_text_is_read_however_many_accents_and_symbols_it_has(tmp_path, tokenizer, answer, encoding):
    path = saved(tmp_path, "rows.csv", f"question,answer\nQ,{answer}\n".encode(encoding))
    named = {}
    if encoding == "cp1252" and answer.encode(encoding).decode("cp1250") != answer:
        with pytest.raises(UserError, match=r"(?s)--data.encoding cp1252 .*--data.encoding cp1250 "):
            prepared(path, tokenizer)
        named = {"encoding": encoding}
    assert learned(prepared(path, tokenizer, **named), tokenizer) == [[f"{answer}<|im_end|>"]]


NOT_WESTERN = {
    "one row": (JSONL * 50).encode("cp1252") + '{"prompt": "Привет", "completion": "мир"}'.encode("cp1251"),
    "polish": "question,answer\nDzień dobry,Jak się masz? Proszę o pomoc z książką.\n".encode("cp1250"),
    "czech": "question,answer\nKde je loď?,Loď stojí u přístavu.\n".encode("cp1250"),
    "turkish": "question,answer\nGemi nerede?,Gemi doğu iskelesinde.\n".encode("cp1254"),
    "korean": "question,answer\n안녕하세요,네\n".encode("euc_kr"),
    "numbers": b"A\0\0\0" * 99,
    "backspaces": b"N\bNA\bAM\bME\bE\n ls - list a folder\n" * 100,
}


@pytest.mark.parametrize("name", NOT_WESTERN)
def test_other_encodings_and_binary_files_are_not_guessed_at(tmp_path, tokenizer, name):
    with pytest.raises(UserError, match=r"--data\.encoding"):
        prepared(saved(tmp_path, "rows", NOT_WESTERN[name]), tokenizer)


def test_a_byte_that_windows_1252_lacks_makes_one_bad_row(tmp_path, tokenizer):
    content = '{"prompt": "Q", "completion": "café"}\n'.encode("cp1252") + b'{"prompt": "Q", "completion": "\x9d"}\n'
    data = prepared(saved(tmp_path, "rows.jsonl", content), tokenizer, on_bad_row="skip", encoding="cp1252")
    assert learned(data, tokenizer) == [["café<|im_end|>"]] and data.describe()["skipped"] == 1


def test_an_encoding_can_be_named(tmp_path, tokenizer, caplog):
    path = saved(tmp_path, "ru.csv", "question,answer\nПривет,Здравствуйте\n".encode("cp1251"))
    assert learned(prepared(path, tokenizer, encoding="cp1251"), tokenizer) == [["Здравствуйте<|im_end|>"]]
    assert not caplog.messages


def test_an_accent_after_a_json_escape_is_not_joined_to_it(tmp_path, tokenizer, caplog):
    path = saved(tmp_path, "a.jsonl", '{"prompt": "a", "completion": "b\\n\u0303 e\\u0301"}')
    assert learned(prepared(path, tokenizer), tokenizer) == [["b\n\u0303 e\u0301<|im_end|>"]]
    assert "detached accents" in caplog.text


def test_tables_that_were_written_without_quoting(tmp_path, tokenizer):
    tabs = saved(tmp_path, "a.tsv", 'question\tanswer\na\t"Go," he said.\nb\t"Never closed\nc\td\n')
    answers = ['"Go," he said.', '"Never closed', "d"]
    assert learned(prepared(tabs, tokenizer), tokenizer) == [[f"{answer}<|im_end|>"] for answer in answers]
    spaced = saved(tmp_path, "b.csv", 'question, answer\na, "b, c"\n')
    assert learned(prepared(spaced, tokenizer), tokenizer) == [["b, c<|im_end|>"]]
    single = saved(tmp_path, "c.csv", "text\n-One, two; three\n")
    assert learned(prepared(single, tokenizer), tokenizer) == [["One, two; three<eos>"]]


@pytest.mark.parametrize(
    "text",
    ["Text\nof a letter.", "[1] A note.\n{x}", "Dear Ann, hello\nWell, bye", "# T\n| question | answer |\n|-|-|"],
)
def test_prose_is_not_taken_for_rows(text, tmp_path, tokenizer):
    [(ids, _)] = examples(prepared(saved(tmp_path, "a.txt", f"\r\n{text}  \r\n\r\n"), tokenizer))
    assert tokenizer.decode(ids) == text + "<eos>"


def test_a_json_array_larger_than_the_read_buffer_keeps_its_rows_and_lines(tmp_path, tokenizer):
    rows = [{**row, "note": "x" * 977, "flag": True, "score": -1.5e-7} for row in pairs(700)]
    path = saved(tmp_path, "large.json", json.dumps([*rows, {"prompt": "last"}], indent=1))
    with pytest.raises(UserError, match=f'line {2 + 7 * 700}: "completion" is missing'):
        prepared(path, tokenizer)
    assert examples(prepared(path, tokenizer, on_bad_row="skip")) == examples(prepared(pairs(700), tokenizer))


def test_skipping_lists_each_bad_row_and_keeps_the_rest(tmp_path, tokenizer, caplog):
    path = saved(tmp_path, "a.jsonl", f'{{"prompt": \n{GOOD}{{"prompt": "c", "completion": null}}\n7\n{GOOD}')
    data = prepared(path, tokenizer, on_bad_row="skip")
    assert (data.describe()["skipped"], data.describe()["train_examples"]) == (3, 2)
    assert all(f"a.jsonl, line {line}: " in caplog.text for line in (1, 3, 4))
    with pytest.raises(UserError, match=r"Every row is bad. The first is train\[0\]"):
        prepared([{"prompt": "a"}], tokenizer, on_bad_row="skip")


def test_a_folder_a_glob_and_a_list_give_their_files_in_order(tmp_path, tokenizer, caplog):
    folder, rows = tmp_path / "data [1]", pairs(4)
    (folder / "more").mkdir(parents=True)
    files = [write_jsonl(folder / "a.jsonl", rows[:2]), saved(folder / "more", "b.parquet", parquet(rows[2:]))]
    for name in ("README.md", ".DS_Store", "~$a.csv", "make.py"):
        saved(folder, name, "not data")
    for train in (folder, files, [str(tmp_path / "*" / "*.jsonl"), str(tmp_path / "**" / "*.parquet")]):
        assert examples(prepared(train, tokenizer)) == examples(prepared(rows, tokenizer))
    assert "make.py" in caplog.text


def test_arrow_does_not_add_nulls_to_tool_calls(tmp_path, tokenizer):
    rows = [{"messages": [*turns("When?"), call(given)], "tools": TOOLS} for given in ({"port": "A"}, {"day": "B"})]
    expected = examples(prepared(rows, tokenizer, chat_template="chatml"))
    for train in (datasets.Dataset.from_list(rows), saved(tmp_path, "a.parquet", parquet(rows))):
        assert examples(prepared(train, tokenizer, chat_template="chatml")) == expected


@pytest.mark.parametrize("name", ["absent.jsonl", "folder/absent.jsonl", "*.absent", "absent"])
def test_a_missing_file_fails_before_setup(name):
    with pytest.raises(MissingFileError, match="There is no file"):
        InstructionDataModule(name)
