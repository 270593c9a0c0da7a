"""The manual's commands run, its links lead somewhere, and its reference agrees with the signatures."""

import ast
import inspect
import re
import shlex
import shutil
from pathlib import Path

import pytest

import lightning_lora
from lightning_lora import callbacks, commands
from lightning_lora.cli import main
from lightning_lora.cli._early import stored_flags
from tests.gguf_export import models

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUIRED = inspect.Parameter.empty
CLASSES = [
    lightning_lora.LoRAModule,
    lightning_lora.InstructionDataModule,
    lightning_lora.SafeTensorsTeacher,
    *(getattr(callbacks, name) for name in callbacks.__all__),
]
# preview and plan take the arguments of the classes.
COMMANDS = [getattr(commands, name) for name in commands.__all__ if name not in ("preview", "plan")]
PRIVATE_ARGUMENTS = {"clock", "resume_hint", "on_progress", "on_row"}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_target(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


def test_every_setting_is_named_and_every_named_flag_exists():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES if page.name != "CHANGELOG.md")
    flags = stored_flags().takes
    ours = [flag for flag in flags if "." in flag and not flag.startswith("trainer.")]
    assert [flag for flag in ours if not re.search(rf"[`.]{flag.partition('.')[2]}\b", manual)] == []
    sections = "|".join({flag.partition(".")[0] for flag in flags if "." in flag})
    named = set(re.findall(rf"--((?:{sections})\.\w+)", manual))
    assert {flag for flag in named - flags.keys() if not flag.endswith(("init_args", "class_path"))} == set()


def argument_rows(heading):
    """The cells of each row of the reference's table of arguments under this heading."""
    section = re.split(rf"^#+ {heading}\n", prose(ROOT / "docs/reference.md"), flags=re.MULTILINE)[1]
    table = section.split("\n#")[0].split("| Argument | Default |")[1].split("\n\n")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def read_default(text):
    if text == "required":
        return REQUIRED
    literal = text.strip("`") or "None"
    try:
        return ast.literal_eval(literal)
    except ValueError:  # a bare word, such as auto
        return literal


def documented_defaults(name):
    shared = [row for row in argument_rows("Shared flags") if name in row[3].split(", ")]
    pairs = []
    for names_cell, defaults_cell, *_ in argument_rows(name) + shared:
        names = re.findall(r"`(?:--)?(\w+)`", names_cell)
        defaults = [read_default(text) for text in defaults_cell.split(", ")]
        if len(defaults) == 1:
            defaults *= len(names)
        pairs += zip(names, defaults, strict=True)
    assert len(pairs) == len(dict(pairs)), "an argument is listed twice"
    return dict(pairs)


@pytest.mark.parametrize("subject", CLASSES + COMMANDS, ids=lambda subject: subject.__name__)
def test_the_reference_has_each_argument_with_its_default(subject):
    parameters = inspect.signature(subject).parameters.values()
    actual = {one.name: one.default for one in parameters if one.name not in PRIVATE_ARGUMENTS}
    assert documented_defaults(subject.__name__) == actual


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")
@pytest.mark.parametrize(("page", "run"), [("README.md", "mine"), ("docs/tutorial.md", "banking")])
def test_the_commands_run_on_a_tiny_model(page, run, tmp_path, monkeypatch):
    base = models.train(tmp_path).with_name("base")
    shutil.copytree(ROOT / "examples" / "data", tmp_path / "examples" / "data")
    monkeypatch.chdir(tmp_path)
    for name, numbers in {"train": range(20), "test": range(20, 24)}.items():
        rows = [f"{word} {number},{word}_help" for number in numbers for word in ("card", "cash")]
        Path(f"{name}.csv").write_text("\n".join(["text,category", *rows]))
    Path("questions.txt").write_text("card 1\ncash 2\n")
    shorter = {"fit": ["--trainer.max_steps", "30"], "generate": ["--max_new_tokens", "8"]}
    shorter["evaluate"] = shorter["generate"]
    for line in re.findall(r"^lightning-lora (.*)", (ROOT / page).read_text(encoding="utf-8"), re.MULTILINE):
        args = [str(base) if word == MODEL else word for word in shlex.split(line)]
        main([*args, *shorter.get(args[0], ())])
    assert Path(f"gguf/{run}-q8_0.gguf").is_file() and list(Path(f"runs/{run}/evaluation").glob("*.json"))
