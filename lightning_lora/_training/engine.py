"""The parts behind a LoRAModule, and the model's way from a name to weights that are ready for a step."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from lightning import LightningModule, Trainer
from torch import Tensor
from transformers import PreTrainedModel

from lightning_lora._chat.image_format import ImageFormat
from lightning_lora._chat.image_turns import ONLY_TEXT
from lightning_lora._chat.prompter import Prompter
from lightning_lora._config import RunConfig
from lightning_lora._context import Context, ModelFacts, context_of
from lightning_lora._evaluation.run_data import RunData
from lightning_lora._export.writer import optimizer_settings
from lightning_lora._forward.batch import Batch
from lightning_lora._forward.image_rows import with_images
from lightning_lora._forward.runner import Runner
from lightning_lora._hub.source import max_positions
from lightning_lora._models.experts.storage import nf4_experts
from lightning_lora._models.nf4.quantize import cast_base
from lightning_lora._models.sharding import is_sharded, shard_base
from lightning_lora._models.structure import trained_parameters
from lightning_lora._objectives.base import Student
from lightning_lora._objectives.cross_entropy import CrossEntropy
from lightning_lora._objectives.custom import CustomLoss
from lightning_lora._objectives.table import make_objective
from lightning_lora._stored.adapter_record import Training
from lightning_lora._stored.run_record import History
from lightning_lora._system.devices import choose_device
from lightning_lora._system.lightning_internals import datamodule_of, trainer_of
from lightning_lora._system.logging import notice
from lightning_lora._system.pace import Pace
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora._training.accumulation import Accumulator
from lightning_lora._training.auto_settings import MemoryChoice, MemoryConfig, MemoryPlanner
from lightning_lora._training.evaluation import Evaluation
from lightning_lora._training.gradient_check import check_gradients
from lightning_lora._training.model_builder import ModelBuilder
from lightning_lora._training.optimizers import OptimizerConfig, move_peak, restore_ratios
from lightning_lora._training.prompting import Prompting
from lightning_lora._training.resume import RunState
from lightning_lora._training.step import Step, seeded
from lightning_lora._training.strategies import ShardsLate, shards, trainer_dtype
from lightning_lora._training.tokens import tokens_in
from lightning_lora.callbacks._prompting import data_records
from lightning_lora.data import InstructionDataModule
from lightning_lora.data._loader import PackedLoader
from lightning_lora.data._module import corpus_of
from lightning_lora.data._readers.entries import with_absolute_paths
from lightning_lora.errors import UserError, check_number


class Engine(Context, ShardsLate):
    def __init__(self, module: LightningModule, stock: type[LightningModule], config: RunConfig) -> None:
        """`stock` is the class of `module` without any subclass. No weights load here."""
        super().__init__(module)
        self._stock = stock
        self.given = config
        self.memory = config.section(MemoryConfig)
        self.builder = ModelBuilder.of(config)
        seed = int(torch.randint(2**31, (), device="cpu"))
        has_own_loss = self.overrides("compute_loss")
        builder = self.builder
        student = Student(
            builder.base, lambda: builder.tokenizer, builder.largest_alpha, seed, has_own_loss, bool(builder.quantize)
        )
        self.objective = make_objective(config, student)
        if config.dropout and not self.objective.uses_dropout:
            name = "on_policy" if config.on_policy else config.objective
            notice(f"{name} trains with dropout off, so dropout has no effect.")
        self.optimizer = OptimizerConfig.of(config, self.objective.default_lr)
        self.state = RunState(seed, peak_lr=float(self.optimizer.lr))

        if (start := self.builder.config.start) is not None:
            self.history = History(start.data_records, str(with_absolute_paths(config.adapter)))
        self.trained_with: Prompting | None = None  # of the last fit, or of a checkpoint
        self.trained_steps = self.builder.config.record.step or 0
        self.training = self.builder.config.record.training
        self.stored_prompting: Json | None = None  # as this run's checkpoints have it
        self.is_adapter_on = True
        self.begins_anew = False  # the fit that is being set up is no resume
        self.accumulator = Accumulator()
        self.evaluation = Evaluation(self.objective)
        self._lr_in_hparams: float | None = None
        self._step: Step | None = None
        self._prompter: Prompter | None = None

    def overrides(self, method: str) -> bool:
        """Whether a subclass has its own."""
        return getattr(type(self.module), method) is not getattr(self._stock, method) or method in vars(self.module)

    # The Trainer

    @property
    def trainer(self) -> Trainer | None:
        return trainer_of(self.module)

    @property
    def is_fitting(self) -> bool:
        return self.trainer is not None and self.trainer.state.fn == "fit" and not self.trainer.state.finished

    @property
    def device(self) -> torch.device:
        """Where the model is, or will be."""
        if self.trainer is not None:
            return self.trainer.strategy.root_device
        return self.module.device if self.is_loaded else choose_device()

    @property
    def dtype(self) -> torch.dtype:
        """That the base will have in a run."""
        return trainer_dtype(self.trainer, self.builder.dtype) or self.builder.base.natural_dtype(self.device)

    def begin_run(self, trainer: Trainer) -> None:
        self.builder.check(self.dtype)
        if trainer.state.fn != "predict":
            self.objective.begin_run()
        self.state.seed = trainer.strategy.broadcast(self.state.seed)
        self.take_tuned_lr()
        self._step = self._prompter = self.stored_prompting = None
        if (start := self.builder.config.start) is not None:
            with suppress(UserError):  # they are unknown, as those of the base's own training are
                self.history.trained_prompts |= RunData(start).find_trained_prompts()

    def begin_fit(self, trainer: Trainer) -> None:
        self.refuse_while_disabled("Training")
        self.trained_with = None
        self.training = Training()
        self.objective.check_batch_size(self.state.begin_fit(trainer).rows)
        self.begins_anew = trainer.global_step == 0
        if self.begins_anew:
            self.history.begin_fit(trainer)

    def first_look(self, trainer: Trainer) -> list[str]:
        """Only with our own data, as reading another loader may use it up."""
        data = datamodule_of(trainer)
        is_wanted = self.objective.needs.prompts and self.objective.config.sanity_check
        if not (is_wanted and isinstance(data, InstructionDataModule)):
            return []
        if not isinstance(batches := data.train_dataloader(), PackedLoader):  # a subclass has its own
            return []
        return self.objective.first_look(lambda: map(self.read, batches), self.step().forward)

    def end_fit(self) -> None:
        self.load().release()
        self.trained_with = self.prompting()
        self.trained_steps = self.module.global_step
        self.training = self.training_record()
        self.history.add_prompts_of(self.trained_with.records.run)

    # Loading on first need

    @property
    def is_loaded(self) -> bool:
        return "model" in dict(self.module.named_children())

    @property
    def model(self) -> PreTrainedModel:
        return self.module.model  # type: ignore[return-value]

    def build(self, device: torch.device, *, on_host: bool = False) -> None:
        tokens = self.builder.token_config
        tokenizer = self.tokenizer if tokens.new or tokens.named else None
        self.module.model = self.builder.build(device, self.dtype, self.state.seed, tokenizer, on_host=on_host)
        self.module.to("cpu" if on_host else device)
        self.history.base_weights = self.builder.base.stored_weights()
        self.objective.start_from(self.model)

    def load(self) -> Runner:
        if not self.is_loaded:
            self.build(self.device)
        self.builder.base.given_experts.clear()
        assert self.builder.runner is not None
        return self.builder.runner

    def load_with_objective(self) -> Runner:
        runner = self.load()
        if runner.head and not runner.head.is_intact:
            runner.head = None
        if runner.take_over_checkpointing():
            self.memory = replace(self.memory, activation_checkpointing=True)
        self.objective.load(runner, self.device, self.dtype)
        return runner

    def configure_model(self) -> None:
        trainer = self.trainer
        is_to_shard = trainer is not None and shards(trainer.strategy)
        if not self.is_loaded:
            self.build(self.device, on_host=is_to_shard)
        if not is_sharded(self.model):
            cast_base(self.model, self.dtype)
        if trainer is not None:
            found = tokens_in(datamodule_of(trainer)) or (self.tokenizer, None)
            self.builder.tokens.choose(self.model, *found, fitting=self.is_fitting)
        # A checkpoint may yet want the experts unquantized, which shards no longer allow.
        if is_to_shard and not (self.is_fitting and nf4_experts(self.model)):
            self.shard()

    def shard(self) -> None:
        if is_sharded(self.model):
            return
        check_gradients(self.model, self.load(), self.device)
        shard_base(self.model, self.device)
        self.module.to(self.device)  # the objective's parameters are no part of the model
        for parameter in trained_parameters(self.module):
            torch.distributed.broadcast(parameter.data, src=0)

    # Memory

    @property
    def max_positions(self) -> int | None:
        limits = (max_positions(self.builder.base.config), self.objective.max_positions)
        return min(filter(None, limits), default=None)

    def memory_planner(self) -> MemoryPlanner:
        return MemoryPlanner(
            self.memory, self.builder, self.objective, self.optimizer, self.device, self.dtype, self.trainer
        )

    def memory_choice(self) -> MemoryChoice:
        if self.state.memory is None:
            self.load_with_objective()
            self.state.memory = self.memory_planner().choose_now(self.max_positions)
        return self.state.memory

    def agree_on_memory(self, trainer: Trainer) -> None:
        self.state.memory = trainer.strategy.broadcast(self.memory_choice())
        self._step = None

    # The step

    def step(self) -> Step:
        if self.objective.has_reference:  # which would be off as well
            self.refuse_while_disabled(f"The loss of {self.given.objective}")
        if self._step is None:
            runner = self.load_with_objective()
            own_loss = CustomLoss(self.module.compute_loss) if self.overrides("compute_loss") else None  # type: ignore[arg-type]
            self._step = Step.build(self.module, runner, self.objective, own_loss, self.memory, self.memory_choice())
        return self._step

    @torch.compiler.disable
    def training_loss(self, inputs: Mapping[str, object]) -> Tensor:
        step, trainer, batch = self.step(), self.trainer, self.read(inputs)
        if trainer is None or not trainer.training or not torch.is_grad_enabled():
            return step.loss(batch)
        restore_ratios(trainer)  # the learning rate finder runs without any callback of ours
        self.builder.tokens.watch(self.model, batch.rows)
        key = [self.state.seed, trainer.current_epoch, self.accumulator.batch_idx, trainer.global_rank]
        if self.accumulator.calls:  # a second call on one batch gets other dropout masks
            key.append(len(self.accumulator.calls))
        with seeded(self.module.device, *key):
            return step.train(batch, trainer, self.accumulator)

    @torch.compiler.disable
    def validation_loss(self, inputs: Mapping[str, object]) -> Tensor:
        totals = self.evaluation.add_batch(self.step(), self.read(inputs))
        return totals.sums["loss"] / max(1, totals.units)

    def read(self, inputs: Mapping[str, object]) -> Batch:
        batch = Batch(inputs, self.objective.needs.row_extras, self.objective.needs.token_columns)
        return with_images(batch, self.model)

    def refuse_while_disabled(self, action: str) -> None:
        if not self.is_adapter_on:
            raise UserError(f"{action} is not possible inside adapter_disabled().")

    # The learning rate

    def set_learning_rate(self, lr: float) -> None:
        check_number("lr", lr, at_least=0)
        self._lr_in_hparams = self.module.hparams.get("lr")
        if self.trainer is not None:
            move_peak(self.trainer, self.state.peak_lr, float(lr))
        self.state.peak_lr = float(lr)

    def begin_with_lr(self, lr: float) -> None:
        """In place of the objective's default, as loggers and checkpoints then have it too."""
        self.optimizer = replace(self.optimizer, lr=lr)
        self.module.save_hyperparameters({"lr": lr})
        self.set_learning_rate(lr)

    def take_tuned_lr(self) -> None:
        """Lightning's learning rate finder leaves its result in the hyperparameters."""
        if self._lr_in_hparams is None:
            self._lr_in_hparams = self.module.hparams_initial.get("lr")
        lr = self.module.hparams.get("lr", self._lr_in_hparams)
        if lr != self._lr_in_hparams:
            self.set_learning_rate(lr)

    def explain_lr(self) -> None:
        lr, default, name = self.state.peak_lr, self.objective.default_lr, self.given.objective
        if default == CrossEntropy.default_lr:
            return
        if self.given.lr is None and lr == default:
            notice(f"No lr is given, so it is {lr:g}, the default for {name}.")
        elif lr == CrossEntropy.default_lr:
            notice(
                f"lr is {lr:g}, the default for sft, as in the config.yaml of a supervised run. The default for "
                f"{name} is {default:g}; to use that, pass {setting('model.lr', None)}."
            )

    # What the data module and the callbacks ask

    def model_facts(self) -> ModelFacts:
        return replace(
            super().model_facts(),
            image_format=self.builder.base.image_format,
            processor_template=self.builder.base.processor_template,
            load_vision=self.builder.load_vision,
            can_grow_for=self.builder.tokens.can_grow_for,
            needs=self.objective.needs,
        )

    @property
    def seed(self) -> int:
        return self.state.seed

    @property
    def pace(self) -> Pace:
        return self.state.pace

    def tight_pass_tokens(self) -> int | None:
        settings = self.memory.over(self.memory_choice())
        return settings["micro_batch_tokens"] if settings["activation_checkpointing"] else None

    def training_only_parameters(self) -> list[str]:
        return list(self.objective.parameters)

    def prompting(self) -> Prompting:
        if isinstance(data := datamodule_of(self.trainer), InstructionDataModule):
            return Prompting(data.export_tokenizer(), corpus_of(data).records(self.history))
        records = data_records(self.module.trainer) if self.is_fitting else self.history.started_from
        return self.trained_with or Prompting(self.tokenizer, records)

    def prompter(self, *, raw: bool | None) -> Prompter:
        """The same for all batches of a run."""
        if self._prompter is None:
            self._prompter = self.prompting().prompter(on_bytes=self.train_on_bytes, raw=raw, images=self.image_format)
        return self._prompter

    def image_format(self) -> ImageFormat:
        """For a prompt with an image, where no data has said how to process one."""
        if (format := self.builder.base.image_format()) is None:
            raise UserError(f"The prompt has an image, and {ONLY_TEXT}.")
        if self.trained_steps and self.prompting().records.prompt is None:
            raise UserError(
                "It is not known here how training processed its images. Call module.model.generate on your "
                "processor's output, or lightning_lora.load on the exported adapter."
            )
        return format

    def training_record(self) -> Training:
        batching = self.state.batching
        if not self.is_fitting or batching is None:
            return self.training
        record = replace(optimizer_settings(self.module.trainer.optimizers), **self.objective.describe())
        if not self.overrides("configure_optimizers"):
            record = replace(record, lr=self.learning_rate)
        start = self.builder.config.start
        return replace(
            record,
            started_from=self.training.started_from if start is None else start.record.origin,
            rows_per_step=batching.step_size if batching.rows else None,
            validation=self.training.validation,
        )


def engine_of(module: LightningModule) -> Engine:
    """For a LoRAModule."""
    context = context_of(module)
    assert isinstance(context, Engine)
    return context
