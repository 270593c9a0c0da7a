"""Finding the rows that a finished run trained on and held out, and reading other files as it read its own."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cached_property
from itertools import islice

import yaml

from lightning_lora._chat.values import BadRowError
from lightning_lora._export.saved import SavedModel
from lightning_lora._system.files import AnyPath, exists
from lightning_lora._system.logging import notice
from lightning_lora._system.types import Json, PreferenceKind
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._corpus import Corpus
from lightning_lora.data._formats.detect import Columns, named_columns
from lightning_lora.data._module import ROW_SETTINGS, corpus_as_of
from lightning_lora.data._readers.entries import Entry, read_entries, with_streams
from lightning_lora.data._readers.sources import find_sources
from lightning_lora.data._selection import Selection
from lightning_lora.errors import UserError

Shape = tuple[Columns | None, str | None]  # the columns and the system prompt
_ROWS_TRIED = 20
_GIVE_DATA = "Give held-out rows with --data."


class RunData:
    def __init__(self, saved: SavedModel, config: AnyPath | None) -> None:
        """`config` is the run's config.yaml, for an export that does not record its data's arguments."""
        self._saved, self.described = saved, saved.record.data
        # A model from the hub must not choose which of the user's files are read.
        self._arguments: Json | None = self.described.get("arguments") if saved.source.is_folder else None
        if self._arguments is None and config is not None and exists(config):
            self._arguments = _data_section(config)

    @property
    def shapes(self) -> list[Shape]:
        sources = self.described.get("sources") or [{"columns": None, "system": self.described.get("system")}]
        return [(source["columns"], source["system"]) for source in sources]

    @property
    def preference(self) -> PreferenceKind | None:
        return self.described.get("preference")

    def held_out(self) -> tuple[str, Selection]:
        """The split's name and its rows: the test rows, or else the validation rows."""
        if self._arguments is None:
            raise UserError(f"{self._saved.name} does not say where its data is. {_GIVE_DATA}")
        split, name = ("test", "test") if self.described.get("test_examples") else ("val", "validation")
        if not self.described.get(f"{split}_examples"):
            raise UserError(f"{self._saved.name} was trained with no test or validation rows. {_GIVE_DATA}")
        try:
            self._refuse_in_memory(split)
            if (given := self._arguments.get(split)) is not None:
                shape = self._arguments.get("columns"), self._arguments.get("system")
                options = self._arguments.get("encoding"), self._arguments.get("on_bad_row") == "skip"
                return name, file_rows(given, split, shape, *options)
            if (selection := Selection.of(self._corpus, split)) is None:
                raise UserError(f"Its {name} files are gone.")
        except UserError as error:
            raise UserError(f"Cannot find the {name} rows of {self._saved.name}. {error} {_GIVE_DATA}") from error
        return name, selection

    def trained(self) -> Selection | None:
        """None, with a notice, where they cannot be found. A model with no record of training has none."""
        try:
            if self._arguments is not None:
                return Selection.of(self._corpus, "train")
            reason = "It does not say where its data is."
        except UserError as error:
            reason = str(error)
        if self.described or self._saved.is_adapter:
            notice(f"The prompts are not checked against those that {self._saved.name} was trained on. {reason}")
        return None

    @cached_property
    def _corpus(self) -> Corpus:
        """The split is drawn again, and must come out as it did."""
        assert self._arguments is not None
        self._refuse_in_memory("train")
        arguments, then = self._arguments, self.described
        settings = {name: arguments[name] for name in ROW_SETTINGS if name in arguments}
        settings |= {name: then[name] for name in ("max_length", "train_on", "chat_template_kwargs") if name in then}
        compared = ["train_examples", "tokens", "supervised_tokens"]
        if arguments.get("val") is not None or "val" in arguments.get("in_memory", ()):
            settings["val_fraction"] = 0
        else:
            compared.append("val_examples")
        data = InstructionDataModule(arguments.get("train"), tokenizer=self._saved.tokenizer, **settings)
        day = date.fromisoformat(then.get("template_date") or date.today().isoformat())
        for first_rules in (False, True):
            with suppress(UserError):
                corpus = corpus_as_of(data, day, then.get("preference"), first_rules=first_rules)
                now, digest = corpus.describe(), corpus.split_digest
                if all(now[name] == then.get(name) for name in compared) and then.get("split_digest", digest) == digest:
                    return corpus
        raise UserError(f"The training data has changed since: {_names(arguments['train'])}.")

    def _refuse_in_memory(self, split: str) -> None:
        if split in (self._arguments or {}).get("in_memory", ()):
            raise UserError(f"Its `{split}` was given as rows in memory, not as a file.")


def file_rows(given: object, split: str, shape: Shape, encoding: str | None, skips_bad_rows: bool) -> Selection:
    """`given` is what the data module's argument of that split takes."""
    entries = read_entries(with_streams(given, {}), split, Entry(None, "", *shape))
    return Selection(find_sources({split: entries}, encoding, first_rules=False)[split], None, skips_bad_rows)


def read_as_trained(read: Callable[[Shape], Selection], described: Json, others: tuple[Columns, ...] = ()) -> Selection:
    """With the first columns of training that fit the rows, or else `others`, or else their detected format."""
    named = [source for source in described.get("sources", ()) if named_columns(source["columns"])]
    problems = []
    for shape in _shapes(described, named, others):
        try:
            selection = replace(read(shape), preference=described.get("preference"))
            first = [row for row in islice(selection, _ROWS_TRIED) if row.content is not None]
        except UserError as error:
            problems.append(error)
            continue
        if first and all(isinstance(row.content, BadRowError) for row in first):
            problems.append(UserError(f"{first[0].place}: {first[0].content}."))
            continue
        if problems and len(named) == len(described.get("sources", ())) > 0 and not named_columns(shape[0]):
            notice(f"{selection.sources.name} lacks the columns of training, so its prompts are used as they are.")
        return selection
    raise UserError(str(problems[0]).replace("which --data.columns names", "which training read"))


def _shapes(described: Json, named: list[Json], others: tuple[Columns, ...]) -> Iterator[Shape]:
    for source in sorted(named, key=lambda source: -len(named_columns(source["columns"]))):
        yield source["columns"], source["system"]
    detected = [source for source in described.get("sources", ()) if source not in named]
    systems = {source["system"] for source in detected}
    system = systems.pop() if len(systems) == 1 else described.get("system")
    yield from ((columns, system) for columns in others)
    yield detected[0]["columns"] if detected else None, system  # which may still name the label


def _data_section(config: AnyPath) -> Json:
    try:
        section = yaml.safe_load(config.read_bytes())["data"]
        return dict(section.get("init_args", section))
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{config} is not as fit wrote it ({type(error).__name__}).") from error


def _names(given: object) -> str:
    entries = given if isinstance(given, list) else [given]
    return ", ".join(str(entry["path"] if isinstance(entry, dict) else entry) for entry in entries)
