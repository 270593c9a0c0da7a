import io
import json

import pytest
import transformers
from rich.console import Console

from lightning_lora.cli._preview import print_data_summary, print_preview
from lightning_lora.commands._preview import preview
from lightning_lora.errors import UserError
from tests.data.samples import examples, make_tokenizer, pairs, prepared, write_jsonl


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless")
    transformers.LlamaConfig(vocab_size=300, max_position_embeddings=100).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def printed(result, file=None, **options):
    console = Console(file=file or io.StringIO(), width=60, **options)
    print_preview(result, as_json=False, console=console)
    console.file.seek(0)
    return console.file.read()


def test_json_has_every_example_in_the_order_of_the_file(weightless, tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [*pairs(20), {"prompt": "Q"}, *pairs(40)[20:]])
    print_preview(preview(weightless, path, on_bad_row="skip"), as_json=True)
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["row"] for line in lines] == [*range(20), *range(21, 41)]
    assert [(line["input_ids"], line["labels"]) for line in lines] == examples(prepared(pairs(40), make_tokenizer()))


def test_the_loss_is_coloured_or_else_marked(weightless):
    result = preview(weightless, pairs(1))
    assert "assistant\n[[Answer 0.<|im_end|>]]" in printed(result)
    assert "\x1b[32mAnswer 0.<|im_end|>\x1b[0m" in printed(result, color_system="standard", no_color=False)
    assert "[[Answer 0." in printed(result, color_system="standard", no_color=True)


def test_it_shows_the_format_the_lengths_and_the_rows_that_changed(weightless, tmp_path):
    rows = [*pairs(2), *pairs(1), {"prompt": "Q", "completion": "B" * 99}, {"prompt": "Q" * 99, "completion": "B"}]
    result = preview(weightless, write_jsonl(tmp_path / "a.jsonl", rows), max_length=100)
    lengths, text = [len(example.input_ids) for example in result], printed(result)
    assert max(lengths) == 100
    assert all(count == sum(low <= n <= high for n in lengths) for low, high, count in result.histogram())
    assert sum(count for _, _, count in result.histogram()) == 4
    assert "prompt/completion" in text
    assert "5 read, 1 dropped, 1 cut, 1 repeated" in text
    for heading, line in {"Rows dropped": 5, "Rows cut": 4, "Rows the same": 3}.items():
        assert text.split(heading)[1].splitlines()[1].endswith(f"a.jsonl, line {line}")


def test_a_users_text_stays_text(weightless, tmp_path):
    path = write_jsonl(tmp_path / "[red]a.jsonl", [{"prompt": "[/b] :smile:", "completion": "\x1b[2Jé", "[/x]\x07": 1}])
    result = preview(weightless, path)
    text = printed(result, io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert all(part in text for part in ("[/b] :smile:", r"\x1b[2J\xe9", "[red]a.jsonl", r"[/x]\x07"))
    console = Console(file=io.StringIO())
    print_data_summary(json.loads(json.dumps(result.description)), console)
    assert console.file.getvalue() in text


def test_a_model_with_no_tokenizer_needs_the_opt_in(tmp_path):
    transformers.LlamaConfig(vocab_size=256).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="train_on_bytes"):
        preview(str(tmp_path), pairs(1))
    result = preview(str(tmp_path), [{"prompt": "é", "completion": "日本"}], train_on_bytes=True)
    assert result.segments(result[0]) == [
        ("### User:\né\n\n### Assistant:\n", False),
        ("日本\x03", True),
        ("\n\n", False),
    ]
