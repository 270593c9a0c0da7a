"""The verify command: whether an export is the model that was trained."""

from lightning_lora._system.activity import IMPORTING, activity
from lightning_lora._system.types import Json
from lightning_lora.commands._options import Name, Opening
from lightning_lora.errors import check_number


def verify(
    export: Name,
    *,
    tolerance: float | None = None,
    run: Name | None = None,
    converter: Name | None = None,
    base: Name | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> Json:
    """Check an export on the CPU. Returns `passed`, `drift`, `tolerance`, `effect` and `checks`, ready for JSON.

    It passes only if its outputs were compared, and no check has failed.
    For a GGUF file it also returns `quantize`, `conversion_drift` and `effect_kept`.

    Args:
        export: An adapter, a run's folder, a checkpoint, or a model that `merge` wrote; a folder or a hub id.
            Or a GGUF file or its folder, which llama-server then runs.
        tolerance: The most drift that passes. Default: 0.001 to 0.15, depending on the dtypes.
        run: The run that a GGUF file was made from. Default: the `adapter` folder beside the file.
        converter: The clone of llama.cpp that made a quantized GGUF file, to tell its rounding from a fault.
        base: The base, if not the one that the adapter names. For a GGUF adapter, it may be a GGUF file.
        revision: The branch, tag or commit of an export on the hub.
        trust_remote_code: Let the model run its own Python code.
        allow_pickle: Load a base that has only pytorch_model.bin.
    """
    if tolerance is not None:
        check_number("tolerance", tolerance, above=0)

    with activity(IMPORTING):
        from lightning_lora.commands._verifying import run_checks

    return run_checks(export, tolerance, run, converter, Opening(base, revision, trust_remote_code, allow_pickle))
