"""A few answers from the model as it trains."""

import json
import textwrap
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lightning import Callback, LightningModule, Trainer

from lightning_lora._chat.prompting import Prompter
from lightning_lora._forward.batch import IGNORE_INDEX
from lightning_lora._generation.generate import Sampling, complete
from lightning_lora._models.sharding import is_sharded
from lightning_lora._runs.folder import SAMPLES_FILE
from lightning_lora._system.files import check_writable, exists, read_json, to_path, write_text
from lightning_lora._system.logging import notice
from lightning_lora._system.phases import phase
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import UserError, check_number

_EXAMPLES_SEARCHED = 200
_OPENING = 32  # tokens that serve as the prompt of an example that has none


class _Question(NamedTuple):
    ids: list[int]
    prompt: str
    reference: str | None


class SampleGenerations(Callback):
    """Has the model answer the same prompts, greedily, before training, at each validation and at the end.

    Args:
        dirpath: A folder for `samples.json`. Default: write nothing.
        prompts: What to ask. Default: the first different prompts of the validation data.
        count: How many validation prompts to take; 0 for none.
        max_new_tokens: The longest answer.
        each_validation: Whether to answer at each validation, or only before and after training.
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        *,
        prompts: list[str] | None = None,
        count: int = 2,
        max_new_tokens: int = 48,
        each_validation: bool = True,
    ) -> None:
        check_number("count", count, at_least=0, whole=True)
        if isinstance(prompts, str):
            raise UserError("prompts must be a list of texts, not one text.")
        self.dirpath = None if dirpath is None else to_path(dirpath)
        self.prompts, self.count, self.each_validation = prompts, count, each_validation
        self.samples: list[dict[str, Any]] = []  # step, prompt, answer, finished and reference; on rank 0
        self._sampling = Sampling(max_new_tokens)
        self._questions: list[_Question] = []
        self._prompter: Any = None
        self._step: int | None = None
        self._trained = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.dirpath is not None and stage == "fit" and trainer.is_global_zero:
            check_writable(self.dirpath)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not hasattr(getattr(pl_module, "model", None), "generate"):
            raise UserError("SampleGenerations needs a module whose `model` is a transformers language model.")
        self._questions, self._step, self._trained = [], None, False
        if not (self.prompts or self.count):
            return
        data = getattr(trainer, "datamodule", None)
        if isinstance(data, InstructionDataModule):
            self._prompter = Prompter.as_trained(data.export_tokenizer(), data.describe())
        elif not self.prompts:
            raise UserError("Without an InstructionDataModule to take them from, SampleGenerations needs prompts=.")
        elif getattr(pl_module, "tokenizer", None) is None and not getattr(pl_module, "train_on_bytes", False):
            raise UserError("SampleGenerations needs the module to have a `tokenizer`.")
        else:
            self._prompter = Prompter(getattr(pl_module, "tokenizer", None))
        if self.prompts:
            self._questions = [_Question(self._prompter.encode(prompt), prompt, None) for prompt in self.prompts]
        elif isinstance(data, InstructionDataModule):
            examples = getattr(data.val_dataloader(), "dataset", ())
            self._questions = list(islice(_questions(examples, self._prompter), self.count))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.samples, self._trained = self._earlier(trainer.global_step), True
        if trainer.global_step == 0:
            self._sample(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.each_validation and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._sample(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sample(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run that resumes at its last step never starts training, and may have been stopped before these answers.
        if not self._trained and self._questions:
            self.samples = self._earlier(trainer.global_step)
            answered = any(sample["step"] == trainer.global_step for sample in self.samples)
            if not trainer.strategy.broadcast(answered):
                self._sample(trainer, pl_module)

    def _earlier(self, step: int) -> list[dict[str, Any]]:
        """They come from the file, so that a checkpoint holds none of the data."""
        if not step or self.dirpath is None or not exists(self.dirpath / SAMPLES_FILE):
            return self.samples if step else []
        try:
            return [sample for sample in read_json(self.dirpath / SAMPLES_FILE)["samples"] if sample["step"] <= step]
        except (UserError, KeyError, TypeError):
            notice(f"{self.dirpath / SAMPLES_FILE} is damaged, so the answers from before step {step} are left out.")
            return []

    def _sample(self, trainer: Trainer, module: Any) -> None:
        step = trainer.global_step
        if step == self._step or not self._questions or not (trainer.is_global_zero or is_sharded(module.model)):
            return
        self._step = step
        try:
            with phase(trainer, "validation"):
                answers = complete(module.model, self._prompter, [q.ids for q in self._questions], self._sampling)
            if trainer.is_global_zero:
                new = [
                    {"step": step, "prompt": q.prompt, "answer": text, "finished": finished, "reference": q.reference}
                    for q, (text, finished) in zip(self._questions, answers, strict=True)
                ]
                self.samples = [sample for sample in self.samples if sample["step"] != step] + new
                if self.dirpath is not None:
                    write_text(self.dirpath / SAMPLES_FILE, json.dumps({"samples": self.samples}, indent=2) + "\n")
                _log(trainer, new, step)
        except Exception as error:  # the run matters more than its samples
            notice(f"No sample answers at step {step}: {error if isinstance(error, UserError) else repr(error)}")


def _questions(examples: Any, prompter: Prompter) -> Iterator[_Question]:
    """Each example's tokens up to its first answer, exactly as the model is trained on them."""
    seen = set()
    for index in range(min(len(examples), _EXAMPLES_SEARCHED)):
        ids, labels = examples[index]
        start = int(np.argmax(labels != IGNORE_INDEX))
        start = start if start > 1 else min(_OPENING, max(1, len(ids) // 2))
        if (key := ids[:start].tobytes()) not in seen:
            seen.add(key)
            prompt, rest = ids[:start].tolist(), labels[start:].tolist()
            end = next(
                (at for at, token in enumerate(rest) if token == IGNORE_INDEX or token in prompter.stops), len(rest)
            )
            yield _Question(prompt, prompter.decode(prompt), prompter.decode(rest[:end], after=prompt))


def _log(trainer: Trainer, samples: list[dict[str, Any]], step: int) -> None:
    """To the loggers that take text: tables as in Weights & Biases, or Markdown as in TensorBoard."""
    rows = [[sample["prompt"], sample["answer"]] for sample in samples]
    for logger in trainer.loggers:
        if hasattr(logger, "log_text"):
            logger.log_text(key="samples", columns=["prompt", "answer"], data=rows, step=step)
        elif hasattr(experiment := getattr(logger, "experiment", None), "add_text"):
            for number, row in enumerate(rows, 1):  # indented, which Markdown shows as it is
                experiment.add_text(f"samples/{number}", textwrap.indent("\n".join(row), "    "), step)  # type: ignore[union-attr]
