"""A few answers from the model as it trains."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from transformers import PreTrainedModel

from lightning_lora._chat.conversation import Conversation
from lightning_lora._chat.image_processing import keyed
from lightning_lora._chat.prompter import Prompter
from lightning_lora._context import DESIRABLE
from lightning_lora._evaluation.images import thumbnails
from lightning_lora._forward.batch import IGNORE_INDEX
from lightning_lora._generation.complete import complete
from lightning_lora._generation.request import Sampling
from lightning_lora._models.sharding import is_sharded
from lightning_lora._runs.folder import SAMPLES_FILE
from lightning_lora._system.activity import activity
from lightning_lora._system.files import check_writable, exists, read_json, to_path, write_json
from lightning_lora._system.lightning_internals import datamodule_of, phase
from lightning_lora._system.logging import notice
from lightning_lora._system.types import Json
from lightning_lora.callbacks._prompting import language_model, prompter_of
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._loader import Examples
from lightning_lora.data._tokens.cache import Store
from lightning_lora.errors import UserError, check_number

_EXAMPLES_SEARCHED = 200
_TEXT_PROMPT_TOKENS = 32


class _Question(NamedTuple):
    ids: list[int]
    prompt: str
    reference: str | None = None
    thumbnails: Sequence[str] = ()


class SampleGenerations(Callback):
    """Generates greedy answers to the same prompts before, during and after training.

    Args:
        dirpath: A folder for `samples.json`. Default: write nothing.
        prompts: What to ask. Default: the first distinct prompts of the validation data.
        count: How many validation prompts to take; 0 for none.
        max_new_tokens: The most tokens in an answer.
        each_validation: Whether to answer at each validation too.
        upload_rows: Whether validation prompts may go to a remote logger, such as Weights & Biases.
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        *,
        prompts: list[str] | None = None,
        count: int = 2,
        max_new_tokens: int = 48,
        each_validation: bool = True,
        upload_rows: bool = False,
    ) -> None:
        check_number("count", count, at_least=0, whole=True)
        if isinstance(prompts, str):
            raise UserError("prompts must be a list of texts, not one text.")
        self.dirpath = None if dirpath is None else to_path(dirpath)
        self.prompts, self.count, self.each_validation = prompts, count, each_validation
        self.upload_rows = upload_rows
        self.samples: list[Json] = []  # step, prompt, answer, finished and reference; on rank 0
        self._sampling = Sampling(max_new_tokens)
        self._questions: list[_Question] = []
        self._sampled_step: int | None = None
        self._trained = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.dirpath is not None and stage == "fit" and trainer.is_global_zero:
            check_writable(self.dirpath)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        language_model(trainer, "SampleGenerations")
        self._questions, self._sampled_step, self._trained = [], None, False
        if not (self.prompts or self.count):
            return
        data = datamodule_of(trainer)
        if not (self.prompts or isinstance(data, InstructionDataModule)):
            raise UserError("Without an InstructionDataModule, SampleGenerations needs prompts=.")
        self._prompter = prompter_of(trainer, "SampleGenerations")
        if isinstance(data, InstructionDataModule) and not self.prompts:
            examples = getattr(data.val_dataloader(), "dataset", ())
            self._questions = list(islice(_questions(examples, self._prompter), self.count))
        format = self._prompter.format
        system = format.sources[0].system if format.needs_system and not self._prompter.raw else None
        for prompt in self.prompts or ():
            self._questions.append(_Question(self._prompter.encode(Conversation(prompt, system=system)), prompt))

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        self._trained = True
        self._restore(trainer.global_step)
        if trainer.global_step == 0:
            self._sample(trainer, trainer.global_step)

    def on_validation_epoch_end(self, trainer: Trainer, *_: object) -> None:
        if self.each_validation and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._sample(trainer, trainer.global_step)

    def on_train_end(self, trainer: Trainer, *_: object) -> None:
        self._sample(trainer, trainer.global_step)

    def on_fit_end(self, trainer: Trainer, *_: object) -> None:
        # A run that resumes at its last step never starts training, and may lack its final answers.
        if not self._trained and self._questions:
            self._restore(trainer.global_step)
            answered = any(sample["step"] == trainer.global_step for sample in self.samples)
            if not trainer.strategy.broadcast(answered):
                self._sample(trainer, trainer.global_step)

    def _restore(self, step: int) -> None:
        """From the file, so that a checkpoint holds none of the data."""
        if step == 0:
            self.samples = []
        elif self.dirpath is not None and exists(file := self.dirpath / SAMPLES_FILE):
            try:
                self.samples = [sample for sample in read_json(file)["samples"] if sample["step"] <= step]
            except (UserError, KeyError, TypeError):
                self.samples = []
                notice(f"{file} is damaged, so the answers from before step {step} are left out.")

    def _sample(self, trainer: Trainer, step: int) -> None:
        model = cast(PreTrainedModel, trainer.lightning_module.model)
        if step == self._sampled_step or not self._questions or not (trainer.is_global_zero or is_sharded(model)):
            return
        self._sampled_step = step
        try:
            with phase(trainer, "validation"), activity("Writing sample answers"):
                prompts = [question.ids for question in self._questions]
                # The run's memory was planned without a float copy of an NF4 base.
                answers = complete(model, self._prompter, prompts, self._sampling, copy_weights=False)
            if not trainer.is_global_zero:
                return
            new = [
                {"step": step, "prompt": q.prompt, "answer": a.text, "finished": a.finished, "reference": q.reference}
                | ({"thumbnails": q.thumbnails} if q.thumbnails else {})
                for q, a in zip(self._questions, answers, strict=True)
            ]
            others = [sample for sample in self.samples if sample["step"] != step]
            self.samples = sorted(others + new, key=lambda sample: sample["step"])
            if self.dirpath is not None:
                write_json(self.dirpath / SAMPLES_FILE, {"samples": self.samples})
            _log(trainer, step, new, may_upload=bool(self.prompts) or self.upload_rows)
        except Exception as error:  # the run matters more than its samples
            notice(f"No sample answers at step {step}: {error if isinstance(error, UserError) else repr(error)}")


def _questions(examples: Examples, prompter: Prompter) -> Iterator[_Question]:
    """Each distinct prompt: an example's tokens up to its first answer."""
    seen = set()
    ends = {IGNORE_INDEX, *prompter.stops}
    for index in range(min(len(examples), _EXAMPLES_SEARCHED)):
        ids, labels = examples[index]
        if isinstance(examples, Store):
            stored = examples.rows(index)[0]
            if not stored.extras.get(DESIRABLE, True):  # it is no reference
                continue
            ids = keyed(ids, stored.photos, prompter.images)
        start = int(np.argmax(labels != IGNORE_INDEX))
        if start <= 1 and ids.min() < 0:  # it could end inside an image
            continue
        if start <= 1:  # plain text
            start = min(_TEXT_PROMPT_TOKENS, max(1, len(ids) // 2))
        prompt = ids[:start].tolist()
        if tuple(prompt) not in seen:
            seen.add(tuple(prompt))
            answer = list(takewhile(lambda token: token not in ends, labels[start:].tolist()))
            yield _Question(
                prompt, prompter.decode(prompt), prompter.decode(answer, after=prompt), thumbnails(prompt, prompter)
            )


def _log(trainer: Trainer, step: int, samples: list[Json], *, may_upload: bool) -> None:
    rows = [[sample["prompt"], sample["answer"]] for sample in samples]
    for logger in trainer.loggers:
        if not (may_upload or isinstance(logger, TensorBoardLogger)):
            continue
        if hasattr(logger, "log_text"):  # Weights & Biases
            logger.log_text(key="samples", columns=["prompt", "answer"], data=rows, step=step)
        elif add_text := getattr(getattr(logger, "experiment", None), "add_text", None):  # TensorBoard
            for number, row in enumerate(rows, 1):  # Markdown leaves indented text as it is
                add_text(f"samples/{number}", textwrap.indent("\n".join(row), "    "), step)
