"""The evaluate command: whether a tuned model's answers to held-out prompts are right, and whether its base's were."""

from collections.abc import Callable, Mapping

from lightning_lora._system.activity import IMPORTING, activity
from lightning_lora._system.types import Json
from lightning_lora.commands._options import Metrics, Name, Opening, Rows


def evaluate(
    *runs: Name,
    data: Name | Rows | None = None,
    columns: Mapping[str, object] | None = None,
    system: str | None = None,
    encoding: str | None = None,
    on_bad_row: str = "error",
    max_rows: int | None = None,
    turns: str = "auto",
    include_seen: bool = False,
    metrics: Metrics = None,
    rewards: Metrics = None,
    min: Mapping[str, float] | None = None,
    out: Name | None = None,
    compare: bool = True,
    general: bool = True,
    constrain: bool = True,
    wanted_accuracy: float = 0.95,
    batch_size: int = 32,
    max_new_tokens: int | None = None,
    run: Name | None = None,
    base: Name | None = None,
    revision: str | None = None,
    quantize: str = "auto",
    dtype: str = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    on_progress: Callable[[int, int], object] | None = None,
) -> Json:
    """Score greedy answers, and return the results as JSON-ready data: the first run's, with all in `runs`.

    Args:
        runs: Runs' folders, adapters, checkpoints, whole models, hub ids or GGUF files.
        data: Rows with answers, as for fit. Default: the first run's test rows, or its validation rows.
        columns: Which columns of the data to read. Default: as in training.
        system: A system prompt for the rows that have none. Default: as in training.
        encoding: The encoding of the data, if not UTF-8 or UTF-16.
        on_bad_row: error or skip.
        max_rows: Draw this many of the prompts. Default: all.
        turns: Which answers to score: last or all. auto is the last, and each tool call.
        include_seen: Also score the prompts that were trained on.
        metrics: Names or import paths; from Python, also functions. Default: chosen from the references.
        rewards: Rewards to score, as for fit. Default: those of a GRPO run, if all are built in.
        min: The lowest score that passes, by metric. Below it, `passed` is false and the exit status is 1.
        out: A JSONL file for the answers. Default: one in the run's evaluation folder.
        compare: Score the base too.
        general: Also compare the model with its base on 30 general questions, and score any earlier stage's task.
        constrain: For labels and JSON, also score the answers that generate's `constrain` gives.
        wanted_accuracy: Find the confidence from which constrained answers are right this often.
        batch_size: The most prompts that are answered together.
        max_new_tokens: The most tokens in an answer. Default: GRPO's own, or 512; fewer for labels, more if needed.
        run: The run that a GGUF file was made from. Default: the `adapter` folder beside the file.
        base: The base model's folder or hub id, if not the one that the adapter names.
        revision: The branch, tag or commit of a run on the hub.
        quantize: nf4 or none. auto is as trained.
        dtype: float32, bfloat16 or float16. auto is float32 if trained so, else the device's.
        device: cpu, mps, cuda or cuda:N. auto is the best one available.
        trust_remote_code: Let the model run its own Python code.
        allow_pickle: Load a base that has only pytorch_model.bin.
        on_progress: Gets the number of answers so far, and their total.
    """
    with activity(IMPORTING):
        from lightning_lora._evaluation.rows import RowRequest
        from lightning_lora._inference.model import Loading
        from lightning_lora.commands._evaluating import Evaluation

    evaluation = Evaluation(
        rows=RowRequest(data, columns, system, encoding, on_bad_row, max_rows, turns, include_seen),
        opening=Opening(base, revision, trust_remote_code, allow_pickle),
        loading=Loading(quantize, dtype, device),
        metrics=metrics,
        rewards=rewards,
        minimums=dict(min or {}),
        compare=compare,
        general=general,
        constrain=constrain,
        wanted_accuracy=wanted_accuracy,
        batch_size=batch_size,
        max_new_tokens=max_new_tokens,
        gguf_run=run,
    )
    return evaluation.of(runs, out, on_progress)
