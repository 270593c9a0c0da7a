"""Mistakes in flags are reported before torch is imported. Run this file to write the list of flags anew."""

import json
import subprocess
import sys
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints

import lightning
import pytest

from lightning_lora import InstructionDataModule, LoRAModule, cli
from lightning_lora.cli._config import RunCLI
from lightning_lora.cli._early import FLAGS_FILE, check_flags, stored_flags
from lightning_lora.cli._given import SECTIONS, Given
from lightning_lora.cli._parser import OWN_FLAGS
from lightning_lora.commands._run_settings import CALLBACKS
from lightning_lora.errors import UserError

WORDS = {bool: ["true", "false"], int: ["a whole number"], float: ["a number"], str: ["text"], NoneType: ["null"]}
WHOLE = "--model.base b --data.train t --out o"


def in_words(hint):
    words = []
    for kind in get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]:
        if get_origin(kind) is Literal:
            words += map(str, get_args(kind))
        elif isinstance(kind, type) and kind in WORDS:
            words += WORDS[kind]
        else:
            return []
    return sorted(words, key=lambda word: (word == "null", word == "a number"))  # a union's order may vary


def parsers_flags():
    classes = {"model": LoRAModule, "data": InstructionDataModule, "trainer": lightning.Trainer} | CALLBACKS
    hints = {
        f"{section}.{name}": hint
        for section, kind in classes.items()
        for name, hint in get_type_hints(kind.__init__).items()
    }
    names = RunCLI("fit", Given()).parser.flag_names() - {*SECTIONS, *OWN_FLAGS["fit"]}
    return {name: in_words(hints.get(name)) for name in sorted(names) if not name.endswith(".help")}


def test_the_stored_flags_are_the_parsers():
    stored, own = stored_flags(), parsers_flags()
    skipped = () if lightning.__version__.startswith(f"{stored.lightning}.") else "trainer."
    differing = {name for name in {*stored.takes, *own} if stored.takes.get(name) != own.get(name)}
    assert not {name for name in differing if not name.startswith(skipped)}, "Run: python -m tests.cli.test_early"


MISTAKES = {
    "fit --model.base b --data.train t": "fit needs --out",
    "sweep --model.base b --data.train t --grid model.rank=1,2": "sweep needs --out",
    "fit --data.train t --out o": "Give a base model as --model.base",
    "preview --model.base b": "There is no data",
    f"fit {WHOLE} --model.lora_alpha 8": "Did you mean --model.alpha?",
    f"fit {WHOLE} --lr 1e-3": "Did you mean --model.lr?",
    f"fit {WHOLE} --trainer.max_epoch 2": "Did you mean --trainer.max_epochs?",
    f"fit {WHOLE} --model.rank high": "--model.rank takes a whole number, not high.",
    f"plan {WHOLE} --resume": "There is no setting --resume",
    f'validate {WHOLE} --config {{"model":{{"rnak":1}}}}': "Did you mean --model.rank?",
    f"test {WHOLE} --config none.yaml": "There is no config none.yaml",
    "generate run --temprature 1": "Did you mean --temperature?",
    "evaluate": "required",
    "audit run --top many": "--top",
    "merge": "required",
    "export": "required",
    "verify": "required",
}


def test_a_mistake_is_reported_without_torch(tmp_path):
    code = """if True:
        import sys
        from lightning_lora.cli import main
        for line in sys.argv[1:]:
            try:
                main(line.split(" "))
            except SystemExit as stop:
                print(stop.code, "torch" in sys.modules, file=sys.stderr, end="\\0")"""
    done = subprocess.run([sys.executable, "-c", code, *MISTAKES], cwd=tmp_path, capture_output=True, text=True)
    for said, expected in zip(done.stderr.split("\0")[:-1], MISTAKES.values(), strict=True):
        assert expected in said and said.endswith("2 False")


@pytest.mark.parametrize("key", ["model.rank", "model.lr", "model.activation_checkpointing", "trainer.max_epochs"])
def test_nothing_that_the_parser_takes_is_refused(key):
    parser = RunCLI("fit", Given())
    taken = 0
    for text in ("1", "-1", "1e3", "1.0", ".5", "0x10", "1_000", ".inf", "yes", "Off", "~", "", "auto", " 2 "):
        given = Given.read([*WHOLE.split(), f"--{key}={text}"])
        try:
            parser.parse(given)
        except UserError:
            continue
        taken += 1
        check_flags("fit", given)
    assert taken > 2


@pytest.mark.parametrize(
    "flags",
    [
        ["--model", "mine.Module", "--model.own", "1", "--data.train", "t", "--out", "o"],
        ["--out", "o", "--resume", "--data.own", "1"],
        ["--config", "{model: {<<: {base: b}}, data: {train: t}, out: o}"],
        ["--print_config"],
        [*WHOLE.split(), "--optimizer", "SGD", "--optimizer.momentum", "0.9", "--trainer.callbacks.patience", "1"],
    ],
)
def test_what_only_the_parser_can_judge_is_left_to_it(flags):
    assert check_flags("fit", Given.read(flags)) is None


if __name__ == "__main__":
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(words)}" for name, words in parsers_flags().items())
    version = lightning.__version__.rpartition(".")[0]
    Path(cli.__file__).with_name(FLAGS_FILE).write_text(f'{{"lightning": "{version}", "takes": {{\n{lines}\n}}}}\n')
