"""Cutting, windows, and the limits on a row."""

import gzip
import json
import subprocess
import sys

import pytest

from lightning_lora.errors import UserError
from tests.data.samples import examples, learned, make_tokenizer, own_ids, prepared, turns

pytestmark = pytest.mark.slow


def test_a_cut_answer_keeps_its_loss_and_gains_no_stop_token(tokenizer):
    rows = [{"messages": turns("Q", "0123456789")}]
    [(ids, labels)] = examples(prepared(rows, tokenizer))
    length = len(ids) - 6
    data = prepared(rows, tokenizer, max_length=length)
    assert examples(data) == [(ids[:length], labels[:length])]
    assert learned(data, tokenizer) == [["012345"]]
    assert data.describe()["cut"] == 1
    assert prepared(rows, tokenizer, max_length=len(ids) - 1).describe()["cut"] == 0  # only the last newline goes


def test_a_row_with_nothing_left_is_dropped_and_none_left_is_an_error(tokenizer, caplog):
    long, short = {"messages": turns("Q" * 99, "B")}, {"messages": turns("Q", "B")}
    description = prepared([short, long], tokenizer, max_length=50).describe()
    assert (description["train_examples"], description["dropped"], description["cut"]) == (1, 1, 0)
    assert "The first is train[1]" in caplog.text
    needed = len(own_ids(tokenizer, long["messages"])) - 1
    with pytest.raises(UserError, match=f"Nothing is left .* --data.max_length to {needed} or more"):
        prepared([long], tokenizer, max_length=50)


@pytest.mark.parametrize("chat", [turns("Q", "the word " * 30_000), turns(*["Q", "B"] * 1000)], ids=["long", "many"])
def test_a_huge_chat_starts_with_the_same_tokens(chat, tokenizer):
    data = prepared([{"messages": chat}], tokenizer, max_length=100)
    assert examples(data)[0][0] == own_ids(tokenizer, chat)[:100]
    assert data.describe()["cut"] == 1


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize(("words", "max_length"), [(3, 2), (20, 7), (21, 8), (40_000, 512)])
def test_windows_teach_every_token_of_a_text_once(adds_bos, words, max_length, tmp_path):
    tokenizer = make_tokenizer(adds_bos=adds_bos)
    text = "".join(f"the {index}" + (" ", "\n", "\n\n")[index % 3] for index in range(words)).strip()
    (tmp_path / "a.txt").write_text(text)
    expected = [*tokenizer.encode(text), tokenizer.eos_token_id]
    for train in (tmp_path / "a.txt", [{"text": text}]):
        data = prepared(train, tokenizer, max_length=max_length)
        windows = examples(data)
        assert [label for _, labels in windows for label in labels if label >= 0] == expected[1:]
        assert {len(ids) for ids, _ in windows[:-1]} == {max_length}
        assert all((ids[0] == tokenizer.bos_token_id) == adds_bos for ids, _ in windows)
        assert (data.describe()["rows"], data.describe()["cut"]) == (1, 0)


def test_text_that_has_its_own_bos_and_eos_gets_no_second():
    tokenizer = make_tokenizer(adds_bos=True)
    assert tokenizer.decode(examples(prepared([{"text": "<bos>T<eos>"}], tokenizer))[0][0]) == "<bos>T<eos>"


def test_rows_from_python_meet_the_limits_too(tokenizer):
    endless, doubling = [], []
    endless.append(endless)
    for _ in range(60):
        doubling = [doubling, doubling]
    rows = {
        "nested deeper": {"text": "T", "note": endless},
        "1,000,000 values": {"text": "T", "note": doubling},
        "16,000,000 characters": {"text": "T" * 16_000_001},
        "2,000 turns": {"messages": turns(*["Q", "B"] * 1001)},
    }
    for limit, row in rows.items():
        with pytest.raises(UserError, match=limit):
            prepared([row], tokenizer)


CAPPED = """
import resource, sys, psutil
from lightning_lora.errors import UserError
from tests.data.samples import make_tokenizer, prepared
tokenizer = make_tokenizer()
prepared([{"question": "Q", "answer": "A"}], tokenizer)
process = psutil.Process()
resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(process.cpu_times()[:2])) + 60,) * 2)
for path in sys.argv[1:]:
    try:
        print("cut", prepared(path, tokenizer).describe()["cut"])
    except UserError as error:
        print(str(error).splitlines()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space")
def test_files_past_the_limits_are_refused_under_a_cap_on_memory_and_time(tmp_path, request):
    gigabyte, gigabyte_of_lines = (gzip.compress(unit * 2**20) * 1000 for unit in (b"x", b"xxxxxxx\n"))
    deep = b'{"text": "T", "note": ' + b"[" * 100_000
    files = {
        "line.jsonl": (gzip.compress(b'{"text": "') + gigabyte, "unpacks to more than the limit"),
        "array.json": (gzip.compress(b'[\n{"text": "') + gigabyte, "unpacks to more than the limit"),
        "quote.csv": (gzip.compress(b'text\n"') + gigabyte_of_lines, "unpacks to more than the limit"),
        "text.txt": (gigabyte_of_lines, "unpacks to more than the limit"),
        "long.jsonl": (b'{"text": "' + b"x" * 20_000_000, "line 1: the row is longer than the limit"),
        "long.json": (b'[\n{"text": "' + b"x" * 40_000_000, "line 2: the row is longer than the limit"),
        "long.csv": (b'text\n"' + b"xxxxxxx\n" * 3_000_000, "line 2: the row is longer than the limit"),
        "deep.jsonl": (deep, "nested deeper than the limit"),
        "deep.json": (b"[" + deep, "nested deeper than the limit"),
        "digits.jsonl": (b'{"text": ' + b"9" * 1_000_000 + b"}", "too many digits"),
        "within.jsonl": (
            json.dumps({"question": "Q", "answer": "a b " * 3_900_000}).encode(),
            "longer than the 131,072 tokens",
        ),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    command = [sys.executable, "-c", CAPPED, *(str(tmp_path / name) for name in files)]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for (_, expected), line in zip(files.values(), done.stdout.splitlines(), strict=True):
        assert expected in line
