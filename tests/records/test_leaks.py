"""What gets shared holds nothing private."""

import json
import os
import stat
import sys
from pathlib import Path

import pytest
import yaml

from lightning_lora import InstructionDataModule, commands
from lightning_lora._system.redaction import is_secret, without_secrets
from lightning_lora.errors import UserError
from tests import tiny
from tests.data.samples import write_jsonl
from tests.exports import cli, edit_json


def files_with(text, folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return [file.name for file in files if text.encode() in file.read_bytes()]


def test_no_export_names_a_local_file_or_an_unread_column(fit, base, tmp_path, capsys):
    edit_json(base / "config.json", _name_or_path=str(base))
    rows = [{"subject": f"Box {index}", "team": "post", "patient_name": "x"} for index in range(30)]
    flags = ["--data.columns", "{prompt: subject, response: team}", "--data.system", "Be brief."]
    first = fit("first", *flags, train=write_jsonl(tmp_path / "hospital.jsonl", rows))
    run = fit("run", "--model.adapter", first, train=tmp_path / "hospital.jsonl")
    assert "the system prompt" in capsys.readouterr().out
    commands.evaluate(run, compare=False)
    for command in (
        ["merge", "--out", "merged"],
        ["export", "--format", "gguf", "--out", "gguf"],
        ["export", "--out", "peft"],
    ):
        printed = cli(capsys, command[0], run, *command[1:]).out
        assert "the system prompt" in printed and 'the columns "subject", "team"' in printed
    for folder in (run / "adapter", "peft", "merged", "gguf"):
        assert not [file for word in ("hospital", "patient_name", "Box 1") for file in files_with(word, folder)]
        needs_its_base = folder in (run / "adapter", "peft")
        assert files_with(str(tmp_path), folder) == ["adapter_config.json"] * needs_its_base
    assert commands.evaluate("merged", max_new_tokens=1)["base_model"] == str(base)  # its owner still finds both


def test_an_adapter_of_the_first_format_is_exported_without_its_paths(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures"
    commands.export(stored / "format-1-dora/run", "peft")
    commands.merge(stored / "format-1-dora/run", "merged", base=stored / "format-1/base")
    assert files_with("/tmp/stored", "peft") == ["adapter_config.json"] and not files_with("/tmp/stored", "merged")
    assert "Be brief." in Path("peft/chat_template.jinja").read_text()


def test_the_report_hides_passwords_and_keys(fit):
    run = fit("run")
    config = yaml.safe_load((run / "config.yaml").read_text())
    uri = "https://ann:hunter2@tracking.example/api?access_token=hunter3&page=2"
    arguments = {"tracking_uri": uri, "secret_key": "hunter4", "headers": {"Authorization": "hunter5"}, "urls": [uri]}
    config["trainer"]["logger"] = {"class_path": "Logger", "init_args": arguments}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    summary = json.loads((run / "summary.json").read_text())
    summary["data"]["files"][0]["name"] = uri
    (run / "summary.json").write_text(json.dumps(summary))
    page = commands.report(run).read_text()
    assert "hunter" not in page and "tracking.example/api" in page and "page=2" in page


@pytest.mark.parametrize(
    "name", ["api_key", "apiKey", "aws_secret_access_key", "hf_token", "credentials.user", "PASSWORD"]
)
def test_these_names_are_secret(name):
    assert is_secret(name)


def test_no_setting_of_ours_is(fit):
    config = yaml.safe_load((fit("run") / "config.yaml").read_text())
    assert not [name for section in config.values() if isinstance(section, dict) for name in section if is_secret(name)]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://KEY:se/cr+et@bucket/run", "s3://(hidden)@bucket/run"),
        ("postgresql://ann:p@ss@db:5432/runs", "postgresql://(hidden)@db:5432/runs"),
        ("https://TOKEN@host/x", "https://(hidden)@host/x"),
        ("https://host/x?X-Amz-Signature=abc&v=1", "https://host/x?X-Amz-Signature=(hidden)&v=1"),
        ("http://host:8080/owner/data@train", "http://host:8080/owner/data@train"),
    ],
)
def test_only_the_credentials_of_a_url_are_hidden(url, shown):
    assert without_secrets(url) == shown


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such permissions")
def test_only_its_owner_can_read_the_cache(fit, tmp_path, monkeypatch):
    (cache := tmp_path / "cache").mkdir(0o755)
    (older := cache / f"tokens-{'0' * 32}").mkdir(0o755)
    monkeypatch.setenv("LIGHTNING_LORA_CACHE", str(cache))
    usual = os.umask(0o022)
    try:
        fit("run")
    finally:
        os.umask(usual)
    folders = [path for path in cache.iterdir() if path.is_dir()]
    assert older in folders and len(folders) > 2
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in folders} == {0o700}


@pytest.mark.skipif(sys.platform == "win32", reason="no file has such a name there")
def test_a_files_name_cannot_act_on_the_terminal(fit, capsys, caplog):
    name = Path("\x1b]0;title\x07\x1b[2J.jsonl")
    name.write_text(tiny.write_chats(Path("good.jsonl"), 3).read_text() + "{}\n")
    fit("run", "--data.on_bad_row", "skip", train=name)
    with pytest.raises(UserError) as error:
        InstructionDataModule(name, tokenizer=tiny.tokenizer()).setup()
    for text in ("".join(capsys.readouterr()), "".join(caplog.messages), str(error.value)):
        assert "\\x1b[2J" in text and "\x1b" not in text and "\x07" not in text
