"""The generate command: answers from an adapter or a model."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import astuple, fields, replace
from pathlib import Path
from typing import cast

from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._chat.prompter import Prompt
from lightning_lora._evaluation.answers import answer_key, model_identities
from lightning_lora._export.saved import SavedModel
from lightning_lora._generation.answers_file import AnswersFile
from lightning_lora._generation.complete import Completion, OnText, Prompts
from lightning_lora._generation.continuous import Limits
from lightning_lora._generation.generate import InferenceModel, answer_row
from lightning_lora._generation.prompts_file import PromptRow, read_prompts
from lightning_lora._generation.request import Sampling, answer_budget
from lightning_lora._system.files import to_path
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError, check_number

_BATCHES_IN_A_TURN = 8


def generate(
    model: str | os.PathLike[str],
    prompt: Prompt | None = None,
    *,
    prompts: str | os.PathLike[str] | Sequence[Prompt] | None = None,
    out: str | os.PathLike[str] | None = None,
    column: str | None = None,
    encoding: str | None = None,
    batch_size: int = 8,
    system: str | None = None,
    compare: bool = False,
    raw: bool | None = None,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    base: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    quantize: str = "auto",
    dtype: str = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    on_text: OnText | None = None,
    on_row: Callable[[Json, int], object] | None = None,
) -> list[Json]:
    """A row for each prompt, in order, with `prompt`, `answer` and `finished`. The arguments are the command's flags.

    Args:
        model: An adapter, a run's folder or a model; a folder or a hub id.
        prompt: One text, or a list of messages.
        prompts: A file of prompts, or a list of them.
        on_text: Gets the answer to `prompt` piece by piece.
        on_row: Gets each row once it is ready, and the total number of rows.
    """
    if (prompt is None) == (prompts is None):
        raise UserError("Give either one prompt, or prompts.")
    check_number("batch_size", batch_size, at_least=1, whole=True)
    sampling = Sampling(max_new_tokens, temperature, top_k, top_p, seed)
    file = Path(os.path.expanduser(prompts)) if isinstance(prompts, str | os.PathLike) else None
    target = None if out is None else _output_file(out, file)
    if file is None and (column is not None or encoding is not None):
        raise UserError("column and encoding are for a file of prompts.")
    saved = SavedModel(model, base, revision, trust_remote_code, allow_pickle)
    if file is not None:
        questions = read_prompts(file, column, encoding, (saved.record.prompt or PromptFormat()).sources)
    elif prompt is not None:
        questions = [PromptRow(prompt)]
    else:
        given = cast(Sequence[Prompt], prompts)
        questions = [PromptRow(item, f"prompts[{index}]") for index, item in enumerate(given)]
    loaded = InferenceModel(saved, compare=compare, raw=raw, quantize=quantize, dtype=dtype, device=device)
    encoded = [_encode(loaded, question, system, max_new_tokens) for question in questions]  # before weights load
    rows: list[Json] = []

    def add_row(answer: Json) -> None:
        question = questions[len(rows)]
        rows.append({"prompt": question.prompt, **answer, **dict(question.kept)})
        if target is not None:
            target.add(rows[-1])
        if on_row is not None:
            on_row(rows[-1], len(questions))

    with nullcontext() if target is None else target.writing():
        for answer in () if target is None else target.resume(_keys(saved, loaded, sampling, encoded)):
            add_row(answer)
        if prompt is not None and not rows:
            add_row(loaded.answer(encoded[0], sampling, on_text))
        # With compare, a row needs both answers, so the models take turns for the first rows to come early.
        turn = _BATCHES_IN_A_TURN * batch_size if compare else max(1, len(encoded))
        for start in range(len(rows), len(encoded), turn):
            seeded = sampling if seed is None else replace(sampling, seed=(seed + start) % 2**63)
            _answer_in_order(loaded, encoded[start : start + turn], seeded, Limits(batch_size), add_row)
    return rows


def _keys(saved: SavedModel, loaded: InferenceModel, sampling: Sampling, prompts: Prompts) -> list[str]:
    """Each differs between any two requests that may be answered differently."""
    identities = list(model_identities(saved, with_base=loaded.compares).values())
    settings = [identities, loaded.arithmetic, astuple(sampling), sorted(loaded.prompter.stops)]
    return [answer_key(settings, prompt) for prompt in prompts]


def _answer_in_order(
    loaded: InferenceModel, prompts: Prompts, sampling: Sampling, limits: Limits, on_answer: Callable[[Json], None]
) -> None:
    tuned = loaded.complete(prompts, sampling, limits=limits) if loaded.compares else None
    ready: dict[int, Json] = {}
    sent = 0

    def send_ready(index: int, last: Completion) -> None:
        nonlocal sent
        ready[index] = answer_row(last, None) if tuned is None else answer_row(tuned[index], last)
        while sent in ready:
            on_answer(ready.pop(sent))
            sent += 1

    loaded.complete(prompts, sampling, as_base=loaded.compares, limits=limits, on_completion=send_ready)


def _output_file(out: str | os.PathLike[str], prompts: Path | None) -> AnswersFile:
    target = to_path(out)
    if prompts is not None and target.resolve() == prompts.resolve():
        raise UserError(f"The answers would replace the prompts in {target}. Give another --out.")
    return AnswersFile(target)


def _encode(loaded: InferenceModel, row: PromptRow, system: str | None, max_new_tokens: int) -> list[int]:
    try:
        system = row.system if system is None else system
        ids = loaded.prompter.encode(row.prompt, system=system, tools=row.tools, arguments=row.arguments)
        answer_budget(loaded.skeleton, ids, max_new_tokens)  # raises if the prompt does not fit
    except UserError as error:
        raise UserError(f"{row.place}: {error}" if row.place else str(error)) from None
    return ids


class ChatSession:
    def __init__(self, options: Json) -> None:
        """`options` are the arguments of `generate`."""
        self.history: list[dict[str, str]] = []
        self._system = options["system"]
        self._sampling = Sampling(**{field.name: options[field.name] for field in fields(Sampling)})
        finding = ("model", "base", "revision", "trust_remote_code", "allow_pickle")
        saved = SavedModel(*(options[name] for name in finding))
        loading = ("compare", "raw", "quantize", "dtype", "device")
        self._model = InferenceModel(saved, **{name: options[name] for name in loading})

    def answer(self, message: str, on_text: Callable[[str], object] | None) -> Json:
        turns = [*self.history, {"role": "user", "content": message}]
        prompter = self._model.prompter
        ids = prompter.encode(message if prompter.raw else turns, system=self._system)
        row = self._model.answer(ids, self._sampling, on_text)
        self.history = [*turns, {"role": "assistant", "content": row["answer"]}]
        return row
