"""A run's teacher: whether it suits the student, and the objective that they make together."""

import os
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lora._forward.batch import Rows
from lightning_lora._forward.microbatches import LAYOUTS, Splitter
from lightning_lora._forward.runner import Runner
from lightning_lora._forward.select_path import choose_runner
from lightning_lora._hub.source import max_positions
from lightning_lora._models.fingerprint import fingerprint
from lightning_lora._objectives.distillation.objective import Distillation, Mix
from lightning_lora._objectives.distillation.teacher import SafeTensorsTeacher
from lightning_lora._system.logging import notice
from lightning_lora.errors import UserError


class Teaching:
    """No `nn.Module`, so the teacher stays out of checkpoints, exports and the optimizer."""

    def __init__(self, teacher: SafeTensorsTeacher, mix: Mix, name: str | None) -> None:
        self.teacher, self.mix, self._name = teacher, mix, name
        self._loaded: tuple[Any, Runner, dict[str, object]] | None = None
        self._place: tuple[torch.device, torch.dtype] | None = None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Teaching | None":
        """From a LoRAModule's arguments."""
        mix = Mix(**{field.name: arguments[field.name] for field in fields(Mix)})
        given, quantize = arguments["teacher"], arguments["teacher_quantize"]
        if given is None:
            if mix.hidden_weight or mix.attention_weight or quantize:
                raise UserError("hidden_weight, attention_weight and teacher_quantize need a teacher.")
            return None
        if isinstance(given, SafeTensorsTeacher):
            if quantize:
                raise UserError("Leave teacher_quantize out, and give quantize to the SafeTensorsTeacher.")
            return cls(given, mix, None)
        name = os.fspath(given) if isinstance(given, str | os.PathLike) else None
        if name is None and given is arguments["base"]:
            raise UserError("The teacher is the very model that is being trained. Give it a copy, or its name.")
        leave = {key: arguments[key] for key in ("trust_remote_code", "allow_pickle")}
        revision = arguments["revision"] if given == arguments["base"] else None
        teacher = SafeTensorsTeacher(given, revision=revision, quantize=quantize, **leave)
        return cls(teacher, mix, os.path.abspath(name) if name and os.path.isdir(name) else name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": None, "_place": None}

    def check(self, tokenizer: Any) -> None:
        """Loads no weights."""
        self.teacher.skeleton  # noqa: B018  # fails on what is no causal model
        if tokenizer is None or self.teacher.tokenizer is None:
            notice("The teacher or the student has no tokenizer, so nothing shows that their token ids mean the same.")
        elif difference := _difference(tokenizer, self.teacher.tokenizer):
            raise UserError(
                f"The teacher has another tokenizer than the student: {difference}. "
                "Their distributions cannot be compared. Take a teacher from the student's family."
            )

    def new_projection(self, student_config: Any, seed: int) -> nn.Parameter | None:
        """From the student's hidden states to the teacher's, where they are matched."""
        if not self.mix.hidden_weight:
            return None
        shape = (self.teacher.hidden_size, width := student_config.get_text_config().hidden_size)
        drawn = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu") * 0.1 / width**0.5
        return nn.Parameter(torch.eye(width) if shape[0] == width else drawn)

    def load(self, student: Runner, device: torch.device, dtype: torch.dtype) -> None:
        if self._place == (device, dtype) and self._loaded is not None and self._loaded[0].device == device:
            return
        with torch.inference_mode(False):  # a validation may come first
            model = self.teacher.load(device, dtype)
            runner = choose_runner(model)
        if self.mix.attention_weight and (plain := next((r for r in (student, runner) if r.layout != "packed"), None)):
            whose = "student" if plain is student else "teacher"
            raise UserError(f"attention_weight cannot be used with this {whose}, because {plain.why_plain}.")
        identity = {"weights": fingerprint(model), **self.teacher._base.identity()}
        self._loaded, self._place = (model, runner, identity), (device, dtype)

    def arguments(self) -> dict[str, Any]:
        """For a checkpoint's hyperparameters. An object is not stored, and the student opens without it."""
        unstored = {"teacher_quantize": None, "hidden_weight": 0.0, "attention_weight": 0.0}
        return {"teacher": self._name} | (unstored if self._name is None else {})

    def objective(self, projection: Tensor | None) -> Distillation:
        assert self._loaded is not None
        return Distillation(*self._loaded[:2], self.mix, projection)

    def narrow(self, splitter: Splitter) -> Splitter:
        """Passes that the teacher can take too."""
        runner = self.objective(None).runner
        layout = max(splitter.layout, runner.layout, key=LAYOUTS.index)
        alone_above = min(splitter.alone_above, runner.alone_above)
        return replace(splitter, layout=layout, alone_above=alone_above, share=splitter.share and layout == "packed")

    def refuse_unreadable(self, rows: Rows) -> None:
        vocabulary, limit = (
            self.teacher.skeleton.get_input_embeddings().weight.shape[0],
            max_positions(self.teacher.config),
        )
        for row in rows.learnable:
            if (largest := int(row.ids.max())) >= vocabulary:
                raise UserError(f"A row holds the token id {largest}, but the teacher has {vocabulary} tokens.")
            if limit is not None and len(row.ids) > limit:
                raise UserError(f"A row has {len(row.ids)} tokens, but the teacher takes at most {limit}.")

    def record(self) -> dict[str, Any]:
        return {
            "name": self.teacher.config.name_or_path,
            **(self._loaded[2] if self._loaded else {"weights": None}),
            **asdict(self.mix),
        }


def _difference(student: Any, teacher: Any) -> str | None:
    """A padding token that only one of them has is never predicted, and does not count."""
    ours, theirs = ({number: token for token, number in side.get_vocab().items()} for side in (student, teacher))
    for number in sorted(ours.keys() | theirs.keys()):
        mine, other = ours.get(number), theirs.get(number)
        only_padding = (other is None and mine == student.pad_token) or (mine is None and other == teacher.pad_token)
        if mine != other and not only_padding:
            return f"token {number} is {mine!r} to the student and {other!r} to the teacher"
    return None
