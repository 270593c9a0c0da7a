"""LoRAModule: the public attributes and the Lightning hooks. The work is done in `_training`."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora._adapters.dora import DoRA
from lightning_lora._adapters.inject import without_adapters
from lightning_lora._adapters.lora import LoRA
from lightning_lora._chat.prompter import Prompt, Prompter
from lightning_lora._evaluation.run_data import RunData
from lightning_lora._export.ownership import Writer
from lightning_lora._export.peft_check import check_exportable, say_if_merge_is_needed
from lightning_lora._export.tokenizer_files import tokenizer_files
from lightning_lora._export.writer import Export, optimizer_settings
from lightning_lora._forward.batch import Batch
from lightning_lora._forward.runner import Runner
from lightning_lora._generation.generate import answer
from lightning_lora._hub.source import max_positions
from lightning_lora._hub.tokenizer_rules import as_rebuilt
from lightning_lora._models.base import Base
from lightning_lora._models.experts.storage import nf4_experts
from lightning_lora._models.hybrid_kernels import allow_kernel_warnings
from lightning_lora._models.nf4.quantize import base_dtype, cast_base
from lightning_lora._models.sharding import is_sharded, shard_base
from lightning_lora._models.structure import embedding_rows, plain_path
from lightning_lora._objectives.base import Objective
from lightning_lora._objectives.cross_entropy import CrossEntropy
from lightning_lora._objectives.custom import CustomLoss, Scores, TokenLosses
from lightning_lora._objectives.distillation.objective import (
    DEFAULT_TEMPERATURE,
    Distillation,
    DistillationConfig,
    open_teacher,
)
from lightning_lora._objectives.preference.config import PreferenceConfig, check_batch_size, default_lr
from lightning_lora._objectives.preference.kto import KTO
from lightning_lora._objectives.preference.pairs import Pairs
from lightning_lora._stored.adapter_record import AdapterRecord, Training
from lightning_lora._stored.checkpoint import PROMPTING_KEY, read_entry
from lightning_lora._stored.parsing import parse
from lightning_lora._stored.run_record import DataRecords, History
from lightning_lora._system.checkpoint_io import FORMAT_VERSION, KEY, checked_file, use_atomic_checkpoints
from lightning_lora._system.devices import choose_device, parse_dtype
from lightning_lora._system.files import check_writable, to_path
from lightning_lora._system.lightning_internals import (
    callbacks_of,
    datamodule_of,
    remove_callbacks,
    returns_predictions,
    run_first,
    scaler_of,
    trainer_of,
    turn_off_inference_mode,
)
from lightning_lora._system.logging import notice
from lightning_lora._system.pace import Pace
from lightning_lora._system.types import Checkpoint, Json, PreferenceKind
from lightning_lora._training import checkpoint as checkpoints
from lightning_lora._training import lightning_output
from lightning_lora._training.accumulation import Accumulator, trained_parameters
from lightning_lora._training.auto_settings import MemoryChoice, MemoryConfig, MemoryPlanner, MemorySettings
from lightning_lora._training.evaluation import Evaluation, LogFirst
from lightning_lora._training.gradient_check import check_gradients
from lightning_lora._training.hooks import Hook, always, around, keep_hooks
from lightning_lora._training.model_builder import AdapterConfig, ModelBuilder, base_to_use
from lightning_lora._training.optimizers import OptimizerConfig, clip_gradients, move_peak, restore_ratios
from lightning_lora._training.prediction import check_loaders, gather_answers, predict
from lightning_lora._training.prompting import Prompting, stored_tokenizer
from lightning_lora._training.resume import RunState
from lightning_lora._training.step import Step, seeded
from lightning_lora._training.strategies import accept_strategy, shards, trainer_dtype
from lightning_lora._training.tokens import TokenConfig, tokens_in
from lightning_lora.callbacks import AdapterExport, LossScaling, PhaseProfiler
from lightning_lora.callbacks._prompting import data_records
from lightning_lora.callbacks._task_metrics import latest_validation
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._module import corpus_of
from lightning_lora.data._readers.entries import with_absolute_paths
from lightning_lora.errors import UserError, check_number

__all__ = ["LoRAModule"]

Closure = Callable[[], Tensor] | None
_OBJECTIVE_KEY = f"{KEY}_objective"  # in a checkpoint


class LoRAModule(LightningModule):
    """A causal language model with LoRA adapters, for the stock Trainer.

    Args:
        base: A hub id, a folder, or a loaded model, which is changed in place. Default: the adapter's.
        revision: The hub branch, tag or commit of the base.
        trust_remote_code: Whether the base may run Python code of its own.
        objective: sft, or a preference objective: dpo, ipo, simpo, orpo or kto.
        beta: A preference objective's beta. Default: 0.1, and 2 for simpo.
        label_smoothing: The share of preference labels that are taken to be wrong.
        sft_weight: Adds this much of the supervised loss on the chosen answers to a preference objective.
        simpo_gamma: SimPO's target margin.
        desirable_weight: KTO's weight for the desirable answers.
        undesirable_weight: KTO's weight for the undesirable answers.
        rank: The adapters' rank.
        alpha: The adapters' output is scaled by alpha / rank.
        dropout: Dropout on the adapters' input.
        targets: all-linear, attention, qv, experts or layer names; one, or several in a list or between commas.
        modules_to_save: Names of modules to train and save whole, such as lm_head or embed_tokens.
        new_tokens: Tokens to add to the tokenizer. Their rows in the embeddings and the head are trained.
        train_tokens: More tokens, or ids, whose rows are trained. auto finds those that the base has never learned.
        dora: DoRA: train the length of each output's weights apart from their direction.
        rslora: Scale by alpha / sqrt(rank) instead.
        rank_pattern: Other ranks for the layers whose path ends in a match of these regular expressions.
        alpha_pattern: The same for alpha.
        quantize: nf4 stores the base's linear layers and experts in 4 bits (QLoRA), and none does not.
            Default: as the adapter to start from was trained, or else none.
        dtype: The base's dtype: auto, float32, bfloat16 or float16. The adapters are always float32.
        lr: The learning rate; under a schedule, its peak. Default: 2e-4; 1e-4 for orpo, and 2e-5 for the others.
        weight_decay: AdamW's weight decay.
        optimizer: adamw, adamw_8bit or paged_adamw_8bit.
        lora_plus_ratio: LoRA+: the B matrices get this many times the learning rate.
        activation_checkpointing: Save memory by recomputing each block; auto does so where memory is short.
        micro_batch_tokens: A batch of more tokens runs in passes. Only dropout and a router's loss depend on them.
        tiled_mlp: Save memory in long rows by running each MLP on 2,048 tokens at a time; auto does so where needed.
        offload_activations: Keep the checkpointed blocks' inputs in host memory; auto does so where needed.
        compile_kernels: Fuse the elementwise kernels with torch.compile; auto does so on CUDA, but for small models.
        share_prefixes: Compute a prefix that a batch's rows share only once, where that is exact.
        adapter: A PEFT folder, hub id, run or checkpoint to start from. It sets the rank, alpha and targets, and
            the defaults for the base, NF4, the system prompt, the template's arguments and the columns.
        teacher: A model to distil from: a hub id, a folder, a loaded model or a SafeTensorsTeacher.
        teacher_quantize: nf4 stores the teacher in 4 bits.
        distill_weight: The weight of the KL term in the loss; the cross-entropy has the rest.
        temperature: The softmax temperature of the KL term. Default: 1, or that of a checkpoint.
        hidden_weight: The weight of matching the teacher's hidden states.
        attention_weight: The weight of matching the teacher's attention.
        tokenizer: A tokenizer, or its hub id or folder. Default: the base's.
        train_on_bytes: Where there is no tokenizer, train on UTF-8 bytes. This ruins a pretrained model.
        base_path: What checkpoints and exports name as the base. Default: where it was loaded from.
        allow_pickle: Whether to load a base that has only pytorch_model.bin.
    """

    takes_host_batches = True  # InstructionDataModule then leaves its batches there
    model: PreTrainedModel  # loaded on first use

    def __init__(
        self,
        base: str | Path | PreTrainedModel | None = None,
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
        objective: str = "sft",
        beta: float | None = None,
        label_smoothing: float = 0.0,
        sft_weight: float = 0.0,
        simpo_gamma: float = 0.5,
        desirable_weight: float = 1.0,
        undesirable_weight: float = 1.0,
        rank: int = 16,
        alpha: float = 32,
        dropout: float = 0.0,
        targets: str | list[str] = "all-linear",
        modules_to_save: str | list[str] | None = None,
        new_tokens: list[str] | str | None = None,
        train_tokens: list[int | str] | str | None = "auto",
        dora: bool = False,
        rslora: bool = False,
        rank_pattern: dict[str, int] | None = None,
        alpha_pattern: dict[str, float] | None = None,
        quantize: str | None = None,
        dtype: str = "auto",
        lr: float | None = None,
        weight_decay: float = 0.0,
        optimizer: str = "adamw",
        lora_plus_ratio: float = 1,
        activation_checkpointing: bool | Literal["auto"] = "auto",
        micro_batch_tokens: int | Literal["auto"] = "auto",
        tiled_mlp: bool | Literal["auto"] = "auto",
        offload_activations: bool | Literal["auto"] = "auto",
        compile_kernels: bool | Literal["auto"] = "auto",
        share_prefixes: bool = True,
        adapter: str | Path | None = None,
        teacher: str | Any = None,
        teacher_quantize: str | None = None,
        distill_weight: float = 0.7,
        temperature: float | None = None,
        hidden_weight: float = 0.0,
        attention_weight: float = 0.0,
        tokenizer: Any = None,
        train_on_bytes: bool = False,
        base_path: str | None = None,
        allow_pickle: bool = False,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        self._has_default_lr, has_own_temperature = lr is None, temperature is not None
        lr = arguments["lr"] = default_lr(objective) if lr is None else lr
        temperature = arguments["temperature"] = DEFAULT_TEMPERATURE if temperature is None else temperature
        self.save_hyperparameters(checkpoints.plain(arguments))  # for loggers, checkpoints and the Tuner
        lightning_output.silence_irrelevant_warnings()
        self.train_on_bytes = train_on_bytes
        self.generation_options: Json = {}  # for `predict_step`; they are those of `generate`
        self._optimizer_config = OptimizerConfig(optimizer, lr, weight_decay, lora_plus_ratio, default_lr(objective))
        self._memory_config = MemoryConfig(
            activation_checkpointing,
            micro_batch_tokens,
            share_prefixes,
            tiled_mlp,
            offload_activations,
            compile_kernels,
        )
        distillation = DistillationConfig(distill_weight, temperature, hidden_weight, attention_weight)
        self._preference = PreferenceConfig.of(
            objective, beta, label_smoothing, sft_weight, simpo_gamma, desirable_weight, undesirable_weight
        )
        targets = list(targets) if isinstance(targets, Iterable) and not isinstance(targets, str) else targets
        lora = (DoRA if dora else LoRA)(rank, alpha, dropout, rslora)
        adapters = AdapterConfig(lora, targets, rank_pattern, alpha_pattern, modules_to_save)
        if adapter is not None:
            adapters = adapters.starting_from(adapter, trust_remote_code=trust_remote_code)
        base, revision = base_to_use(base, revision, adapters.start)
        source = Base(base, revision, trust_remote_code, allow_pickle)
        tokens = TokenConfig.of(new_tokens, train_tokens)
        self._builder = ModelBuilder(source, adapters, quantize, parse_dtype(dtype), tokenizer, tokens)
        self.base_path = base_path or self.base_path
        self._run_state = RunState(seed=int(torch.randint(2**31, (), device="cpu")), peak_lr=float(lr))

        self._objective: Objective = CrossEntropy()
        self.projection: nn.Parameter | None = None
        if self._preference is not None:
            self._objective = (KTO if objective == "kto" else Pairs)(self._preference)
            if teacher is not None or self._has_own_loss:
                other = "a teacher" if teacher is not None else "a compute_loss of your own"
                raise UserError(f"The objective {objective} cannot be used with {other}, which is for sft.")
            if dropout:
                notice(f"{objective} trains with dropout off, so dropout has no effect.")
        if teacher is not None:
            opened = open_teacher(teacher, teacher_quantize, base, source)
            self._objective = Distillation(opened, distillation, teacher, has_own_temperature=has_own_temperature)
            self._objective.check_tokenizer(self.tokenizer)
            self.projection = self._objective.new_projection(source.config, self._run_state.seed)
        elif hidden_weight or attention_weight or teacher_quantize:
            raise UserError("hidden_weight, attention_weight and teacher_quantize need a teacher.")

        self._evaluation = Evaluation(self._objective)
        self._trained_with: Prompting | None = None  # of the last fit, or of a checkpoint
        self._trained_steps = adapters.record.step or 0
        self._export_settings = adapters.record.training
        self.lora_history = History()  # for the data module and the callbacks. It is not part of the public interface
        if adapters.start is not None:
            self.lora_history = History(adapters.start.data_records, str(with_absolute_paths(adapter)))
        self._prompting_entry: Json | None = None
        self._prompter: Prompter | None = None
        self._is_adapter_on = True
        self._begins_anew = False  # the fit that is being set up is no resume
        self._tuned_lr: float | None = None
        self._accumulator = Accumulator()
        self._built_step: Step | None = None
        self._profiler: PhaseProfiler | None = None
        if source.given is not None:
            self._load(source.given.device)

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        keep_hooks(cls, LoRAModule)

    def compute_loss(self, scores: Scores) -> TokenLosses:
        """Override this for a loss of your own: one value for each supervised token. The module takes their mean.

        A dict holds those values as "loss", beside other values for each token whose means are logged.
        """
        return -scores.log_probs

    # The model

    def __getattr__(self, name: str) -> Any:
        if name == "model" and not self._is_loaded:
            self._load(self._planned_device)
        return super().__getattr__(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The transformers model's own forward pass, with the adapters."""
        self._ensure_loaded()
        args, kwargs = move_data_to_device((args, kwargs), self.device)
        return self.model(*args, **kwargs)

    def generate(self, prompt: Prompt, **options: Any) -> str:
        """The model's answer to a text or a list of messages, prompted as the last run's data was.

        `options`: max_new_tokens, temperature, top_k, top_p, seed, system, tools, raw, and on_text for streaming.
        """
        prompter = self._prompting().prompter(on_bytes=self.train_on_bytes, raw=options.get("raw"))
        return answer(self.model, prompter, prompt, options)

    def save_adapter(self, dirpath: str | os.PathLike[str]) -> None:
        """Write the folder that AdapterExport would, now. Rank 0 writes it; under FSDP2, every rank must call this."""
        self._refuse_while_disabled("save_adapter")
        prompting = self._trained_with or self._prompting()
        check_exportable(self.model, self.base_path, self.base_revision, is_trained=True)
        known = AdapterRecord(
            step=self.global_step if self._is_fitting else self._trained_steps,
            base_weights=self.lora_history.base_weights,
            prompt=prompting.records.prompt,
            data=prompting.records.summary,
            training=self.export_settings,
            writer=self.lora_history.writer,
        )
        tokenizer, base = prompting.tokenizer, (self.base_path, self.base_revision)
        export = Export(self.model, *base, tokenizer, tokenizer_files(tokenizer), known, prompting.records.run)
        if self._attached is None or self._attached.is_global_zero:
            check_writable(folder := to_path(dirpath))
            writer = Writer(known.writer, self.base_path, known.data)
            writer.check(folder)
            writer.make_room(folder)
            export.write(folder)

    @contextmanager
    def adapter_disabled(self) -> Iterator[None]:
        """Inside, the module computes what its base does."""
        was_on, self._is_adapter_on = self._is_adapter_on, False
        try:
            with without_adapters(self.model):
                yield
        finally:
            self._is_adapter_on = was_on

    def summary(self) -> Json:
        """The adapter's settings and the model's size, as JSON-ready data. Loads no weights."""
        model = self.model if self._is_loaded else self._builder.base.skeleton
        dtype = base_dtype(model) if self._is_loaded else self._planned_dtype
        return self._builder.summary(model, dtype, self.num_trainable_parameters) | self._objective.describe()

    def execution_path(self) -> Json:
        """The layout, attention kernels and fused forms that training takes, as JSON-ready data. Loads the weights."""
        return self._ensure_loaded().describe()

    @property
    def num_trainable_parameters(self) -> int:
        yet_to_build = 0 if self._is_loaded else self._builder.adapter_parameters
        return yet_to_build + sum(parameter.numel() for parameter in trained_parameters(self))

    @property
    def base_path(self) -> str | None:
        """The hub id or folder that checkpoints and exports name as the base."""
        return self._builder.base.path

    @base_path.setter
    def base_path(self, path: str | os.PathLike[str] | None) -> None:
        self._builder.base.rename(None if path is None else os.fspath(path))

    @property
    def base_revision(self) -> str | None:
        return self._builder.base.revision

    @base_revision.setter
    def base_revision(self, revision: str | None) -> None:
        self._builder.base.revision = revision

    @property
    def max_positions(self) -> int | None:
        """The longest row that the base and any teacher are made for."""
        limits = (max_positions(self._builder.base.config), self._objective.max_positions)
        return min(filter(None, limits), default=None)

    @property
    def vocab_size(self) -> int:
        return embedding_rows(self.model) if self._is_loaded else self._builder.vocab_size

    def can_grow_for(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        """For InstructionDataModule. It is not part of the public interface."""
        return self._builder.tokens.can_grow_for(tokenizer)

    @property
    def preference_kind(self) -> PreferenceKind | None:
        """For InstructionDataModule. It is not part of the public interface."""
        return self._objective.preference_kind

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self._builder.load_tokenizer()

    @property
    def has_tokenizer(self) -> bool:
        return self.tokenizer is not None

    def tokenize(self, text: str) -> list[int]:
        """All of the text's token ids, with no special token added; its UTF-8 bytes where there is no tokenizer."""
        if self.tokenizer is None:
            return list(text.encode())
        return self.tokenizer(text, add_special_tokens=False, truncation=False, verbose=False)["input_ids"]

    # The device

    @property
    def is_cuda(self) -> bool:
        return self._planned_device.type == "cuda"

    @property
    def gpu_name(self) -> str | None:
        return torch.cuda.get_device_name(self._planned_device) if self.is_cuda else None

    @property
    def gpu_total_memory(self) -> int | None:
        """In bytes."""
        return torch.cuda.get_device_properties(self._planned_device).total_memory if self.is_cuda else None

    @property
    def memory_settings(self) -> MemorySettings:
        """As they are used; `tiled_mlp` and `offload_activations` only when on. Loads the weights."""
        choice = self._memory_choice()
        return self._memory_config.over(choice)

    def cpu(self) -> Self:
        """Lightning calls this as a run ends. The model stays on its device then, to generate or to train again."""
        in_run = self._attached is not None and self._attached.state.stage is not None
        return self if in_run else super().cpu()

    # The run

    @property
    def learning_rate(self) -> float:
        """Under a schedule, the peak. The rate of each step is logged as `lr`."""
        self._take_tuned_lr()
        return self._run_state.peak_lr

    @learning_rate.setter
    def learning_rate(self, lr: float) -> None:
        self.set_learning_rate(lr)

    def set_learning_rate(self, lr: float) -> None:
        """Before or during a run. It lasts, through a schedule and through a resume."""
        check_number("lr", lr, at_least=0)
        self._tuned_lr = self.hparams.get("lr")
        if self._attached is not None:
            move_peak(self._attached, self._run_state.peak_lr, float(lr))
        self._run_state.peak_lr = float(lr)

    def _take_tuned_lr(self) -> None:
        """Lightning's learning rate finder leaves its result in the hyperparameters."""
        if self._tuned_lr is None:
            self._tuned_lr = self.hparams_initial.get("lr")
        if (lr := self.hparams.get("lr", self._tuned_lr)) != self._tuned_lr:
            self.set_learning_rate(lr)

    @property
    def tokens_trained(self) -> int:
        """The tokens of all rows trained on, over all ranks and since the run began."""
        return self._run_state.tokens

    @property
    def tokens_per_second(self) -> float:
        """The run's mean, validation aside."""
        return self._run_state.tokens / self._run_state.seconds if self._run_state.seconds else 0.0

    def enable_profiler(self, report_interval: int = 50) -> PhaseProfiler:
        """Profile the next `fit`. Returns the profiler, for its `report()` and `phase()`."""
        self._profiler = PhaseProfiler(report_interval=report_interval)
        return self._profiler

    # Lightning's hooks, in the order of a run. Those marked `always` or `around` need no `super()` in a subclass.

    def configure_callbacks(self) -> list[Callback]:
        # Lightning would drop the user's own callback for one of the same type.
        added: list[Callback] = [] if callbacks_of(self.trainer, LossScaling) else [LossScaling()]
        if self._profiler and self._profiler not in callbacks_of(self.trainer, PhaseProfiler):
            added.append(self._profiler)
        return added

    @always
    def setup(self, stage: str) -> None:
        accept_strategy(self.trainer.strategy)
        use_atomic_checkpoints(self.trainer)
        lightning_output.correct_model_summary(self.trainer)
        self.summary()  # fails on a wrong precision or target, before any weights load
        self._run_state.seed = self.trainer.strategy.broadcast(self._run_state.seed)
        self._take_tuned_lr()
        self._built_step = self._prompting_entry = self._prompter = None
        self._recall_earlier_prompts()
        if shards(self.trainer.strategy):
            turn_off_inference_mode(self.trainer)
        if stage == "predict" and shards(self.trainer.strategy):
            raise UserError("predict cannot run under FSDP2. Save the adapter, and predict on one device or with DDP.")
        if stage == "fit":
            self._refuse_while_disabled("Training")
            self._trained_with = None
            self._export_settings = Training()
            self._run_state.begin_fit(self.trainer)
            self._begins_anew = self.trainer.global_step == 0
            if self._begins_anew:
                self.lora_history.begin_fit(self.trainer)
            if (batching := self._run_state.batching) is not None:
                check_batch_size(self.preference_kind, batching.rows)

    @always
    def configure_model(self) -> None:
        device = self._planned_device
        shard = self._attached is not None and shards(self.trainer.strategy)
        if not self._is_loaded:
            self._load(device, on_host=shard)
        if not is_sharded(self.model):
            cast_base(self.model, self._planned_dtype)
        if self._attached is not None:
            found = tokens_in(datamodule_of(self._attached)) or (self.tokenizer, None)
            self._builder.tokens.choose(self.model, *found, fitting=self._is_fitting)
        # A checkpoint may yet want the experts unquantized, which shards no longer allow.
        if shard and not (self._is_fitting and nf4_experts(self.model)):
            self.shard_base()

    def configure_optimizers(self) -> Optimizer | OptimizerLRSchedulerConfig:
        # Lightning's scaler, where it is on, does not unscale for a fused optimizer before the clipping.
        optimizer = self._optimizer_config.build(self, self.learning_rate, fused=scaler_of(self._attached) is None)
        if (schedule := self._optimizer_config.schedule) is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": schedule(optimizer)}

    @always
    def on_fit_start(self) -> None:
        self.train()  # Lightning does not, and from_pretrained leaves a model in eval mode
        runner = self._load_with_objective()
        self._builder.tokens.begin_training(self.model)
        if not is_sharded(self.model):  # which was checked before
            check_gradients(self.model, runner, self.device)
        if self._begins_anew:
            self._objective.start_from(self.model)
        if not callbacks_of(self.trainer, AdapterExport):  # which says so itself
            say_if_merge_is_needed(self.model)
        self._take_tuned_lr()
        state = self._run_state
        state.memory = self.trainer.strategy.broadcast(self._memory_choice())  # one for all ranks
        state.apply_changed_settings(self.trainer)
        self._built_step = None
        if not callbacks_of(self.trainer, LossScaling):
            notice("configure_callbacks has left LossScaling out, so nothing skips a step whose gradients overflow.")

    @always
    def on_train_start(self) -> None:
        self._run_state.begin_training(self.trainer)
        self._accumulator = Accumulator()
        self._optimizer_config.check_used_by(self.trainer)
        allow_kernel_warnings(self.model)
        if self._preference:
            self._preference.explain_lr(self.learning_rate, is_given=not self._has_default_lr)

    @always
    def on_train_batch_start(self, batch: object, batch_idx: int) -> None:
        self._accumulator.begin_batch(batch_idx, self.trainer.accumulate_grad_batches)
        restore_ratios(self.trainer)

    def training_step(self, batch: Mapping[str, Any], batch_idx: int = 0) -> Tensor:
        """The batch's mean loss. Any function of it has the right gradient."""
        return self._training_loss(batch)

    @torch.compiler.disable
    def _training_loss(self, batch: Mapping[str, Any]) -> Tensor:
        step, trainer, accumulator = self._step(), self._attached, self._accumulator
        if trainer is None or not trainer.training or not torch.is_grad_enabled():
            return step.loss(Batch(batch))
        key = [self._run_state.seed, self.current_epoch, accumulator.batch_idx, self.global_rank]
        if accumulator.calls:  # a second call on one batch gets other dropout masks
            key.append(len(accumulator.calls))
        rows = Batch(batch)
        self._builder.tokens.watch(self.model, rows.rows)
        with seeded(self.device, *key):
            return step.train(rows, trainer, accumulator)

    @always
    def on_before_backward(self, loss: Tensor) -> None:
        if self.automatic_optimization:
            self._accumulator.weigh(loss)

    def _step_on_the_mean(
        self, step: Hook, epoch: int, batch_idx: int, optimizer: Optimizer, optimizer_closure: Closure = None
    ) -> None:
        closure = partial(self._accumulator.backward_and_average, self, optimizer_closure)
        step(self, epoch, batch_idx, optimizer, closure)
        window = self._accumulator.close()
        self._run_state.add_step(self.trainer, batch_idx, window.tokens, window.seconds)
        self._objective.synchronize(self.trainer.world_size)
        self.log("lr", optimizer.param_groups[0]["lr"])
        for name, mean in (window.means and self._objective.training_metrics(window.means)).items():
            self.log(f"train/{name}", mean, prog_bar=name == "loss")
        if window.means:
            self.log("tokens_per_second", window.tokens / window.seconds, prog_bar=True)

    @around(_step_on_the_mean)
    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Closure = None) -> None:
        optimizer.step(closure=optimizer_closure)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Lightning's own refuses a fused optimizer in mixed precision, and by value fails on a skipped step.
        if (norm := clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)) is not None:
            self.log("grad_norm", norm)

    @always
    def on_validation_epoch_start(self) -> None:
        self._evaluation = Evaluation(self._objective)
        run_first(self.trainer, LogFirst())
        self._ensure_loaded().buffers.release()

    @always
    def on_validation_batch_start(self, batch: object, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluation.loader = dataloader_idx

    def validation_step(self, batch: Mapping[str, Any], batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """The batch's mean loss. The metrics are logged once all batches have run."""
        return self._evaluate(batch)

    @torch.compiler.disable
    def _evaluate(self, batch: Mapping[str, Any]) -> Tensor:
        totals = self._evaluation.add_batch(self._step(), Batch(batch))
        return totals.sums["loss"] / max(1, totals.units)

    @always
    def on_validation_epoch_end(self) -> None:
        remove_callbacks(self.trainer, LogFirst)
        metrics = self._evaluation.log(self)
        self._objective.synchronize(self.trainer.world_size)
        self._accumulator.began += time.perf_counter() - self._evaluation.began  # it is no training time
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._run_state.add_validation(float(metrics.get("val/loss", math.nan)))
            self._export_settings = replace(self._export_settings, validation=latest_validation(self.trainer))

    @always
    def on_train_end(self) -> None:
        lightning_output.log_a_short_run(self.trainer)
        self._ensure_loaded().buffers.release()
        self._trained_with, self._trained_steps = self._prompting(), self.global_step
        self._export_settings = self.export_settings
        self.lora_history.add_prompts_of(self._trained_with.records.run)

    def test_step(self, batch: Mapping[str, Any], batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """As `validation_step`, with the metrics under `test/`."""
        return self._evaluate(batch)

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end

    @torch.compiler.disable
    def predict_step(self, batch: object, batch_idx: int = 0, dataloader_idx: int = 0) -> str | list[str]:
        """The answer to a prompt, or the answers to a batch of prompts or of tokenized rows."""
        options = self.generation_options
        self._prompter = self._prompter or self._prompting().prompter(
            on_bytes=self.train_on_bytes, raw=options.get("raw")
        )
        return predict(self.model, self._prompter, batch, options)

    @always
    def on_predict_start(self) -> None:
        if type(self).predict_step is LoRAModule.predict_step:
            check_loaders(self.trainer)

    @always
    def on_predict_epoch_end(self) -> None:
        is_stock = type(self).predict_step is LoRAModule.predict_step
        if is_stock and self.trainer.world_size > 1 and returns_predictions(self.trainer):
            gather_answers(self.trainer)

    # Checkpoints

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """`trust_remote_code` and `allow_pickle` are never read from a checkpoint."""
        if isinstance(checkpoint_path, str | Path) and not str(checkpoint_path).startswith("http"):
            checkpoint_path = checked_file(checkpoint_path)
        careful: dict[str, Any] = {"weights_only": True, "trust_remote_code": False, "allow_pickle": False}
        return super().load_from_checkpoint(checkpoint_path, *args, **careful | kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """What is trained, and nothing of the base."""
        return checkpoints.without_base(super().state_dict(*args, **kwargs), self, kwargs.get("prefix", ""))

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        """The base's keys may be absent. With `strict`, none of the adapters' may."""
        self._ensure_loaded()
        given = {plain_path(key).removeprefix("model."): tensor for key, tensor in state_dict.items()}
        self._builder.tokens.follow(self.model, given, strict=strict)
        state, missing = checkpoints.match_keys(state_dict, super().state_dict(), self.state_dict(), strict=strict)
        return super().load_state_dict(state, strict=False, assign=assign)._replace(missing_keys=missing)

    @always
    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._refuse_while_disabled("Saving a checkpoint")
        if self._prompting_entry is None:
            prompting = self._trained_with or self._prompting()
            self._prompting_entry = prompting.checkpoint_entry(self._builder.base.source)
        checkpoint[KEY] = self._checkpoint_entry() | {
            PROMPTING_KEY: self._prompting_entry,
            "training": asdict(self.export_settings),
            "base_weights": self.lora_history.base_weights and asdict(self.lora_history.base_weights),
            "rebuilt_tokenizer": False,
            "writer": self.lora_history.writer,
        }
        if state := self._objective.state_dict():
            checkpoint[_OBJECTIVE_KEY] = state
        saved = checkpoint.setdefault(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        pinned = self._builder.hyperparameters() | self._objective.hyperparameters()
        saved.update({name: value for name, value in pinned.items() if name in saved})

    @always
    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        if KEY not in checkpoint and type(self).on_save_checkpoint is not LoRAModule.on_save_checkpoint:
            return  # a subclass's hook has written it in place of ours
        resuming = self._is_fitting
        saved = read_entry(checkpoint)
        if saved["quantize"] and not saved["nf4_experts"]:
            self._builder.keep_float_experts(self.model if self._is_loaded else None)
        if resuming and shards(self.trainer.strategy):
            self.shard_base()
        self._objective.take_settings(saved, resuming=resuming)
        if resuming:
            self._load_with_objective()  # to know the teacher by its weights
        elif self.projection is None:  # the projection matters only to training
            checkpoint["state_dict"].pop("projection", None)
        else:
            checkpoint["state_dict"].setdefault("projection", self.projection)
        self._builder.add_layers_of(saved["layers"], self.model)
        now = self._checkpoint_entry()
        changed = checkpoints.compare(saved, now, resuming=resuming)
        self._objective.load_state_dict(checkpoint.get(_OBJECTIVE_KEY, {}), resuming=resuming)
        self._begins_anew = self._begins_anew and not checkpoint.get("global_step")
        if "lr" not in changed:
            self._run_state.peak_lr = saved["peak_lr"]
        self._trained_steps = checkpoint.get("global_step", 0)
        self._export_settings = parse(Training, saved["training"], "The checkpoint")
        self.lora_history.writer = saved["writer"]
        self._restore_prompting(saved, resuming=resuming)
        if resuming:
            data = datamodule_of(self.trainer)
            state = checkpoint.get(type(data).__qualname__, {})
            if isinstance(data, InstructionDataModule) and {"settings", "tokens"} <= state.keys():
                InstructionDataModule.load_state_dict(data, state)  # Lightning would only after the position is set
            self._run_state.restore(checkpoint, saved, self.trainer, changed)
            if saved["hardware"] not in (None, now["hardware"]):
                self._run_state.memory = None

    def _restore_prompting(self, saved: Json, *, resuming: bool) -> None:
        if saved["rebuilt_tokenizer"] and isinstance(self._builder.given_tokenizer, str | Path | None):
            self.tokenizer = as_rebuilt(self.tokenizer)
        if not (prompting := saved[PROMPTING_KEY]):
            return
        records = parse(DataRecords, prompting["records"], "The checkpoint")
        self.lora_history.add_prompts_of(records.run)
        if resuming:
            return
        self._trained_with = Prompting(stored_tokenizer(prompting) or self.tokenizer, records)
        if self._attached is None:  # by load_from_checkpoint, and so the start of whatever comes next
            self.lora_history.started_from = records
            if self._builder.given_tokenizer is None:
                self.tokenizer = self._trained_with.tokenizer

    def _recall_earlier_prompts(self) -> None:
        if (start := self._builder.config.start) is not None:
            with suppress(UserError):  # they are unknown, as those of the base's own training are
                self.lora_history.trained_prompts |= RunData(start).find_trained_prompts()

    def _checkpoint_entry(self) -> Json:
        optimizer = self._optimizer_config
        entry = {
            "format_version": FORMAT_VERSION,
            **self._builder.checkpoint_entry(self.model),
            "optimizer": optimizer.description or optimizer.name,
            "lr": optimizer.lr,
            "weight_decay": optimizer.weight_decay,
            "lora_plus_ratio": optimizer.lora_plus_ratio,
            "hardware": self.gpu_name or self._planned_device.type,
            "teacher": None,
        }
        return checkpoints.plain(entry | self._objective.checkpoint_entry() | self._run_state.checkpoint_entry())

    def _prompting(self) -> Prompting:
        if isinstance(data := datamodule_of(self._attached), InstructionDataModule):
            return Prompting(data.export_tokenizer(), corpus_of(data).records(self.lora_history))
        records = data_records(self.trainer) if self._is_fitting else self.lora_history.started_from
        return self._trained_with or Prompting(self.tokenizer, records)

    def _refuse_while_disabled(self, action: str) -> None:
        if not self._is_adapter_on:
            raise UserError(f"{action} is not possible inside adapter_disabled().")

    # Loading on first need

    @property
    def resume_pace(self) -> Pace:
        """For our loader and WarmupCosine. It is not part of the public interface."""
        return self._run_state.pace

    @property
    def export_settings(self) -> Training:
        """For AdapterExport. It is not part of the public interface."""
        if not self._is_fitting or (batching := self._run_state.batching) is None:
            return self._export_settings
        settings = replace(optimizer_settings(self.trainer.optimizers), **self._objective.describe())
        if type(self).configure_optimizers is LoRAModule.configure_optimizers:
            settings = replace(settings, lr=self.learning_rate)
        start = self._builder.config.start
        return replace(
            settings,
            started_from=self._export_settings.started_from if start is None else start.record.origin,
            rows_per_step=batching.step_size if batching.rows else None,
            validation=self._export_settings.validation,
        )

    @property
    def _has_own_loss(self) -> bool:
        return getattr(self.compute_loss, "__func__", None) is not LoRAModule.compute_loss

    @property
    def _attached(self) -> Trainer | None:
        return trainer_of(self)

    @property
    def _is_fitting(self) -> bool:
        state = None if self._attached is None else self._attached.state
        return state is not None and state.fn == "fit" and not state.finished

    @property
    def _is_loaded(self) -> bool:
        return "model" in dict(self.named_children())

    @property
    def _planned_device(self) -> torch.device:
        if self._attached is not None:
            return self._attached.strategy.root_device
        return self.device if self._is_loaded else choose_device()

    @property
    def _planned_dtype(self) -> torch.dtype:
        asked = trainer_dtype(self._attached, self._builder.dtype)
        return asked or self._builder.base.natural_dtype(self._planned_device)

    def _load(self, device: torch.device, *, on_host: bool = False) -> None:
        tokens = self._builder.token_config
        tokenizer = self.tokenizer if tokens.new or tokens.named else None
        self.model = self._builder.build(device, self._planned_dtype, self._run_state.seed, tokenizer, on_host=on_host)
        self.to("cpu" if on_host else device)
        self.lora_history.base_weights = self._builder.base.stored_weights()
        self._objective.start_from(self.model)

    def shard_base(self) -> None:
        """For FSDP2Strategy. It is not part of the public interface."""
        if not is_sharded(self.model):
            check_gradients(self.model, self._ensure_loaded(), self._planned_device)
            shard_base(self.model, self._planned_device)
            self.to(self._planned_device)  # the projection is no part of the model
            for parameter in trained_parameters(self):
                torch.distributed.broadcast(parameter.data, src=0)

    def _ensure_loaded(self) -> Runner:
        if not self._is_loaded:
            self._load(self._planned_device)
        self._builder.base.given_experts.clear()
        assert self._builder.runner is not None
        return self._builder.runner

    def _load_with_objective(self) -> Runner:
        runner = self._ensure_loaded()
        if runner.head and not runner.head.is_intact:
            runner.head = None
        if runner.take_over_checkpointing():
            self._memory_config = replace(self._memory_config, activation_checkpointing=True)
        self._objective.load(runner, self._planned_device, self._planned_dtype)
        return runner

    def _memory_choice(self) -> MemoryChoice:
        if self._run_state.memory is None:
            self._load_with_objective()
            self._run_state.memory = memory_planner(self).choose_now(self.max_positions)
        return self._run_state.memory

    def _step(self) -> Step:
        if self._preference and self._preference.method.has_reference:  # the reference would be off as well
            self._refuse_while_disabled(f"The loss of {self._preference.objective}")
        if self._built_step is None:
            runner = self._load_with_objective()
            losses = self._objective, CustomLoss(self.compute_loss) if self._has_own_loss else None
            self._built_step = Step.build(self, runner, *losses, self._memory_config, self._memory_choice())
        return self._built_step


def change_optimizer(module: LoRAModule, change: Callable[[OptimizerConfig], OptimizerConfig]) -> None:
    """For the optimizer and the scheduler of the command line."""
    if type(module).configure_optimizers is not LoRAModule.configure_optimizers:
        raise UserError(
            f"{type(module).__name__} has its own configure_optimizers. Leave --optimizer and --lr_scheduler out."
        )
    module._optimizer_config = change(module._optimizer_config)
    module.set_learning_rate(module._optimizer_config.lr)


def memory_planner(module: LoRAModule) -> MemoryPlanner:
    """The module's parts that decide its memory, for `plan` as for the module itself."""
    parts = module._memory_config, module._builder, module._objective, module._optimizer_config
    trained = module._builder.adapter_parameters + (0 if module.projection is None else module.projection.numel())
    return MemoryPlanner(*parts, trained, module._planned_device, module._planned_dtype, module._attached)
