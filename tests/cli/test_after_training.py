import io
import json
import shutil

import pytest

from lightning_lora.cli._generate import finish_answer, stream
from tests.exports import cli, edit_json, trained


@pytest.fixture
def adapter():
    return trained(steps=60, chat_template="plain").adapter


def test_generate_prints_the_answer_alone_or_as_jsonl(adapter, tmp_path, capsys):
    assert cli(capsys, "generate", adapter, "--prompt", "France?") == ("Paris\n", "")
    assert "cut short" in cli(capsys, "generate", adapter, "--prompt", "France?", "--max_new_tokens", 2).err
    (file := tmp_path / "prompts.txt").write_text("France?\nAnd Peru?\n")
    printed = cli(capsys, "generate", adapter, "--prompts", file).out
    assert [json.loads(line)["answer"] for line in printed.splitlines()] == ["Paris", "Lima"]
    assert not cli(capsys, "generate", adapter, "--prompts", file, "--out", tmp_path / "a.jsonl").out
    assert (tmp_path / "a.jsonl").read_text() == printed
    compared = cli(capsys, "generate", adapter, "--prompt", "France?", "--compare", "--max_new_tokens", 8).out
    assert compared.startswith("Base:\n") and compared.endswith("\nTuned:\nParis\n")


def test_a_chat_keeps_its_turns_until_told_to_start_over(adapter, monkeypatch, capsys):
    turns = [("user", "France?"), ("assistant", "Paris"), ("user", "And Peru?")]
    history = [{"role": role, "content": text} for role, text in turns]
    stream(trained(steps=60, chat_template="plain").module.generate(history, max_new_tokens=8))
    second = capsys.readouterr().out
    monkeypatch.setattr("sys.stdin", io.StringIO("France?\n\nAnd Peru?\n/new\nJapan?\n"))
    assert cli(capsys, "generate", adapter, "--max_new_tokens", 8).out == f"Paris\n{second}\n東京\n"


@pytest.mark.parametrize("terminal", [True, False])
def test_an_answer_stays_text(terminal, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    text = "[red]x[/] \x1b[2J"
    stream(text)
    finish_answer({"answer": text, "base_answer": text, "finished": True})
    printed = capsys.readouterr().out
    assert printed.count(r"[red]x[/] \x1b[2J") == 3 and "\x1b[2J" not in printed


def test_merge_and_verify_exit_by_what_they_find(adapter, tmp_path, capsys):
    merged = tmp_path / "merged"
    assert f"lightning-lora verify {merged}" in cli(capsys, "merge", adapter, "--out", merged).out
    printed = cli(capsys, "verify", merged).out
    assert "tolerance 0.001" in printed and "is the model that was trained" in printed
    damaged = shutil.copytree(adapter, tmp_path / "damaged")
    edit_json(damaged / "adapter_config.json", lora_alpha=16)
    assert "FAILED   outputs" in cli(capsys, "verify", damaged, status=1).out
    found = json.loads(cli(capsys, "verify", damaged, "--json", status=1).out)
    assert found["drift"] > found["tolerance"]


def test_a_mistake_exits_with_2_and_a_short_message(adapter, tmp_path, capsys):
    for args, message in [
        (["merge", adapter], "--out"),
        (["verify", tmp_path], "neither an adapter nor a model"),
        (["generate", adapter, "--top-k", "3"], "Did you mean --top_k?"),
        (["generate", adapter, "--out", "a.jsonl"], "need --prompt or --prompts"),
        (["generate", adapter, "--prompts", tmp_path / "none.txt"], "There is no file"),
        (["report", tmp_path], "is not a run's folder"),
    ]:
        printed = cli(capsys, *args, status=2)
        assert message in printed.err and len(printed.err.splitlines()) < 5 and not printed.out
