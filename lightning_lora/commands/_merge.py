"""The merge command: an adapter merged into its base, as a plain transformers model."""

from lightning_lora._system.activity import IMPORTING, activity
from lightning_lora._system.types import Json
from lightning_lora.commands._options import Name, Opening
from lightning_lora.errors import check_choice, check_number

MAX_ROUNDING = 0.5  # of the adapter's update


def merge(
    adapter: Name,
    out: Name,
    *,
    into: str = "auto",
    dtype: str = "auto",
    shard_mb: float = 2000,
    base: Name | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Json:
    """Write the merged model, whole or not at all, and return what was done as JSON-ready data.

    Args:
        adapter: An adapter's folder or hub id, a run's folder, or a checkpoint.
        out: A new or empty folder.
        into: dequantized or original weights. auto takes those that were used in training.
        dtype: float32, bfloat16 or float16. auto is the dtype of training or, where that is unknown, the base's;
            or float32, if that dtype would round much of the update away.
        shard_mb: The size of a shard, which bounds the memory.
        base: The base model's folder or hub id, if not the one that the adapter names.
        revision: The branch, tag or commit of an adapter on the hub.
        trust_remote_code: Let the model run its own Python code.
    """
    check_choice("into", into, ("auto", "dequantized", "original"))
    check_number("shard_mb", shard_mb, above=0)

    with activity(IMPORTING):
        from lightning_lora.commands._merging import write_merged

    opening = Opening(base, revision, trust_remote_code)
    return write_merged(adapter, out, opening, into=into, dtype=dtype, shard_mb=shard_mb, max_rounding=MAX_ROUNDING)
