"""llama.cpp's own convert_hf_to_gguf.py, for a model that no table here describes."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from gguf import GGMLQuantizationType

from lightning_lora._export.gguf.file import F32, Contents, GGUFFile, Metadata, widest_that_fits
from lightning_lora._export.gguf.programs import last_line
from lightning_lora._export.gguf.prompting import Prompting
from lightning_lora._export.gguf.vocabulary import splitting_rules
from lightning_lora._export.gguf.weights import Converted
from lightning_lora._export.saved import Name, SavedModel
from lightning_lora._models.load import load_skeleton
from lightning_lora._system.activity import activity
from lightning_lora._system.files import read_json
from lightning_lora._system.spelling import setting
from lightning_lora.errors import MissingFileError, UserError

_SCRIPT = "convert_hf_to_gguf.py"
_SENTENCEPIECE_FILE = "tokenizer.model"  # the converter needs it for some families, and transformers does not save it


def find_converter(given: Name) -> Path:
    """`given` is the script, or its folder."""
    path = Path(os.path.abspath(os.path.expanduser(given)))
    script = path / _SCRIPT if path.is_dir() else path
    if not script.is_file() or script.suffix != ".py":
        raise MissingFileError(
            f"There is no {_SCRIPT} at {os.fspath(given)}. "
            f"Clone github.com/ggml-org/llama.cpp, and give that folder with {setting('converter')}."
        )
    return script


class ConvertedWeights:
    """The converter's unrounded file, which stands where `Weights` would."""

    def __init__(self, file: GGUFFile) -> None:
        self.file = file
        self.arch = file.arch
        self.shapes = file.shapes
        self.types = file.types

    @property
    def settings(self) -> Metadata:
        return {key: typed.value for key, typed in self.file.metadata().items() if key.startswith(f"{self.arch}.")}

    def tensors(self, *, with_changes: bool = False, layers: Collection[int] | None = None) -> Iterator[Converted]:
        return (Converted(name, self.file.tensor(name), {}) for name in self.shapes)

    def contents(self, prompting: Prompting) -> Contents:
        """With the template, the stop tokens and the sampling of our own files."""
        # The converter guesses the pre-tokenizer from one text, and two of them may agree on that.
        splitting = splitting_rules(prompting.tokenizer, starts_with_marker=prompting.starts_with_marker)
        metadata = {**self.file.metadata(), **splitting, **prompting.metadata()}
        tensors = ((name, tensor) for name, tensor, _ in self.tensors())
        return Contents(self.arch, metadata, self.shapes, tensors, self.types)


@dataclass(frozen=True)
class Converter:
    script: Path
    saved: SavedModel
    merge: Callable[[Path, str], object]  # writes the merged model to a folder, in a dtype

    def convert(self, scratch: Path, *, in_f32: bool = False) -> ConvertedWeights:
        """In f32, or in f16 if there is no room for that."""
        source = self.saved.whole_model
        count = load_skeleton(source, source.config()).num_parameters()
        kind = F32 if in_f32 else widest_that_fits(count, scratch)
        merged, target = scratch / "merged", scratch / "converted.gguf"
        self._run(self._whole_model(merged, kind), target, kind)
        shutil.rmtree(merged, ignore_errors=True)
        return ConvertedWeights(GGUFFile(target))

    def _whole_model(self, merged: Path, kind: GGMLQuantizationType) -> Path:
        source = self.saved.whole_model
        if not self.saved.is_adapter:
            source.fetch_weights()
            source.fetch_companions()
            return self.saved.folder
        self.merge(merged, "float32" if kind == F32 else "float16")
        if pieces := source.fetch(_SENTENCEPIECE_FILE):
            shutil.copyfile(pieces, merged / _SENTENCEPIECE_FILE)
        return merged

    def _run(self, model: Path, target: Path, kind: GGMLQuantizationType) -> None:
        configs = [model / name for name in ("config.json", "tokenizer_config.json")]
        names_code = any(config.is_file() and "auto_map" in read_json(config) for config in configs)
        if names_code and not self.saved.source.trust_remote_code:
            raise UserError(
                f"{self.saved.whole_model.name} names code of its own, which llama.cpp's converter may run. "
                f"If you trust it, pass {setting('trust_remote_code', True)}.",
                setting="trust_remote_code",
            )
        arguments = [os.path.abspath(model), "--outfile", str(target), "--outtype", kind.name.lower()]
        with activity("Running llama.cpp's converter"):
            done = subprocess.run(
                [sys.executable, str(self.script), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        if done.returncode or not target.is_file():
            raise UserError(f"{self.script} could not convert this model: {last_line(done.stdout)}")
