"""The audit command: the training rows that are most likely wrong."""

from collections.abc import Callable

from lightning_lora._system.activity import IMPORTING, activity
from lightning_lora._system.types import Json
from lightning_lora.commands._options import Name, Opening
from lightning_lora.errors import check_number


def audit(
    run: Name,
    *,
    top: int = 30,
    base: Name | None = None,
    quantize: str = "auto",
    dtype: str = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    on_progress: Callable[[int, int], object] | None = None,
) -> Json:
    """Returns the `suspects`, the likeliest first, and the `conflicts`: prompts that repeat with different answers.

    Args:
        run: A run's folder, an adapter or a checkpoint. Its training data must be as it was.
        top: How many rows to list.
        base: The base model's folder or hub id, if not the one that the adapter names.
        quantize: nf4 or none. auto is as trained.
        dtype: float32, bfloat16 or float16. auto is float32 if trained so, else the device's.
        device: cpu, mps, cuda or cuda:N. auto is the best one available.
        trust_remote_code: Let the model run its own Python code.
        allow_pickle: Load a base that has only pytorch_model.bin.
        on_progress: Gets the number of answers that are scored so far, and their total.
    """
    check_number("top", top, at_least=1, whole=True)

    with activity(IMPORTING):
        from lightning_lora._inference.model import Loading
        from lightning_lora.commands._auditing import Audit

    opening = Opening(base, None, trust_remote_code, allow_pickle)
    return Audit(run, opening, Loading(quantize, dtype, device)).result(top, on_progress)
