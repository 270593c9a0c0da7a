"""Learning a teacher's whole output distribution beside the labels."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora._config import RunConfig
from lightning_lora._forward.batch import Row, next_tokens
from lightning_lora._forward.microbatches import LAYOUTS, Splitter
from lightning_lora._forward.runner import Capture, Runner
from lightning_lora._forward.select_path import select_path
from lightning_lora._hub.source import max_positions
from lightning_lora._memory.activations import estimate_activations
from lightning_lora._memory.estimate import Footprint
from lightning_lora._models.base import Base, fingerprint
from lightning_lora._models.experts.storage import nf4_experts
from lightning_lora._models.structure import embedding_rows
from lightning_lora._objectives.base import Forward, Objective, Student, Sums
from lightning_lora._objectives.chunked import Logits, chunked_loss, cross_entropy_, token_scores
from lightning_lora._objectives.cross_entropy import CORRECT, CROSS_ENTROPY, CrossEntropy, token_metrics
from lightning_lora._objectives.distillation.matching import attention_error, hidden_error, pair_layers
from lightning_lora._objectives.distillation.teacher import (
    SAME_MODEL,
    SafeTensorsTeacher,
    keep_float_experts,
    stored_identity,
)
from lightning_lora._system.logging import notice
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError, check_number

Teacher = str | os.PathLike[str] | PreTrainedModel | SafeTensorsTeacher
_DEFAULT_TEMPERATURE = 1.0


@dataclass(frozen=True)
class DistillationConfig:
    """`w * T^2 * KL(teacher || student) + (1 - w) * cross-entropy`, plus the weighted matching terms."""

    distill_weight: float
    temperature: float
    hidden_weight: float
    attention_weight: float

    def __post_init__(self) -> None:
        for name in ("distill_weight", "hidden_weight", "attention_weight"):
            check_number(name, getattr(self, name), at_least=0)
        check_number("temperature", self.temperature, at_least=1e-3)
        if self.distill_weight > 1:
            raise UserError(f"distill_weight is the teacher's share of the loss, at most 1, not {self.distill_weight}.")


def check_settings(config: RunConfig) -> DistillationConfig:
    """Also for a run without a teacher."""
    temperature = _DEFAULT_TEMPERATURE if config.temperature is None else config.temperature
    return config.section(DistillationConfig, temperature=temperature)


def _open_teacher(config: RunConfig, student: Base) -> SafeTensorsTeacher:
    """Loads no weights."""
    given = cast(Teacher, config.teacher)
    if isinstance(given, SafeTensorsTeacher):
        if config.teacher_quantize:
            raise UserError("Leave teacher_quantize out, and give quantize to the SafeTensorsTeacher.")
        return given
    if given is config.base and isinstance(given, nn.Module):
        raise UserError(SAME_MODEL)
    return SafeTensorsTeacher(
        given,
        revision=student.source.revision if given == config.base else None,
        quantize=config.teacher_quantize,
        trust_remote_code=config.trust_remote_code,
        allow_pickle=config.allow_pickle,
    )


class _Loaded(NamedTuple):
    model: PreTrainedModel
    runner: Runner
    identity: Json


class Distillation(Objective):
    """It is no `nn.Module`, so the teacher stays out of checkpoints, exports and the optimizer."""

    settings = ("distill_weight", "temperature", "hidden_weight", "attention_weight")
    is_supervised = True
    takes_own_loss = True
    leading_metrics = CrossEntropy.leading_metrics

    def __init__(self, config: RunConfig, student: Student) -> None:
        """Without a temperature of its own, it takes that of any checkpoint."""
        self._has_own_temperature = config.temperature is not None
        if not self._has_own_temperature:
            config = replace(config, temperature=_DEFAULT_TEMPERATURE)
        super().__init__(config, student)
        self.weights = config.section(DistillationConfig)
        self.teacher = _open_teacher(config, student.base)
        self._vocabulary = embedding_rows(self.teacher.skeleton)  # fails on what is no causal model
        self._name = os.fspath(config.teacher) if isinstance(config.teacher, str | os.PathLike) else None
        if self._name is not None and os.path.isdir(self._name):
            self._name = os.path.abspath(self._name)
        self._loaded: _Loaded | None = None
        self._dtype = torch.float32
        self._check_tokenizer(student.load_tokenizer())
        if config.hidden_weight:
            self.parameters["projection"] = self._new_projection(student.base.config, student.seed)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_loaded": None}

    def __call__(self, forward: Forward, rows: Sequence[Row]) -> Sums:
        self._refuse_unreadable(rows)
        teacher = self._teacher_on(forward.runner, forward.device)
        # Inner states are matched in training only. Each pair is (student's layer, teacher's layer).
        pairs = pair_layers(len(forward.runner.blocks), len(teacher.runner.blocks)) if torch.is_grad_enabled() else []
        hidden_pairs = pairs if self.config.hidden_weight else []
        attention_pairs = pairs if self.config.attention_weight else []
        ours = Capture({s for s, _ in hidden_pairs}, {s for s, _ in attention_pairs})
        theirs = Capture({t for _, t in hidden_pairs}, {t for _, t in attention_pairs})

        with forward.phase("teacher"), torch.no_grad():
            teacher_states = teacher.runner.run(teacher.model, rows, share=forward.shares_prefixes, capture=theirs)
        states = forward.hidden_states(rows, ours)
        targets = next_tokens(rows, forward.device)

        with forward.phase("loss"):
            teacher_logits = Logits(teacher_states, teacher.runner.head)
            label_weight = 1 - self.config.distill_weight
            cross_entropy_weight = 0.0 if forward.custom_loss else label_weight

            def chunk_loss(chunk: slice, logits: Tensor, with_grad: bool) -> dict[str, Tensor]:
                pair = logits, teacher_logits[chunk]
                return distillation_loss_(*pair, targets[chunk], self.weights, cross_entropy_weight, with_grad)

            sums = {name: each.sum() for name, each in chunked_loss(states, forward.runner.head, chunk_loss).items()}
            if "correct" in sums:
                sums[CORRECT], sums[CROSS_ENTROPY] = sums.pop("correct"), sums.pop("cross_entropy")
            if forward.custom_loss:  # it needs a gradient of its own, and so a second pass over the head
                own = forward.custom_loss(token_scores(states, forward.runner.head, targets).log_probs, rows)
                sums |= own | {"loss": sums["loss"] + label_weight * own["loss"]}
            if hidden_pairs:
                projection = forward.module.get_parameter("projection")
                errors = [hidden_error(ours.hidden[s], theirs.hidden[t], projection) for s, t in hidden_pairs]
                _add_term(sums, "hidden", errors, self.config.hidden_weight)
            if attention_pairs:
                if min(len(ours.attention), len(theirs.attention)) < len(attention_pairs):
                    raise UserError("attention_weight needs attention in every layer of both models. Set it to 0.")
                errors = [attention_error(ours.attention[s], theirs.attention[t], rows) for s, t in attention_pairs]
                _add_term(sums, "attention", errors, self.config.attention_weight)
        return sums

    def validation_metrics(self, means: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`val/loss` stays the cross-entropy, so that it compares with a run that has no teacher."""
        return token_metrics(means) | {"loss": means[CROSS_ENTROPY]}

    def _check_tokenizer(self, student: PreTrainedTokenizerBase | None) -> None:
        if student is None or (teacher := self.teacher.tokenizer) is None:
            notice("The teacher or the student has no tokenizer, so nothing shows that their token ids agree.")
            return
        ours, theirs = ({number: token for token, number in side.get_vocab().items()} for side in (student, teacher))
        for number in sorted(ours.keys() | theirs.keys()):
            mine, other = ours.get(number), theirs.get(number)
            is_padding = (other is None and mine == student.pad_token) or (mine is None and other == teacher.pad_token)
            if mine != other and not is_padding:  # a padding token that only one has is never predicted
                raise UserError(
                    f"The teacher has another tokenizer than the student: token {number} is {mine!r} to the student "
                    f"and {other!r} to the teacher. Take a teacher from the student's family."
                )

    def _new_projection(self, student: PreTrainedConfig, seed: int) -> nn.Parameter:
        """From the student's hidden states to the teacher's."""
        student_width = student.get_text_config().hidden_size
        if student_width == self.teacher.hidden_size:
            return nn.Parameter(torch.eye(student_width))
        generator = torch.Generator().manual_seed(seed)
        drawn = torch.randn(self.teacher.hidden_size, student_width, generator=generator, device="cpu")
        return nn.Parameter(drawn * 0.1 / student_width**0.5)

    @property
    def max_positions(self) -> int | None:
        return max_positions(self.teacher.config)

    def load(self, runner: Runner, device: torch.device, dtype: torch.dtype) -> None:
        if dtype != self._dtype:
            self._loaded, self._dtype = None, dtype
        self._teacher_on(runner, device)

    def restrict(self, splitter: Splitter) -> Splitter:
        """To passes that the teacher can take too."""
        assert self._loaded is not None
        runner = self._loaded.runner
        layout = max(splitter.layout, runner.layout, key=LAYOUTS.index)
        alone_above, has_mixers = (
            min(splitter.alone_above, runner.alone_above),
            splitter.has_mixers or runner.has_mixers,
        )
        return replace(splitter, layout=layout, alone_above=alone_above, has_mixers=has_mixers)

    def add_memory(self, footprint: Footprint, dtype: torch.dtype) -> Footprint:
        student, nf4 = footprint.student, bool(self.teacher.quantize)
        teacher = estimate_activations(self.teacher.skeleton, {}, dtype, footprint.device, nf4=nf4)
        states_per_layer = (1 if self.config.hidden_weight else 0) + (1.5 if self.config.attention_weight else 0)
        matched = min(student.layers, teacher.layers) * states_per_layer * (student.hidden_state + teacher.hidden_state)
        weights = footprint.weights | {"teacher": self.teacher.weight_bytes(dtype)}
        return replace(footprint, weights=weights, teacher=teacher, matched=matched)

    def checkpoint_entry(self) -> Json:
        identity = self._loaded.identity if self._loaded else {"weights": None}
        return {"teacher": {"name": self.teacher.config.name_or_path, **identity}}

    def take_settings(self, saved: Json, *, resuming: bool) -> None:
        stored = saved["teacher"] or {}
        if resuming and not stored.get("nf4_experts"):
            keep_float_experts(self.teacher)
        if stored and not self._has_own_temperature:
            self.config = replace(self.config, temperature=saved["temperature"])
            self.weights = self.config.section(DistillationConfig)

    def hyperparameters(self) -> Json:
        """A teacher that was given as an object is not stored, and the student opens without it."""
        if self._name is not None:
            return {"teacher": self._name, "temperature": self.config.temperature}
        return {"teacher": None, "teacher_quantize": None, "hidden_weight": 0.0, "attention_weight": 0.0}

    def _teacher_on(self, student: Runner, device: torch.device) -> _Loaded:
        if self._loaded is not None and self._loaded.model.device == device:
            return self._loaded
        with torch.inference_mode(False):  # a validation may come first
            model = self.teacher.load(device, self._dtype)
            runner = select_path(model)
        for whose, path in {"student": student, "teacher": runner}.items():
            if self.config.attention_weight and path.layout != "packed":
                raise UserError(f"attention_weight cannot be used with this {whose}, because {path.slower_because}.")
        self._loaded = _Loaded(
            model,
            runner,
            {"weights": fingerprint(model), "nf4_experts": nf4_experts(model), **stored_identity(self.teacher)},
        )
        return self._loaded

    def _refuse_unreadable(self, rows: Sequence[Row]) -> None:
        if any(row.images for row in rows):
            raise UserError("A teacher cannot take rows with images. Train on them without one.")
        largest = int(max(max(row.ids.max(), row.labels.max()) for row in rows))
        length = max(len(row.labels) for row in rows)
        if largest >= self._vocabulary:
            raise UserError(f"A row holds the token id {largest}, but the teacher has {self._vocabulary} tokens.")
        if self.max_positions is not None and length > self.max_positions:
            raise UserError(f"A row has {length} tokens, but the teacher takes at most {self.max_positions}.")


def distillation_loss_(
    logits: Tensor,
    teacher_logits: Tensor,
    targets: Tensor,
    config: DistillationConfig,
    label_weight: float,
    with_grad: bool,
) -> dict[str, Tensor]:
    """Overwrites both (chunk, vocabulary) logits: `with_grad`, the student's by the gradient."""
    weight, temperature = config.distill_weight, config.temperature
    common = min(logits.shape[1], teacher_logits.shape[1])  # past it, one of the two has only padding
    scratch = teacher_logits[:, :common]
    log_p = scratch.div_(temperature).log_softmax(-1)
    log_q = torch.div(logits[:, :common], temperature, out=scratch).log_softmax(-1)
    log_ratio = torch.sub(log_p, log_q, out=scratch)
    p = log_p.exp_()
    kl = log_ratio.mul_(p).masked_fill_(p == 0, 0).sum(-1)
    values = cross_entropy_(logits, targets, with_grad)
    if with_grad:
        logits.mul_(label_weight)[:, :common].add_(log_q.exp_().sub_(p), alpha=weight * temperature)
    loss = weight * temperature**2 * kl + label_weight * values["loss"]
    return values | {"loss": loss, "cross_entropy": values["loss"], "kl": kl}


def _add_term(sums: Sums, name: str, layer_errors: list[Tensor], weight: float) -> None:
    mean = torch.stack(layer_errors).mean()
    sums[name] = mean.detach()
    sums["loss"] = sums["loss"] + weight * mean
