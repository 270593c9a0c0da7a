"""Whether an export, loaded with stock libraries, is the model that was trained."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lightning_lora._adapters.inject import without_adapters
from lightning_lora._export.peft_config import WEIGHTS_FILE
from lightning_lora._export.probe import PROBE_FILE, Probe, drift
from lightning_lora._export.saved import Saved
from lightning_lora._export.verify import checks
from lightning_lora._export.verify.checks import NO_PROBE, Check, from_problems
from lightning_lora._export.verify.stock import has_wrapper_paths, hold_in_nf4, load_adapter, load_model
from lightning_lora._system.devices import DTYPES
from lightning_lora.errors import UserError, check_number

# Of the drift, by the coarsest rounding between the probe and its check.
_TOLERANCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.15}
_OTHER_DEVICE = 0.02
_NO_EFFECT = 1e-5


def verify(
    export: str | os.PathLike[str],
    *,
    tolerance: float | None = None,
    base: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> dict[str, Any]:
    """Check an export on the CPU. Returns `passed`, `drift`, `tolerance`, `effect` and `checks`, ready for JSON.

    Args:
        export: An adapter, a run's folder, or a model that `merge` wrote; a folder or a hub id.
        tolerance: The most drift that passes. Default: by the dtypes involved.
        base: Where an adapter's base is now, if not where it says.
        revision: The export's branch, tag or commit on the hub.
        trust_remote_code: Whether the model may run Python code of its own.
        allow_pickle: Whether to load a base that has only pytorch_model.bin.
    """
    if tolerance is not None:
        check_number("tolerance", tolerance, above=0)
    saved = Saved(export, base, revision, trust_remote_code)
    if not saved.is_adapter and not saved.record.merge:
        raise UserError(f"{saved.source.name} is no adapter, and merge did not write it, so there is nothing to check.")
    if not saved.is_adapter and base is not None:
        raise UserError(f"{saved.source.name} is a merged model, which is checked without its base. Leave --base out.")
    judge = _Judge(saved, tolerance)
    made = [*judge.probe_problems, *(judge.adapter(allow_pickle) if saved.is_adapter else judge.merged())]
    made += [*checks.tokenizer_and_template(saved, judge.probe), checks.stop_token(saved)]
    figures = {"drift": judge.drift, "tolerance": judge.tolerance, "effect": judge.effect}
    return {
        "export": saved.name,
        "kind": "adapter" if saved.is_adapter else "merged",
        "passed": all(check.passed is not False for check in made),
        **{name: value if math.isfinite(value) else None for name, value in figures.items()},
        "checks": [check._asdict() for check in made],
    }


class _Judge:
    def __init__(self, saved: Saved, tolerance: float | None) -> None:
        self._saved, self._record, self._given_tolerance = saved, saved.record, tolerance
        self.probe: Probe | None = None
        self.probe_problems: list[Check] = []
        if self._record.probe or (saved.folder / PROBE_FILE).exists():
            try:
                self.probe = Probe.read(saved.folder)
            except UserError as error:
                self.probe_problems.append(Check("probe", False, str(error)))
        self.drift = self.effect = math.nan
        self.tolerance = tolerance or self._usual_tolerance()

    def adapter(self, allow_pickle: bool) -> Iterator[Check]:
        saved, record, probe = self._saved, self._record, self.probe
        if not (saved.folder / WEIGHTS_FILE).is_file():  # PEFT would turn to a pickle
            yield Check("keys", False, f"there is no {WEIGHTS_FILE}")
            return
        dtype, text_only = DTYPES[record.dtype or "float32"], not has_wrapper_paths(saved.folder)
        model, problems = load_model(saved.base, dtype, allow_pickle=allow_pickle, text_only=text_only)
        problems += checks.embeddings(saved, model)
        arithmetic = DTYPES.get(probe.arithmetic if probe else "", DTYPES["float32"])
        hold_in_nf4(model, record.nf4_layers, arithmetic, double_quant=record.double_quant)
        try:
            model = load_adapter(model, saved.folder)
        except Exception as error:  # whatever it is, the adapter's users will meet it too
            yield Check("keys", False, f"PEFT cannot load it on this base: {' '.join(str(error).split())[:300]}")
            return
        if probe and not self._given_tolerance and probe.rounds_in(model):
            self.tolerance = max(self.tolerance, _TOLERANCES[record.dtype or "float32"])
        yield checks.adapter_keys(saved, model)
        yield checks.adapter_layers(probe, model)
        if probe is None:
            own = Probe.take(model, None, {})
            self.effect = drift(own.tuned, own.base)
            yield from_problems("base", problems, "") if problems else Check("base", None, NO_PROBE)
            yield from (Check("outputs", None, NO_PROBE), self._effect(nearer=True))
            return
        with without_adapters(model):
            plain = probe.ask(model)
        if not (gap := drift(plain, probe.base)) <= self.tolerance:
            problems.append(f"{saved.base.name} is not the base of training: drift {gap:.2g}")
        yield from_problems("base", problems, f"{saved.base.name} answers as it did in training")
        found = probe.ask(model)
        self.drift, self.effect = drift(found, probe.tuned), drift(found, plain)
        yield from (self._outputs(), self._effect(nearer=True))

    def merged(self) -> Iterator[Check]:
        saved, merge, probe = self._saved, self._record.merge, self.probe
        for name in merge.get("shards", ()) if not saved.source.is_folder else ():
            saved.source.fetch(name)
        yield (files := checks.merged_files(saved))
        try:
            model, problems = load_model(saved.source, DTYPES[merge["dtype"]], allow_pickle=False)
        except UserError as error:
            if files.passed and "trust_remote_code" in str(error):
                raise
            yield Check("keys", False, str(error))
            return
        yield from_problems("keys", problems + checks.embeddings(saved, model), "transformers misses no weight")
        if probe is None:
            yield Check("outputs", None, NO_PROBE)
            return
        try:
            found = replace(probe, arithmetic="float32").ask(model)
        except (RuntimeError, TypeError):  # the architecture has a product that insists on one dtype
            found = replace(probe, arithmetic=merge["dtype"]).ask(model)
        self.drift, self.effect = drift(found, probe.tuned), drift(found, probe.base)
        if self._record.quantize and merge["weights"] == "original":
            why = f"drift {self.drift:.2g}; it was merged into the original weights, which training never saw"
            yield Check("outputs", None if math.isfinite(self.drift) else False, why)
        else:
            yield from (self._outputs(), self._effect(nearer=self.drift < self.effect))

    def _outputs(self) -> Check:
        return Check("outputs", self.drift <= self.tolerance, f"drift {self.drift:.2g}, tolerance {self.tolerance:.2g}")

    def _effect(self, *, nearer: bool) -> Check:
        if not self.effect > _NO_EFFECT:
            return Check("effect", False, "it answers exactly as its base does")
        if not nearer:
            return Check("effect", False, f"it is nearer to its base ({self.effect:.2g}) than to the trained model")
        return Check("effect", True, f"the adapter moves the outputs by {self.effect:.2g}")

    def _usual_tolerance(self) -> float:
        if self.probe is None:
            return math.nan
        dtypes = [self.probe.arithmetic]
        if not self._saved.is_adapter:
            dtypes += [self._record.merge["dtype"], self._record.dtype or "float32"]
        return max(_OTHER_DEVICE * (self.probe.device != "cpu"), *(_TOLERANCES.get(name, 0) for name in dtypes))
