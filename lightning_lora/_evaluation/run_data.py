"""Finding the rows that a finished run trained on and held out, and reading other files as it read its own."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from itertools import islice

from lightning_lora._chat.prompt_format import PromptFormat, SourceFormat
from lightning_lora._chat.values import BadRowError
from lightning_lora._evaluation.cases import Case, has_form, make_cases, read_exchanges, sample, seen_positions
from lightning_lora._evaluation.names import RANKING, REWARD
from lightning_lora._export.saved import SavedModel
from lightning_lora._hub.source import max_positions
from lightning_lora._inference.model import InferenceModel
from lightning_lora._stored.adapter_record import AnswerForm, DataSummary, PreferenceKind
from lightning_lora._stored.run_record import PromptSet, RowSettings, RunRecord
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._corpus import Corpus
from lightning_lora.data._formats.advice import columns_setting
from lightning_lora.data._formats.detect import Columns, named_columns
from lightning_lora.data._formats.row import quote_names
from lightning_lora.data._formats.shaping import could_give
from lightning_lora.data._inherit import inherit
from lightning_lora.data._module import corpus_as_of
from lightning_lora.data._readers.entries import Entry, read_entries, with_streams
from lightning_lora.data._readers.sources import find_sources
from lightning_lora.data._selection import SelectedRow, Selection
from lightning_lora.errors import UserError

Shape = tuple[Columns | None, str | None]  # the columns and the system prompt
_ROWS_TRIED = 20
_MOST_VALIDATION_ROWS = 500
MAX_STAGES = 20
_NOT_ARGUMENTS = ("val", "test", "in_memory", "takes_first_rows")
_NO_RECORD = "It does not say where its data is."


class RunData:
    def __init__(self, saved: SavedModel) -> None:
        self.saved = saved
        self._run = saved.run or RunRecord()
        self._summary = saved.record.data or DataSummary()
        self.prompt = saved.record.prompt

    @property
    def shapes(self) -> list[Shape]:
        prompt = self.prompt or PromptFormat()
        return [(source.columns, source.system) for source in prompt.sources or [SourceFormat(None, prompt.system)]]

    @property
    def preference(self) -> PreferenceKind | None:
        return self._summary.preference

    @property
    def has_only_prompts(self) -> bool:
        """Whether it learned from its own answers, so that its rows need have none."""
        return self._summary.prompts

    @cached_property
    def answer_form(self) -> AnswerForm | None:
        """A run of format 1 has not stored it, so its data is read again."""
        if self._summary.answers is None and self._summary.digest is None:
            with suppress(UserError):
                return self.corpus.answer_form
        return self._summary.answers

    @property
    def has_labels(self) -> bool:
        return bool(self.answer_form and self.answer_form.labels)

    def form_for(self, cases: Sequence[Case]) -> AnswerForm | None:
        """The form of its answers, if these rows have it too."""
        return self.answer_form if self.answer_form and has_form(cases, self.answer_form) else None

    def is_own_task(self, cases: Sequence[Case], lead: str) -> bool | None:
        """Whether these rows, which the metric `lead` judges, are like those of training. None if nothing tells."""
        if lead == REWARD and self.saved.record.training.rewards:
            return None
        if self.answer_form is not None:
            return has_form(cases, self.answer_form)
        validation = self.saved.record.training.validation
        is_unlike = validation is not None and validation.task and lead not in validation.task and lead not in RANKING
        return False if is_unlike else None

    def validation_cases(self, model: InferenceModel) -> list[Case]:
        """Without the prompts that were trained on. Empty if the rows cannot be found."""
        try:
            exchanges = read_exchanges(self.held_out(may_test=False)[1], "auto", Counter())
            seen = seen_positions(exchanges, self.trained_prompts or PromptSet())
            unseen = sample(
                [exchange for exchange in exchanges if exchange.position not in seen], _MOST_VALIDATION_ROWS
            )
            return make_cases(unseen, model.prompter, max_positions(model.skeleton.config), Counter())
        except UserError:
            return []

    @property
    def train(self) -> object:
        """As the data module took it. None where that is not known."""
        return self._run.rows and self._run.rows.train

    @cached_property
    def earlier(self) -> "RunData | None":
        """The stage that this one went on from. Raises UserError if that is gone."""
        name = self._run.earlier_adapter
        return RunData(SavedModel(name, None, None, trust=self.saved.source.trust_remote_code)) if name else None

    def has_prompts_of(self, other: "RunData") -> bool:
        return self._summary.digest is not None and self._summary.digest == other._summary.digest

    def training(self, *, with_held_out: bool = False) -> Selection:
        """`with_held_out` adds the validation rows that were split from it."""
        try:
            selection = Selection.of(self.corpus, "train")
        except UserError as error:
            raise UserError(f"Cannot find the training rows of {self.saved.name}. {error}") from error
        assert selection is not None
        return replace(selection, rows=None) if with_held_out else selection

    def has_rows_of(self, other: "RunData") -> bool:
        return (self._run.rows, self._run.split, self.prompt) == (other._run.rows, other._run.split, other.prompt)

    def held_out(self, *, may_test: bool = True) -> tuple[str, Selection]:
        """The split's name and its rows: the test rows, or else the validation rows."""
        if (rows := self._run.rows) is None:
            raise UserError(f"{self.saved.name} does not say where its data is. {_give_data()}")
        has_test = may_test and self._run.split.test_examples
        if not (has_test or self._run.split.val_examples):
            raise UserError(f"{self.saved.name} was trained with no test or validation rows. {_give_data()}")
        split, name = ("test", "test") if has_test else ("val", "validation")
        try:
            _refuse_in_memory(rows, split)
            if getattr(rows, split) is not None:
                return name, self._given_rows(rows, split)
            if (selection := Selection.of(self.corpus, split)) is None:
                raise UserError(f"Its {name} files are gone.")
        except UserError as error:
            raise UserError(f"Cannot find the {name} rows of {self.saved.name}. {error} {_give_data()}") from error
        return name, selection

    @cached_property
    def trained_prompts(self) -> PromptSet | None:
        """In all stages. None, with a notice, where they cannot be found. A model with no record has none."""
        try:
            return self.find_trained_prompts()
        except UserError as error:
            if self.prompt is not None or self.saved.is_adapter:
                notice(f"The prompts are not checked against those that {self.saved.name} was trained on. {error}")
        return None

    def find_trained_prompts(self, stages: int = MAX_STAGES) -> PromptSet:
        """Raises UserError with the reason, if those of the last stage are unknown."""
        if self._run.trained_prompts is not None:
            return self._run.trained_prompts
        prompts = self.corpus.trained_prompts
        with suppress(UserError):
            if stages and self.earlier is not None:
                prompts |= self.earlier.find_trained_prompts(stages - 1)
        return prompts

    def _given_rows(self, rows: RowSettings, split: str) -> Selection:
        defaults = Entry(None, "", rows.columns, rows.system, takes_first_rows=rows.takes_first_rows)
        entries = read_entries(getattr(rows, split), split, defaults)
        prompts = self.has_only_prompts
        entries = [inherit(one, split, self.prompt, rows.encoding, self.preference, prompts=prompts) for one in entries]
        sources = find_sources({split: entries}, rows.encoding)[split]
        return Selection(sources, None, rows.on_bad_row == "skip", prompts=prompts)

    @cached_property
    def corpus(self) -> Corpus:
        """The split is drawn again, and must come out as it did."""
        if (rows := self._run.rows) is None:
            raise UserError(_NO_RECORD)
        _refuse_in_memory(rows, "train")
        settings = {name: value for name, value in asdict(rows).items() if name not in _NOT_ARGUMENTS}
        settings["train_on"] = self._summary.train_on or "assistant"
        settings["chat_template_kwargs"] = (self.prompt or PromptFormat()).chat_template_kwargs
        has_own_val = rows.val is not None or "val" in rows.in_memory
        if has_own_val:
            settings["val_fraction"] = 0
        data = InstructionDataModule(tokenizer=self.saved.tokenizer, **settings)
        then = self._run.split
        with suppress(UserError):
            corpus = corpus_as_of(data, self.saved.data_records)
            now = replace(corpus.split, test_examples=then.test_examples, digest=then.digest and corpus.split.digest)
            if (replace(now, val_examples=then.val_examples) if has_own_val else now) == then:
                return corpus
        or_reread = ", or this version reads it differently" * (self._run.trained_prompts is None)
        raise UserError(f"The training data has changed since{or_reread}: {_names(rows.train)}.")


def file_rows(given: object, split: str, shape: Shape, encoding: str | None, skips_bad_rows: bool) -> Selection:
    """`given` is what the data module's argument of that split takes."""
    entries = read_entries(with_streams(given, {}), split, Entry(None, "", *shape))
    return Selection(find_sources({split: entries}, encoding)[split], None, skips_bad_rows)


def read_as_trained(
    read: Callable[[Shape], Selection],
    prompt: PromptFormat | None,
    preference: PreferenceKind | None,
    others: tuple[Columns, ...] = (),
) -> Selection:
    """With the first columns of training that fit the rows, or else `others`, or else their detected format."""
    prompt = prompt or PromptFormat()
    problems = []
    for shape in _shapes(prompt, others):
        try:
            selection = replace(read(shape), preference=preference)
            first = [row for row in islice(selection, _ROWS_TRIED) if row.content is not None]
        except UserError as error:
            problems.append(error)
            continue
        if first and all(isinstance(row.content, BadRowError) for row in first):
            problems.append(UserError(f"{first[0].place}: {first[0].content}."))
            continue
        if problems and not named_columns(shape[0]):
            _refuse_other_prompts(first, prompt)
        return selection
    raise problems[0]


def _refuse_other_prompts(rows: list[SelectedRow], prompt: PromptFormat) -> None:
    """Rows that lack the columns of training must hold prompts as its templates made them."""
    templates = [(source.columns or {}).get("prompt") for source in prompt.sources]
    for row in rows:
        turns = row.content[0].messages if isinstance(row.content, list) else []
        question = next((turn["content"] for turn in reversed(turns) if turn["role"] == "user"), None)
        if question is not None and not any(could_give(template, question) for template in templates):
            names = sorted({name for source in prompt.sources for name in named_columns(source.columns)})
            raise UserError(
                f"{row.place}: training built its rows from the columns {quote_names(names)}, and this prompt is not "
                f"built that way. Add those columns, or name others, as in {columns_setting(prompt='A', response='B')}."
            )


def _shapes(prompt: PromptFormat, others: tuple[Columns, ...]) -> Iterator[Shape]:
    named = [source for source in prompt.sources if named_columns(source.columns)]
    for source in sorted(named, key=lambda source: -len(named_columns(source.columns))):
        yield source.columns, source.system
    detected = [source for source in prompt.sources if source not in named]
    systems = {source.system for source in detected}
    system = systems.pop() if len(systems) == 1 else prompt.system
    yield from ((columns, system) for columns in others)
    yield detected[0].columns if detected else None, system  # which may still name the label


def _refuse_in_memory(rows: RowSettings, split: str) -> None:
    if split in rows.in_memory:
        raise UserError(f"Its `{split}` was given as rows in memory, not as a file.")


def _names(given: object) -> str:
    entries = given if isinstance(given, list) else [given]
    return ", ".join(str(entry["path"] if isinstance(entry, dict) else entry) for entry in entries)


def _give_data() -> str:
    return f"Give held-out rows with {setting('data')}."
