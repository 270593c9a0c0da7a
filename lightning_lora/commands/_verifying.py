"""Whether an export, loaded with stock libraries or by llama.cpp, is the model that was trained."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace

import peft
import torch

from lightning_lora._adapters.parts import without_adapters
from lightning_lora._export import verify as checks
from lightning_lora._export.gguf.converter import find_converter
from lightning_lora._export.gguf.locate import is_gguf, locate
from lightning_lora._export.gguf.programs import find_server
from lightning_lora._export.gguf.verify import GGUFVerifier
from lightning_lora._export.peft_config import WEIGHTS_FILE
from lightning_lora._export.probe import Probe, drift
from lightning_lora._export.probe_image import image_inputs
from lightning_lora._export.saved import SavedModel
from lightning_lora._export.verify import MIN_EFFECT, NO_PROBE, Check, from_problems
from lightning_lora._models.quantized.config import dequantized_method
from lightning_lora._system.devices import DTYPES
from lightning_lora._system.logging import quietly
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.commands._converting import converter_for
from lightning_lora.commands._opening import open_saved
from lightning_lora.commands._options import Name, Opening
from lightning_lora.errors import UserError

# The drift that passes, by the narrowest dtype between the probe and its check.
_TOLERANCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.15}
_GPU_TOLERANCE = 0.02  # for a probe that was not taken on a CPU
_REROUTED = 3  # times as much for a mixture of experts, where rounding sends some tokens to other experts


def run_checks(
    export: Name, tolerance: float | None, run: Name | None, converter: Name | None, opening: Opening
) -> Json:
    script = None if converter is None else find_converter(converter)
    if is_gguf(export):
        located = locate(export, run, opening.base)
        find_server()
        saved = open_saved(located.run, replace(opening, base=None) if located.base_file else opening, with_probe=True)
        served = GGUFVerifier(
            located, saved, tolerance, None if script is None else converter_for(script, saved, opening)
        )
        results = list(served.run())
        about = {"export": located.name, "kind": "gguf-adapter" if served.file.is_adapter else "gguf"}
        figures = {"conversion_drift": served.conversion_drift, "effect_kept": served.effect_kept}
        return about | {"quantize": served.file.storage} | _outcome(served, results, figures)
    if run is not None or converter is not None:
        given = setting("converter" if run is None else "run")
        raise UserError(f"{given} is for a GGUF file, and {os.fspath(export)} is none.")
    saved = open_saved(export, opening, with_probe=True)
    if not saved.is_adapter and not saved.record.merge:
        raise UserError(f"{saved.source.name} is not an adapter or the output of merge: there is nothing to check.")
    if not saved.is_adapter and opening.base is not None:
        raise UserError(
            f"{saved.source.name} is a merged model, which is checked without its base. Leave {setting('base')} out."
        )
    verifier = _Verifier(saved, tolerance)
    results = list(verifier.run())
    return {"export": saved.name, "kind": "adapter" if saved.is_adapter else "merged"} | _outcome(verifier, results, {})


def _outcome(verifier: "_Verifier | GGUFVerifier", results: list[Check], more: dict[str, float]) -> Json:
    figures = {"drift": verifier.drift, "tolerance": verifier.tolerance, "effect": verifier.effect} | more
    has_outputs = any(check.name == "outputs" and check.passed for check in results)
    return {
        "passed": has_outputs and all(check.passed is not False for check in results),
        **{name: value if math.isfinite(value) else None for name, value in figures.items()},
        "checks": [check._asdict() for check in results],
    }


class _Verifier:
    """Runs the checks, and keeps the figures that they measure."""

    def __init__(self, saved: SavedModel, tolerance: float | None) -> None:
        self._saved, self._record, self._given_tolerance = saved, saved.record, tolerance
        self.drift = self.effect = math.nan
        self._unlearned_stops: list[int] = []
        self.tolerance = tolerance or math.nan

    def run(self) -> Iterator[Check]:
        saved, probe = self._saved, None
        if saved.has_probe:
            try:
                probe = Probe.read(saved.folder)
                if saved.record.prompt and saved.record.prompt.images:
                    probe.image_inputs = image_inputs(saved.tokenizer, saved.record.prompt)
                self.tolerance = self._given_tolerance or self._default_tolerance(probe)
            except UserError as error:
                probe = None
                yield Check("probe", False, str(error))
        yield from self._adapter(probe) if saved.is_adapter else self._merged(probe)
        yield from checks.tokenizer_and_template(saved, probe)
        yield from checks.stock_prompt(saved)
        yield from checks.processor(saved)
        yield checks.stop_token(saved, self._unlearned_stops)

    def _adapter(self, probe: Probe | None) -> Iterator[Check]:
        saved, record = self._saved, self._record
        if not (saved.folder / WEIGHTS_FILE).is_file():  # PEFT would fall back to a pickle
            yield Check("keys", False, f"there is no {WEIGHTS_FILE}")
            return
        dtype, text_only = record.dtype or "float32", not checks.has_wrapper_paths(saved.folder)
        base, problems = checks.load_model(saved.base, DTYPES[dtype], text_only=text_only)
        checks.resize_for(saved, base)
        problems += checks.embedding_problems(saved, base)
        checks.round_experts(base, record.nf4_experts)
        compute_dtype = DTYPES.get(probe.arithmetic, torch.float32) if probe else torch.float32
        checks.hold_in_nf4(base, record.nf4_layers, compute_dtype, double_quant=record.double_quant)
        try:
            with quietly():
                model = peft.PeftModel.from_pretrained(base, saved.folder, torch_device="cpu")
        except Exception as error:  # whatever it is, the adapter's users will meet it too
            yield Check("keys", False, f"PEFT cannot load it on this base: {' '.join(str(error).split())[:300]}")
            return
        self._unlearned_stops = checks.unlearned_stops(saved, model)
        yield checks.adapter_keys(saved, model)
        yield checks.adapter_layers(probe, model)
        if probe is not None and probe.modules:
            yield checks.whole_modules(saved, probe)
        if probe is None:
            own = Probe.take(model, None, None)
            self.effect = drift(own.tuned, own.base)
            yield from_problems("base", problems, "") if problems else Check("base", None, NO_PROBE)
            yield from (Check("outputs", None, NO_PROBE), self._effect_check())
            return
        if not self._given_tolerance and probe.rounds_in(model):
            self.tolerance = max(self.tolerance, _TOLERANCES[dtype])
        with without_adapters(model):
            untuned = probe.log_probs(model)
        base_drift = drift(untuned, probe.base)
        if not base_drift <= self.tolerance:  # also where it is NaN
            problems.append(f"{saved.base.name} is not the base of training: drift {base_drift:.2g}")
        found = f"{saved.base.name} answers as it did in training"
        if method := dequantized_method(saved.base.config()):
            found += f", once dequantized. transformers may read {method} otherwise, so serve a merged model"
        yield from_problems("base", problems, found)
        tuned = probe.log_probs(model)
        self.drift, self.effect = drift(tuned, probe.tuned), drift(tuned, untuned)
        yield from (self._outputs_check(), self._effect_check())

    def _merged(self, probe: Probe | None) -> Iterator[Check]:
        saved, merge = self._saved, self._record.merge
        assert merge is not None
        for name in merge.shards:
            saved.source.fetch(name)
        files = checks.merged_files(saved)
        yield files
        if merge.has_other_base:
            yield Check("base", False, "it was merged into other weights than those of training")
        try:
            model, problems = checks.load_model(replace(saved.source, allow_pickle=False), DTYPES[merge.dtype])
        except UserError as error:
            if files.passed and error.setting == "trust_remote_code":
                raise
            yield Check("keys", False, str(error))
            return
        problems += checks.embedding_problems(saved, model)
        self._unlearned_stops = checks.unlearned_stops(saved, model)
        yield from_problems("keys", problems, "no missing weights")
        if probe is None:
            yield Check("outputs", None, NO_PROBE)
            return
        try:
            found = replace(probe, arithmetic="float32").log_probs(model)
        except (RuntimeError, TypeError):  # the architecture has a matmul that cannot be upcast
            found = replace(probe, arithmetic=merge.dtype).log_probs(model)
        self.drift, self.effect = drift(found, probe.tuned), drift(found, probe.base)
        if self._record.quantize and merge.weights == "original":
            why = f"drift {self.drift:.2g}; it was merged into the original weights, which training never saw"
            yield Check("outputs", None if math.isfinite(self.drift) else False, why)
        else:
            yield from (self._outputs_check(), self._effect_check())

    def _outputs_check(self) -> Check:
        shown = ", on a prompt with an image" if self._record.prompt and self._record.prompt.images else ""
        detail = f"drift {self.drift:.2g}, tolerance {self.tolerance:.2g}{shown}"
        return Check("outputs", self.drift <= self.tolerance, detail)

    def _effect_check(self) -> Check:
        if not self.effect > MIN_EFFECT:
            return Check("effect", False, "it answers exactly as its base does")
        if not self._saved.is_adapter and not self.drift < self.effect:
            return Check("effect", False, f"it is nearer to its base ({self.effect:.2g}) than to the trained model")
        return Check("effect", True, f"the adapter changes the log-probabilities by {self.effect:.2g} (RMS)")

    def _default_tolerance(self, probe: Probe) -> float:
        dtypes = [probe.arithmetic]
        if self._record.merge is not None:
            dtypes += [self._record.merge.dtype, self._record.dtype or "float32"]
        tolerance = max(_TOLERANCES.get(name, 0) for name in dtypes)
        if probe.upcast_experts and tolerance > _TOLERANCES["float32"]:
            tolerance *= _REROUTED
        return tolerance if probe.device == "cpu" else max(tolerance, _GPU_TOLERANCE)
