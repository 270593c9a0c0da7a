"""The export command: a PEFT folder or a GGUF file, from a checkpoint or a run."""

from lightning_lora._system.activity import IMPORTING, activity
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.commands._options import Name, Opening
from lightning_lora.errors import UserError, check_choice


def export(
    source: Name,
    out: Name,
    *,
    format: str = "peft",
    quantize: str | None = None,
    converter: Name | None = None,
    base: Name | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> Json:
    """Write the export, whole or not at all. Returns `out`, `format`, `step`, `layers` and `includes`, for JSON.

    For GGUF it also returns `file`, `bytes`, `quantize`, `base`, `trained_on_nf4`, `modelfile`, and in `serve` the
    commands that serve it. For labels or JSON, `serve_constrained` holds the answers to the file `grammar`.

    Args:
        source: A checkpoint, or a run's folder. A run that has no adapter yet gives that of its last checkpoint.
            The format gguf also takes a whole model.
        out: A new or empty folder.
        format: peft for an adapter's folder, gguf for the merged model, or gguf-adapter.
        quantize: For GGUF: f32, f16, bf16, q8_0, q4_0 or a K-quant such as q4_k_m. Default: f16, and f32 for an
            adapter.
        converter: A clone of llama.cpp, or its convert_hf_to_gguf.py, for a model that gguf does not know. Its file is
            verified before it is written, and the result has the `checks`.
        base: The base model's folder or hub id, if not the one that the adapter names.
        revision: The branch, tag or commit of an adapter on the hub.
        trust_remote_code: Let the model run its own Python code.
        allow_pickle: Load a base that has only pytorch_model.bin.
    """
    check_choice("format", format, ("peft", "gguf", "gguf-adapter"))
    if format == "peft" and quantize is not None:
        raise UserError(
            f"{setting('quantize')} is for GGUF files. Add {setting('format', 'gguf')}, or leave it out.",
            setting="quantize",
        )
    if converter is not None and format != "gguf":
        raise UserError(f"{setting('converter')} needs {setting('format', 'gguf')}.", setting="converter")

    with activity(IMPORTING):
        from lightning_lora.commands._exporting import write_export

    opening = Opening(base, revision, trust_remote_code, allow_pickle)
    return write_export(source, out, format, quantize, converter, opening)
