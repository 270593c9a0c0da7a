"""The generate command: answers from an adapter or a model."""

from collections.abc import Callable, Sequence
from typing import Annotated

from lightning_lora._system.activity import IMPORTING, activity
from lightning_lora._system.types import Json
from lightning_lora.commands._options import SEVERAL, Name, Opening, Prompt, Rows
from lightning_lora.errors import UserError, check_number


def generate(
    model: Name,
    prompt: Prompt | None = None,
    *,
    image: Annotated[Name | Sequence[Name], SEVERAL] | None = None,
    prompts: Name | Sequence[Prompt] | Rows | None = None,
    out: Name | None = None,
    column: str | None = None,
    encoding: str | None = None,
    batch_size: int = 8,
    system: str | None = None,
    compare: bool = False,
    constrain: bool = False,
    raw: bool | None = None,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    base: Name | None = None,
    revision: str | None = None,
    quantize: str = "auto",
    dtype: str = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    on_text: Callable[[str], object] | None = None,
    on_row: Callable[[Json, int], object] | None = None,
) -> list[Json]:
    """A row for each prompt, in order, with `prompt`, `answer` and `finished`.

    Args:
        model: A run's folder, an adapter, a checkpoint or a model; a folder or a hub id.
        prompt: One prompt, whose answer is streamed. From Python, it may be a list of messages.
        image: An image's file, or several, that `prompt` is about. The prompt may then be left out.
        prompts: A file of rows as for fit, with or without answers, or with one prompt on each line; or a folder
            of images. From Python, also a list of prompts or rows, or a DataFrame.
        out: A JSONL file for the answers.
        column: The column that holds the prompt, if it has an unusual name.
        encoding: The encoding of the file, if not UTF-8 or UTF-16.
        batch_size: Prompts that are answered together.
        system: A system prompt, or "" for none. Default: as in training.
        compare: Give the base model's answer too.
        constrain: Answer only with one of the run's labels, or with JSON of its schema, and give a `confidence`.
        raw: Use no chat template. Default: as trained.
        max_new_tokens: The most tokens in an answer.
        temperature: Sample at this temperature. Default: greedy decoding.
        top_k: Sample from this many of the likeliest tokens.
        top_p: Sample from the likeliest tokens that make up this probability.
        seed: Makes sampling repeatable. For several samples of a prompt, repeat it in consecutive rows.
        base: The base model's folder or hub id, if not the one that the adapter names.
        revision: The branch, tag or commit of a model on the hub.
        quantize: nf4 or none. auto is as trained.
        dtype: float32, bfloat16 or float16. auto is float32 if trained so, else the device's.
        device: cpu, mps, cuda or cuda:N. auto is the best one available.
        trust_remote_code: Let the model run its own Python code.
        allow_pickle: Load a base that has only pytorch_model.bin.
        on_text: Gets the answer to `prompt` piece by piece.
        on_row: Gets each row once it is ready, and the total number of rows.
    """
    if image and prompts is not None:
        raise UserError("An image goes with one prompt. For several, give rows that name their images.")
    prompt = "" if image and prompt is None else prompt
    if (prompt is None) == (prompts is None):
        raise UserError("Give either one prompt, or prompts.")
    check_number("batch_size", batch_size, at_least=1, whole=True)

    with activity(IMPORTING):
        from lightning_lora._generation.request import Sampling
        from lightning_lora._inference.model import Loading
        from lightning_lora.commands._generating import Generation, Questions

    generation = Generation(
        model=model,
        opening=Opening(base, revision, trust_remote_code, allow_pickle),
        loading=Loading(quantize, dtype, device),
        sampling=Sampling(max_new_tokens, temperature, top_k, top_p, seed),
        system=system,
        compare=compare,
        constrain=constrain,
        raw=raw,
    )
    return generation.answer(Questions(prompt, prompts, column, encoding, image), out, batch_size, on_text, on_row)
