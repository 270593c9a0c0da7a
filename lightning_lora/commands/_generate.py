"""Answers from an adapter or a model."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_lora._chat.prompting import Prompt
from lightning_lora._export.saved import SavedModel
from lightning_lora._generation.generate import Sampling, room_after
from lightning_lora._generation.inference_model import InferenceModel
from lightning_lora._generation.prompts_file import Question, read_prompts
from lightning_lora._system.files import AnyPath, check_writable, to_path, write_text
from lightning_lora.errors import UserError, check_number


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
    on_text: Callable[[str], Any] | None = None,
    on_row: Callable[[dict[str, Any], int], Any] | None = None,
) -> list[dict[str, Any]]:
    """A row for each prompt, in order, with `prompt`, `answer` and `finished`. The arguments are the command's flags.

    Args:
        model: An adapter, a run's folder or a model; a folder or a hub id.
        prompt: One text, or a list of messages.
        prompts: A file of prompts, or a list of them.
        on_text: Gets the answer to `prompt` piece by piece.
        on_row: Gets each row once it is ready, and the number of all rows.
    """
    if (prompt is None) == (prompts is None):
        raise UserError("Give either one prompt, or prompts.")
    check_number("batch_size", batch_size, at_least=1, whole=True)
    sampling = Sampling(max_new_tokens, temperature, top_k, top_p, seed)
    file = Path(os.path.expanduser(prompts)) if isinstance(prompts, str | os.PathLike) else None
    target = None if out is None else _output_file(out, file)
    if file is not None:
        questions = read_prompts(file, column, encoding)
    elif column is not None or encoding is not None:
        raise UserError("column and encoding are for a file of prompts.")
    elif prompt is not None:
        questions = [Question(prompt)]
    else:
        questions = [Question(given, f"prompts[{index}]") for index, given in enumerate(prompts)]  # type: ignore[arg-type]
    saved = SavedModel(model, base, revision, trust_remote_code)
    responder = InferenceModel(
        saved, compare=compare, raw=raw, quantize=quantize, dtype=dtype, device=device, allow_pickle=allow_pickle
    )
    rows = []
    for row in _answers(responder, questions, system, sampling, batch_size, None if prompt is None else on_text):
        rows.append(row)
        if on_row is not None:
            on_row(row, len(questions))
    if target is not None:
        write_text(target, "".join(json_line(row) for row in rows))
    return rows


def json_line(row: dict[str, Any]) -> str:
    return json.dumps(row, default=str) + "\n"


def _output_file(out: str | os.PathLike[str], prompts: Path | None) -> AnyPath:
    target = to_path(out)
    check_writable(target.parent)
    if target.exists() and not target.is_file():
        raise UserError(f"{target} is not a regular file. --out names the JSONL file for the answers.")
    if prompts is not None and target.resolve() == prompts.resolve():
        raise UserError(f"The answers would replace the prompts in {target}. Give another --out.")
    return target


def _answers(
    responder: InferenceModel,
    questions: list[Question],
    system: str | None,
    sampling: Sampling,
    batch_size: int,
    on_text: Callable[[str], Any] | None,
) -> Iterator[dict[str, Any]]:
    encoded = []
    for question in questions:  # all of them, before any weights load
        try:
            encoded.append(responder.prompter.encode(question.prompt, system=system, tools=question.tools))
            room_after(responder.skeleton, encoded[-1], sampling.max_new_tokens)
        except UserError as error:
            raise UserError(f"{question.place}: {error}" if question.place else str(error)) from None
    for start in range(0, len(questions), batch_size):
        # With one seed for all batches, a repeated prompt would repeat its answer.
        seeded = sampling if sampling.seed is None else replace(sampling, seed=(sampling.seed + start) % 2**63)
        answers = responder.answer(encoded[start : start + batch_size], seeded, on_text)
        for question, answer in zip(questions[start : start + batch_size], answers, strict=True):
            yield {"prompt": question.prompt, **answer, **dict(question.kept)}
