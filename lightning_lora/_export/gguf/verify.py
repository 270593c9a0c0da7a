"""Whether a GGUF file, served by llama.cpp, is the model that was trained."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from gguf import GGMLQuantizationType
from torch import Tensor, nn

from lightning_lora._export.bundle import Bundle
from lightning_lora._export.gguf import compare_text
from lightning_lora._export.gguf.adapter import NEEDS_NF4, served_flags
from lightning_lora._export.gguf.compare_tools import compare_tools
from lightning_lora._export.gguf.compare_weights import Reference, check_comparable, compare_weights, with_exact_weights
from lightning_lora._export.gguf.converter import Converter
from lightning_lora._export.gguf.families import FAMILIES
from lightning_lora._export.gguf.family import UnsupportedError
from lightning_lora._export.gguf.file import BF16, F16, F32, GGUFFile, narrowest, widest_that_fits, write_gguf
from lightning_lora._export.gguf.locate import Located
from lightning_lora._export.gguf.model import model_contents
from lightning_lora._export.gguf.origin import check_kind
from lightning_lora._export.gguf.prompting import Prompting
from lightning_lora._export.gguf.server import EXACT, Server, ServerError, serving
from lightning_lora._export.gguf.weights import Weights
from lightning_lora._export.probe import Probe, drift
from lightning_lora._export.saved import SavedModel
from lightning_lora._export.verify import MIN_EFFECT, Check, has_wrapper_paths, load_model, resize_for
from lightning_lora._system.files import large_scratch_folder
from lightning_lora._system.logging import quietly
from lightning_lora._system.spelling import setting
from lightning_lora.errors import UserError

_CONTEXT = 1024  # far below the length at which llama.cpp switches to LongRoPE's long factors
# The drift that passes.
_IN_FLOAT32 = 0.005
_IN_16_BITS = 0.03  # also where llama.cpp approximates a function, and for a run on a GPU or in 16 bits
_OF_ROUGH_PROBE = 0.15  # one that was computed in 16 bits


class GGUFVerifier:
    """Runs the checks, and keeps the figures that they measure."""

    def __init__(
        self, located: Located, saved: SavedModel, tolerance: float | None, converter: Converter | None = None
    ) -> None:
        self.file, self._saved, self._given_tolerance = GGUFFile(located.path), saved, tolerance
        self._base_path = located.base_file
        if self._base_path is not None and not self.file.is_adapter:
            raise UserError(f"{located.name} is a whole model, so {setting('base')} takes no GGUF file.")
        self._converter = converter
        if converter is not None and self.file.is_adapter:
            raise UserError(f"{located.name} is an adapter, and {setting('converter')} is for whole models.")
        check_kind(self.file, located.name, saved)
        self._prompting = Prompting.of(saved)
        self._probe = Probe.read(saved.folder) if saved.has_probe else _new_probe(saved)
        self._has_base = saved.has_probe or saved.is_adapter
        self.drift = self.conversion_drift = self.effect = self.effect_kept = math.nan
        self.tolerance = tolerance or math.nan

    def run(self) -> Iterator[Check]:
        with large_scratch_folder() as self._scratch:
            try:
                yield from self._adapter_on_its_base() if self._has_no_base else self._checks()
            except ServerError as error:
                yield Check("server", False, str(error))

    @property
    def _has_no_base(self) -> bool:
        return self.file.is_adapter and self._base_path is None

    def _adapter_on_its_base(self) -> Iterator[Check]:
        """With no file of the base given, one is written, of the weights that training saw."""
        try:
            weights = Weights(self._saved, merged=False)
            kind = self._widest_that_fits(weights)
            write_gguf(path := self._scratch / "base.gguf", model_contents(weights, self._prompting, kind), kind)
        except UnsupportedError as error:
            raise UserError(
                f"Give the base's GGUF file with {setting('base')}. None can be made, as {error.reason}."
            ) from None
        if weights.rounds_to_nf4:
            yield Check("weights", False, f"{NEEDS_NF4}. Export it with {setting('format', 'gguf')}")
        else:
            yield Check("weights", None, f"there is no {setting('base')} file, so it runs on {weights.source.name}")
        yield from self._served_checks(GGUFFile(path), None)

    def _checks(self) -> Iterator[Check]:
        model = self.file if self._base_path is None else GGUFFile(self._base_path)
        converted = None if self._converter is None else self._converter.convert(self._scratch)
        try:
            if self._saved.is_adapter and self._saved.given_base is None and not self._saved.has_own_base:
                raise UserError(f"{self._saved.base.name} no longer holds the weights of training")
            weights = converted or Weights(self._saved, merged=not self.file.is_adapter)
            check_comparable(model, weights)
            check = compare_weights(model, weights)
        except UserError as error:
            reason = error.reason if isinstance(error, UnsupportedError) else str(error)
            check = Check("weights", None, f"they cannot be compared: {reason}")
        if check.passed is False:
            origin = self._saved.base.name if self.file.is_adapter else self._saved.name
            check = check._replace(detail=f"{check.detail}. Was {model.path} made from {origin}?")
        yield check
        yield from self._served_checks(model, weights if check.passed else None, is_wrong=check.passed is False)

    def _served_checks(self, model: GGUFFile, weights: Reference | None, *, is_wrong: bool = False) -> Iterator[Check]:
        """`weights` are given if the file is known to hold them, up to rounding."""
        probe = self._probe
        with self._serving(model.path) as server:
            yield compare_text.compare_tokens(server, self._prompting, model)
            yield compare_text.compare_template(server, self._prompting)
            if self._prompting.format.has_tools:
                yield compare_tools(server, self._prompting)
            yield compare_text.compare_stops(server, self._prompting, model)
            found = self._log_probs(server, probe)
        self.drift = drift(found, probe.tuned)
        yield (outputs := self._outputs_check(probe, model, weights, is_wrong=is_wrong))
        is_rounding = bool(outputs.passed) and narrowest([model, self.file]) != F32
        if self._has_base:
            yield self._effect_check(probe, found, model.storage if is_rounding else None)

    def _outputs_check(self, probe: Probe, model: GGUFFile, weights: Reference | None, *, is_wrong: bool) -> Check:
        kind = narrowest([model])
        self.tolerance = self._tolerance(probe, model, kind)
        is_close = self.drift <= self.tolerance
        if is_close or is_wrong or kind == F32 or self._given_tolerance or math.isnan(self.drift):
            return Check("outputs", is_close, f"drift {self.drift:.2g}, tolerance {self.tolerance:.2g}")
        if weights is None and kind in (F16, BF16) and self.drift > _OF_ROUGH_PROBE:
            return Check("outputs", False, f"drift {self.drift:.2g}, which {model.storage} does not explain")
        if weights is None:
            unknown = f"drift {self.drift:.2g}, from {model.storage} or from a wrong conversion"
            return Check("outputs", None, f"{unknown}. If llama.cpp converted it, give {setting('converter')}")
        try:
            kind = self._widest_that_fits(weights)
        except UserError as error:
            return Check("outputs", None, f"drift {self.drift:.2g}, of unknown cause. {error}")
        write_gguf(exact := self._scratch / "exact.gguf", with_exact_weights(model, weights), kind)
        with self._serving(exact) as server:
            self.conversion_drift = drift(self._log_probs(server, probe), probe.tuned)
        self.tolerance = self._tolerance(probe, model, narrowest([GGUFFile(exact)]))
        unrounded = f"unrounded, its drift is {self.conversion_drift:.2g}, tolerance {self.tolerance:.2g}"
        if self.conversion_drift <= self.tolerance:
            return Check("outputs", True, f"drift {self.drift:.2g} comes from {model.storage}: {unrounded}")
        return Check("outputs", False, f"drift {self.drift:.2g} comes from a wrong conversion: {unrounded}")

    def _effect_check(self, probe: Probe, found: Tensor, rounding: str | None) -> Check:
        """`rounding` names the file's type, if that is known to be the cause of the drift."""
        trained, self.effect = drift(probe.tuned, probe.base), drift(found, probe.base)
        if not trained > MIN_EFFECT:
            return Check("effect", False, "the trained model answers exactly as its base does")
        # The part of the file's distance from the base that lies in the direction of training.
        self.effect_kept = (trained**2 + self.effect**2 - self.drift**2) / (2 * trained**2)
        if self.drift < min(trained, self.effect):
            kept = f"{self.effect_kept:.0%} of its change to the log-probabilities ({trained:.2g} RMS) is there"
            return Check("effect", True, f"the adapter's effect has survived: {kept}")
        if self.drift >= trained:
            lost = f"the drift ({self.drift:.2g}) is as large as all that training changed ({trained:.2g})"
        else:
            lost = f"the file is nearer to the base ({self.effect:.2g}) than to the trained model ({self.drift:.2g})"
        advice = f". Use more bits than {rounding}, or measure the cost with evaluate" if rounding else ""
        return Check("effect", False, f"the adapter's effect has not survived: {lost}{advice}")

    def _tolerance(self, probe: Probe, model: GGUFFile, kind: GGMLQuantizationType) -> float:
        if self._given_tolerance:
            return self._given_tolerance
        if probe.arithmetic != "float32" or (self.file.is_adapter and narrowest([self.file]) not in (F32, F16)):
            return _OF_ROUGH_PROBE
        is_exact_arch = any(family.is_exact and family.name == model.arch for family in FAMILIES.values())
        is_wide = kind == F32 and (not self.file.is_adapter or narrowest([self.file]) == F32)
        is_exact_probe = probe.device == "cpu" and self._saved.record.dtype in (None, "float32")
        return _IN_FLOAT32 if is_exact_arch and is_wide and is_exact_probe else _IN_16_BITS

    def _widest_that_fits(self, weights: Reference) -> GGMLQuantizationType:
        return widest_that_fits(sum(map(math.prod, weights.shapes.values())), self._scratch)

    def _serving(self, model: Path) -> AbstractContextManager[Server]:
        flags = served_flags(self.file, model, self._prompting, self._scratch)
        return serving([*flags, *EXACT], context=_CONTEXT)

    def _log_probs(self, server: Server, probe: Probe) -> Tensor:
        plain_token = self._prompting.tokenizer.encode("a", add_special_tokens=False)[-1]
        return server.log_probs(probe.input_ids, probe.choices, plain_token)


def _new_probe(saved: SavedModel) -> Probe:
    """For a model or an adapter that another tool trained, from stock transformers and PEFT."""
    source = saved.whole_model
    stored = source.config().dtype
    dtype = stored if isinstance(stored, torch.dtype) else torch.float32
    text_only = saved.is_adapter and not has_wrapper_paths(saved.folder)
    model: nn.Module
    model, _ = load_model(source, dtype, text_only)
    if saved.is_adapter:
        import peft  # slow to import

        Bundle.load(saved.folder)  # refuses a pickle, to which PEFT would fall back
        resize_for(saved, model)
        with quietly():
            model = peft.PeftModel.from_pretrained(model, saved.folder, torch_device="cpu")
    return Probe.take(model, saved.tokenizer, saved.record.prompt)
