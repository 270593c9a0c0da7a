"""The short help is plain text, so it is checked against the real parser."""

import re
import shlex
import subprocess
import sys
from functools import reduce

import pytest
import yaml

from lightning_lora.cli import main
from lightning_lora.cli._parser import COMMANDS, SHORT_HELP


def printed(capsys, *args):
    with pytest.raises(SystemExit) as stop:
        main(args)
    assert stop.value.code == 0
    return capsys.readouterr().out


def flags_in(text):
    return re.findall(r"^  (?:-\w(?: \w+)?, )?--([\w.-]+)", text, re.MULTILINE)


@pytest.mark.parametrize("command", SHORT_HELP)
def test_the_short_help_is_one_screen_of_the_parsers_own_flags_and_defaults(command, capsys):
    screen = printed(capsys, command, "--model.rank", "4", "-h", "--out", "run")
    assert screen == printed(capsys, command, "--help")
    assert len(screen.splitlines()) <= 40 and max(map(len, screen.splitlines())) <= 100
    assert flags_in(screen)[0] == "model.base" and "help-all" in flags_in(screen)

    every_flag = flags_in(printed(capsys, command, "--out", "run", "--help-all"))
    assert set(flags_in(screen)) <= set(every_flag)
    assert every_flag.index("model.base") < every_flag.index("data.train") < every_flag.index("trainer.accelerator")

    config = yaml.safe_load(printed(capsys, command, "--print_config"))
    defaults = re.findall(r"^  --(\S+) .*\(default: (.*)\)$", screen, re.MULTILINE)
    assert len(defaults) == screen.lower().count("default") > 0
    for flag, default in defaults:
        assert reduce(dict.get, flag.split("."), config) == yaml.safe_load(default), flag


@pytest.mark.parametrize("command", SHORT_HELP)
def test_the_example_parses(command, capsys):
    screen = printed(capsys, command, "--help").replace("\\\n", "")
    (example,) = re.findall(r"^  lightning-lora (.*)", screen, re.MULTILINE)
    config = yaml.safe_load(printed(capsys, *shlex.split(example), "--print_config"))
    assert config["model"]["base"] == "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_help_of_a_class_is_still_jsonargparses(capsys):
    assert "save_dir" in printed(capsys, "fit", "--trainer.logger.help", "lightning.pytorch.loggers.CSVLogger")


def test_no_commands_help_imports_a_slow_library():
    code = """
import contextlib, sys
from lightning_lora.cli import main
for command in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
print(*sys.modules)"""
    out = subprocess.check_output([sys.executable, "-c", code, *COMMANDS], text=True)
    assert re.findall(r"^usage: lightning-lora (\w+)", out, re.MULTILINE) == list(COMMANDS)
    slow = {"torch", "lightning", "transformers", "jsonargparse", "huggingface_hub", "numpy"}
    assert not slow & set(out.splitlines()[-1].split())
