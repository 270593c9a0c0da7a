"""What the generate command does: read the prompts, answer them in order, and keep the answers."""

import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import TypeVar, cast

from lightning_lora._chat.conversation import Conversation, Prompt
from lightning_lora._chat.image_format import ImageFormat
from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._evaluation.answers import answer_key, model_identities
from lightning_lora._evaluation.run_data import RunData
from lightning_lora._export.saved import SavedModel
from lightning_lora._generation.complete import Completion, OnText, Prompts
from lightning_lora._generation.continuous import Limits
from lightning_lora._generation.request import Sampling, answer_budget, seed_of_prompt
from lightning_lora._inference.answers_file import AnswersFile
from lightning_lora._inference.model import InferenceModel, Loading, answer_row
from lightning_lora._inference.prompts_file import PromptRow, given_prompts, read_prompts
from lightning_lora._models.vision import takes_images
from lightning_lora._stored.adapter_record import AnswerForm
from lightning_lora._system.files import to_path
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.commands._constrained import constrained, has_room
from lightning_lora.commands._opening import open_saved, weights_kept_by
from lightning_lora.commands._options import Name, Opening
from lightning_lora.errors import UserError

_BATCHES_IN_A_TURN = 8
_SAMPLES = ("temperature", "top_k", "top_p")
_Group = TypeVar("_Group", Opening, Loading, Sampling, "Generation")


@dataclass(frozen=True)
class Questions:
    one: Prompt | None
    several: Name | Iterable[object] | None
    column: str | None
    encoding: str | None
    images: object = None  # one or a list, for `one`

    def __post_init__(self) -> None:
        if self.encoding is not None and self.file is None:
            raise UserError("encoding is for a file of prompts.", setting="encoding")
        if self.column is not None and self.several is None:
            raise UserError("column is for a file or a table of prompts.", setting="column")

    @property
    def file(self) -> Path | None:
        return Path(os.path.expanduser(self.several)) if isinstance(self.several, str | os.PathLike) else None

    def read(self, saved: SavedModel) -> list[PromptRow]:
        if self.one is not None and self.images:
            images = self.images if isinstance(self.images, list | tuple) else [self.images]
            named = [os.fspath(image) if isinstance(image, os.PathLike) else image for image in images]
            return [PromptRow(Conversation.about(named, self.one))]
        if self.one is not None:
            return [PromptRow(Conversation(self.one))]
        trained = saved.record.prompt or PromptFormat()
        if saved.record.prompt is None and takes_images(config := saved.whole_model.config()):
            trained = PromptFormat(images=ImageFormat(config.model_type, {}))  # so that no image is left unread
        if self.file is not None:
            return read_prompts(self.file, self.column, self.encoding, trained)
        return given_prompts(cast(Iterable[object], self.several), self.column, trained)


@dataclass(frozen=True)
class Generation:
    model: Name
    opening: Opening
    loading: Loading
    sampling: Sampling
    system: str | None
    compare: bool
    constrain: bool
    raw: bool | None

    def __post_init__(self) -> None:
        if self.constrain and (self.raw or self.sampling.arguments()["do_sample"]):
            sampling = " and ".join(setting(name) for name in _SAMPLES if getattr(self.sampling, name) is not None)
            raise UserError(
                f"{setting('constrain')} gives the likeliest answer to a prompt as in training, so it does not go with "
                + (f"{setting('raw')}." if self.raw else f"sampling. Leave {sampling} out."),
                setting="constrain",
            )

    def answer(
        self,
        given: Questions,
        out: Name | None,
        batch_size: int,
        on_text: OnText | None,
        on_row: Callable[[Json, int], object] | None,
    ) -> list[Json]:
        target = None if out is None else _output_file(out, given.file)
        saved = open_saved(self.model, self.opening)
        questions = given.read(saved)
        loaded, form = self.prepare(saved)
        encoded = [self.encode(loaded, form, question) for question in questions]  # before the weights load
        rows: list[Json] = []

        def add_row(answer: Json) -> None:
            conversation = questions[len(rows)].conversation
            rows.append({"prompt": conversation.prompt, **answer, **conversation.columns})
            if target is not None:
                target.add(rows[-1])
            if on_row is not None:
                on_row(rows[-1], len(questions))

        with nullcontext() if target is None else target.writing():
            for answer in () if target is None else target.resume(self._keys(saved, loaded, encoded)):
                add_row(answer)
            if given.one is not None and not rows:
                add_row(loaded.answer(encoded[0], self.sampling, on_text))
            # With compare, a row needs both answers, so the models take turns for the first rows to come early.
            turn = _BATCHES_IN_A_TURN * batch_size if self.compare else max(1, len(encoded))
            for start in range(len(rows), len(encoded), turn):
                prompts = encoded[start : start + turn]
                _answer_in_order(loaded, prompts, self._sampling_from(start), Limits(batch_size), add_row)
        return rows

    def prepare(self, saved: SavedModel) -> tuple[InferenceModel, AnswerForm | None]:
        """The model, and the form that its answers are held to."""
        kept = weights_kept_by(self.model)
        loaded = InferenceModel(saved, self.loading, compare=self.compare, raw=self.raw, kept=kept)
        if not self.constrain:
            return loaded, None
        if (form := RunData(saved).answer_form) is None:
            raise UserError(
                f"{setting('constrain')} needs a run whose training answers were a closed set of labels, or JSON. "
                f"Those of {saved.name} were neither, or are not known.",
                setting="constrain",
            )
        loaded.tuned = constrained(loaded, form)
        loaded.base = constrained(loaded, form, as_base=True)
        return loaded, form

    def _sampling_from(self, start: int) -> Sampling:
        seed = self.sampling.seed
        return self.sampling if seed is None else replace(self.sampling, seed=seed_of_prompt(seed, start))

    def encode(self, loaded: InferenceModel, form: AnswerForm | None, row: PromptRow) -> list[int]:
        conversation = row.conversation if self.system is None else replace(row.conversation, system=self.system)
        try:
            ids = loaded.prompter.encode(conversation)
            answer_budget(loaded.skeleton, ids, self.sampling.max_new_tokens)  # raises if the prompt does not fit
            if form is not None and not has_room(loaded, form, ids):
                raise UserError(f"The prompt has {len(ids):,} tokens, which leaves the model no room for an answer.")
        except UserError as error:
            if not row.place:
                raise
            raise UserError(f"{row.place}: {error}") from None
        return ids

    def _keys(self, saved: SavedModel, loaded: InferenceModel, prompts: Prompts) -> list[str]:
        """Each differs between any two requests that may be answered differently."""
        identities = list(model_identities(saved, with_base=loaded.compares).values())
        settings = [identities, loaded.arithmetic, astuple(self.sampling), sorted(loaded.prompter.stops)]
        settings += ["constrained"] * self.constrain
        return [answer_key(settings, prompt) for prompt in prompts]


def _answer_in_order(
    loaded: InferenceModel, prompts: Prompts, sampling: Sampling, limits: Limits, on_answer: Callable[[Json], None]
) -> None:
    tuned = loaded.tuned.complete(prompts, sampling, limits=limits) if loaded.compares else None
    ready: dict[int, Json] = {}
    sent = 0

    def send_ready(index: int, last: Completion) -> None:
        nonlocal sent
        ready[index] = answer_row(last, None) if tuned is None else answer_row(tuned[index], last)
        while sent in ready:
            on_answer(ready.pop(sent))
            sent += 1

    last = loaded.base if loaded.compares else loaded.tuned
    last.complete(prompts, sampling, limits=limits, on_completion=send_ready)


def _output_file(out: str | os.PathLike[str], prompts: Path | None) -> AnswersFile:
    target = to_path(out)
    if prompts is not None and target.resolve() == prompts.resolve():
        raise UserError(f"The answers would replace the prompts in {target}. Give another {setting('out')}.")
    return AnswersFile(target)


class Dialogue:
    """Each answer sees the earlier turns."""

    def __init__(self, generation: Generation) -> None:
        self.history: list[dict[str, str]] = []
        self._generation = generation
        self._model, self._form = generation.prepare(open_saved(generation.model, generation.opening))

    @classmethod
    def of(cls, options: Json) -> "Dialogue":
        """From the arguments of `generate`."""

        def group(kind: type[_Group]) -> _Group:
            return kind(**{one.name: options[one.name] for one in fields(kind)})

        groups = {"opening": group(Opening), "loading": group(Loading), "sampling": group(Sampling)}
        options = options | groups
        return cls(group(Generation))

    def answer(self, message: str, on_text: OnText | None) -> Json:
        turns = [*self.history, {"role": "user", "content": message}]
        prompter = self._model.prompter
        question = PromptRow(Conversation(message if prompter.raw else turns))
        ids = self._generation.encode(self._model, self._form, question)
        row = self._model.answer(ids, self._generation.sampling, on_text)
        if self._form is None:  # a label is given to each message on its own
            self.history = [*turns, {"role": "assistant", "content": row["answer"]}]
        return row
