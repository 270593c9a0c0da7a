"""LoRAModule: the public attributes and thin hooks. `_training/engine.py` has its parts, and `lifecycle.py` its run."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora._adapters.parts import without_adapters
from lightning_lora._chat.conversation import Prompt
from lightning_lora._config import RunConfig
from lightning_lora._context import ModuleWithContext
from lightning_lora._generation.generate import answer
from lightning_lora._models.nf4.quantize import base_dtype
from lightning_lora._models.structure import embedding_rows, plain_path, trained_parameters
from lightning_lora._objectives.custom import Scores, TokenLosses
from lightning_lora._objectives.distillation.teacher import SafeTensorsTeacher
from lightning_lora._system.checkpoint_io import checked_file
from lightning_lora._system.lightning_internals import callbacks_of, scaler_of
from lightning_lora._system.types import Checkpoint, Json
from lightning_lora._training import checkpoint as checkpoints
from lightning_lora._training import lightning_output, saving
from lightning_lora._training.auto_settings import MemorySettings
from lightning_lora._training.engine import Engine
from lightning_lora._training.hooks import Overrides
from lightning_lora._training.lifecycle import Lifecycle
from lightning_lora._training.optimizers import clip_gradients
from lightning_lora._training.prediction import predict
from lightning_lora.callbacks import LossScaling, PhaseProfiler

__all__ = ["LoRAModule"]


class LoRAModule(ModuleWithContext):
    """A causal language model with LoRA adapters, for the stock Trainer.

    Args:
        base: A hub id, a folder, or a loaded model, which is changed in place. Default: the adapter's.
        revision: The hub branch, tag or commit of the base.
        trust_remote_code: Whether the base may run Python code of its own.
        objective: sft; grpo, which learns from rewards; or for preferences dpo, ipo, simpo, orpo or kto.
        beta: A preference objective's beta, or the weight of GRPO's KL term. Default: 0.1; 2 for simpo; 0 for grpo.
        label_smoothing: The share of preference labels that are taken to be wrong.
        sft_weight: Adds this much of the supervised loss on the chosen answers to a preference objective.
        simpo_gamma: SimPO's target margin.
        desirable_weight: KTO's weight for the desirable answers.
        undesirable_weight: KTO's weight for the undesirable answers.
        rewards: For grpo: metrics of evaluate, import paths, or functions as TRL takes them. They are added up.
        num_generations: The answers that are sampled for each prompt. Default: 8 for grpo; 1 for on_policy.
        max_new_tokens: The most tokens in such an answer. Default: 512 for grpo; 256 for on_policy.
        sanity_check: Stop before training if grpo or on_policy would learn nothing, or the wrong thing.
        rank: The adapters' rank.
        alpha: The adapters' output is scaled by alpha / rank.
        dropout: Dropout on the adapters' input.
        targets: all-linear, attention, qv, experts or layer names; one, or several in a list or between commas.
        modules_to_save: Names of modules to train and save whole, such as lm_head or embed_tokens.
        new_tokens: Tokens to add to the tokenizer. Their rows in the embeddings and the head are trained.
        train_tokens: More tokens, or ids, whose rows are trained. auto finds those that the base has never learned.
        dora: DoRA: train the length of each output's weights apart from their direction.
        adapter_kind: lora or dora. Default: the adapter's, or as `dora` says.
        rslora: Scale by alpha / sqrt(rank) instead.
        rank_pattern: Other ranks for the layers whose path ends in a match of these regular expressions.
        alpha_pattern: The same for alpha.
        quantize: nf4 stores the base's linear layers and experts in 4 bits (QLoRA), and none does not.
            Default: as the adapter to start from was trained, or else none.
        dtype: The base's dtype: auto, float32, bfloat16 or float16. The adapters are always float32.
        lr: The learning rate; under a schedule, its peak. Default: the objective's; 2e-4 for sft.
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
        on_policy: Learn the teacher's distribution on the model's own answers to prompts. The teacher may be the base.
        distill_weight: The weight of the KL term in the loss; the cross-entropy has the rest.
        temperature: That of a teacher's KL term, and of sampling. Default: 1, or a distillation checkpoint's.
        hidden_weight: The weight of matching the teacher's hidden states.
        attention_weight: The weight of matching the teacher's attention.
        tokenizer: A tokenizer, or its hub id or folder. Default: the base's.
        train_on_bytes: Where there is no tokenizer, train on UTF-8 bytes. This ruins a pretrained model.
        base_path: What checkpoints and exports name as the base. Default: where it was loaded from.
        allow_pickle: Whether to load a base that has only pytorch_model.bin.
        load_vision: Load the vision tower of Qwen3.5, for your own batches. The data module's images do so anyway.
    """

    takes_host_batches = True  # InstructionDataModule then leaves its batches there
    model: PreTrainedModel  # loaded on first use
    _context: Engine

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
        rewards: str | list[str | Callable[..., object]] | Callable[..., object] | None = None,
        num_generations: int | None = None,
        max_new_tokens: int | None = None,
        sanity_check: bool = True,
        rank: int = 16,
        alpha: float = 32,
        dropout: float = 0.0,
        targets: str | list[str] = "all-linear",
        modules_to_save: str | list[str] | None = None,
        new_tokens: list[str] | str | None = None,
        train_tokens: list[int | str] | str | None = "auto",
        dora: bool = False,
        adapter_kind: str | None = None,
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
        teacher: str | Path | PreTrainedModel | SafeTensorsTeacher | None = None,
        teacher_quantize: str | None = None,
        on_policy: bool = False,
        distill_weight: float = 0.7,
        temperature: float | None = None,
        hidden_weight: float = 0.0,
        attention_weight: float = 0.0,
        tokenizer: str | Path | PreTrainedTokenizerBase | None = None,
        train_on_bytes: bool = False,
        base_path: str | None = None,
        allow_pickle: bool = False,
        load_vision: bool = False,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        lightning_output.silence_irrelevant_warnings()
        self.train_on_bytes = train_on_bytes
        self.generation_options: Json = {}  # for `predict_step`; they are those of `generate`
        self._context = engine = Engine(self, LoRAModule, RunConfig.of(arguments))
        self._overrides = Overrides(self, LoRAModule)
        self._profiler: PhaseProfiler | None = None
        # For loggers, checkpoints and the Tuner.
        self.save_hyperparameters(checkpoints.plain(arguments | {"lr": engine.optimizer.lr}))
        self.register_parameter("projection", None)  # where distillation has none
        for name, parameter in engine.objective.parameters.items():
            self.register_parameter(name, parameter)
        if (given := engine.builder.base.given) is not None:
            engine.build(given.device)

    def compute_loss(self, scores: Scores) -> TokenLosses:
        """Override this for a loss of your own: one value for each supervised token. The module takes their mean.

        A dict holds those values as "loss", beside other values for each token whose means are logged.
        """
        return -scores.log_probs

    # The model

    def __getattr__(self, name: str) -> Any:
        if name == "model" and not self._context.is_loaded:
            self._context.build(self._context.device)
        return super().__getattr__(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The transformers model's own forward pass, with the adapters."""
        self._context.load()
        args, kwargs = move_data_to_device((args, kwargs), self.device)
        return self.model(*args, **kwargs)

    def generate(self, prompt: Prompt | Sequence[Prompt], **options: Any) -> str | list[str]:
        """The answer to a text or a list of messages, or the answers to several, prompted as the last run's data was.

        `options`: max_new_tokens, temperature, top_k, top_p, seed, system, tools, raw, and on_text for streaming.
        """
        prompter = self._context.prompting().prompter(
            on_bytes=self.train_on_bytes, raw=options.get("raw"), images=self._context.image_format
        )
        return answer(self.model, prompter, prompt, options)

    def save_adapter(self, dirpath: str | os.PathLike[str]) -> None:
        """Write the folder that AdapterExport would, now. Rank 0 writes it; under FSDP2, every rank must call this."""
        saving.save_adapter(self._context, dirpath)

    @contextmanager
    def adapter_disabled(self) -> Iterator[None]:
        """Inside, the module computes what its base does."""
        was_on = self._context.is_adapter_on
        self._context.is_adapter_on = False
        try:
            with without_adapters(self.model):
                yield
        finally:
            self._context.is_adapter_on = was_on

    def summary(self) -> Json:
        """The adapter's settings and the model's size, as JSON-ready data. Loads no weights."""
        engine = self._context
        model = self.model if engine.is_loaded else engine.builder.base.skeleton
        dtype = base_dtype(model) if engine.is_loaded else engine.dtype
        return engine.builder.summary(model, dtype, self.num_trainable_parameters) | engine.objective.describe()

    def execution_path(self) -> Json:
        """The layout, attention kernels and fused forms that training takes, as JSON-ready data. Loads the weights."""
        return self._context.load().describe()

    @property
    def num_trainable_parameters(self) -> int:
        yet_to_build = 0 if self._context.is_loaded else self._context.builder.adapter_parameters
        return yet_to_build + sum(parameter.numel() for parameter in trained_parameters(self))

    @property
    def base_path(self) -> str | None:
        """The hub id or folder that checkpoints and exports name as the base."""
        return self._context.builder.base.path

    @base_path.setter
    def base_path(self, path: str | os.PathLike[str] | None) -> None:
        self._context.builder.base.rename(None if path is None else os.fspath(path))

    @property
    def base_revision(self) -> str | None:
        return self._context.builder.base.revision

    @base_revision.setter
    def base_revision(self, revision: str | None) -> None:
        self._context.builder.base.revision = revision

    @property
    def max_positions(self) -> int | None:
        """The longest row that the base and any teacher are made for."""
        return self._context.max_positions

    @property
    def vocab_size(self) -> int:
        return embedding_rows(self.model) if self._context.is_loaded else self._context.builder.vocab_size

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self._context.builder.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._context.builder.tokenizer = tokenizer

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
        return self._context.device.type == "cuda"

    @property
    def gpu_name(self) -> str | None:
        return torch.cuda.get_device_name(self._context.device) if self.is_cuda else None

    @property
    def gpu_total_memory(self) -> int | None:
        """In bytes."""
        return torch.cuda.get_device_properties(self._context.device).total_memory if self.is_cuda else None

    @property
    def memory_settings(self) -> MemorySettings:
        """As they are used; `tiled_mlp` and `offload_activations` only when on. Loads the weights."""
        choice = self._context.memory_choice()
        return self._context.memory.over(choice)

    def cpu(self) -> Self:
        """Lightning calls this as a run ends. The model stays on its device then, to generate or to train again."""
        trainer = self._context.trainer
        if trainer is not None and trainer.state.stage is not None:
            return self
        return super().cpu()

    # The run

    @property
    def learning_rate(self) -> float:
        """Under a schedule, the peak. The rate of each step is logged as `lr`."""
        self._context.take_tuned_lr()
        return self._context.state.peak_lr

    @learning_rate.setter
    def learning_rate(self, lr: float) -> None:
        self.set_learning_rate(lr)

    def set_learning_rate(self, lr: float) -> None:
        """Before or during a run. It lasts, through a schedule and through a resume."""
        self._context.set_learning_rate(lr)

    @property
    def tokens_trained(self) -> int:
        """The tokens of all rows trained on, over all ranks and since the run began."""
        return self._context.state.tokens

    @property
    def tokens_per_second(self) -> float:
        """The run's mean, validation aside."""
        state = self._context.state
        return state.tokens / state.seconds if state.seconds else 0.0

    def enable_profiler(self, report_interval: int = 50) -> PhaseProfiler:
        """Profile the next `fit`. Returns the profiler, for its `report()` and `phase()`."""
        self._profiler = PhaseProfiler(report_interval=report_interval)
        return self._profiler

    # Lightning's hooks

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        """Lightning sets it as each run begins. A subclass could drop what `configure_callbacks` adds."""
        vars(LightningModule)["trainer"].fset(self, trainer)
        if trainer is not None and trainer.state.status == "running":
            Lifecycle(self._context).join(trainer)

    def configure_callbacks(self) -> list[Callback]:
        # Lightning would drop the user's own callback for one of the same type.
        added: list[Callback] = [] if callbacks_of(self.trainer, LossScaling) else [LossScaling()]
        if self._profiler and self._profiler not in callbacks_of(self.trainer, PhaseProfiler):
            added.append(self._profiler)
        return added

    def configure_model(self) -> None:
        self._overrides.note("configure_model")
        self._context.configure_model()

    def configure_optimizers(self) -> Optimizer | OptimizerLRSchedulerConfig:
        config = self._context.optimizer
        # Lightning's scaler, where it is on, does not unscale for a fused optimizer before the clipping.
        optimizer = config.build(self, self.learning_rate, fused=scaler_of(self._context.trainer) is None)
        if config.schedule is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": config.schedule(optimizer)}

    def training_step(self, batch: Mapping[str, Any], batch_idx: int = 0) -> Tensor:
        """The batch's mean loss. Any function of it has the right gradient."""
        return self._context.training_loss(batch)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Lightning's own refuses a fused optimizer in mixed precision, and by value fails on a skipped step.
        norm = clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        if norm is not None:
            self.log("grad_norm", norm)

    def validation_step(self, batch: Mapping[str, Any], batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """The batch's mean loss. The metrics are logged once all batches have run."""
        return self._context.validation_loss(batch)

    def test_step(self, batch: Mapping[str, Any], batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """As `validation_step`, with the metrics under `test/`."""
        return self._context.validation_loss(batch)

    @torch.compiler.disable
    def predict_step(self, batch: object, batch_idx: int = 0, dataloader_idx: int = 0) -> str | list[str]:
        """The answer to a prompt, or the answers to a batch of prompts or of tokenized rows."""
        options = self.generation_options
        return predict(self.model, self._context.prompter(raw=options.get("raw")), batch, options)

    # Checkpoints

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """`trust_remote_code`, `allow_pickle` and `rewards` are never read from a checkpoint."""
        if isinstance(checkpoint_path, str | Path) and not str(checkpoint_path).startswith("http"):
            checkpoint_path = checked_file(checkpoint_path)
        careful: dict[str, Any] = {"weights_only": True, "trust_remote_code": False, "allow_pickle": False}
        careful["rewards"] = None  # they name code to import
        return super().load_from_checkpoint(checkpoint_path, *args, **careful | kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """What is trained, and nothing of the base."""
        return checkpoints.without_base(super().state_dict(*args, **kwargs), self, kwargs.get("prefix", ""))

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        """The base's keys may be absent. With `strict`, none of the adapters' may."""
        self._context.load()
        given = {plain_path(key).removeprefix("model."): tensor for key, tensor in state_dict.items()}
        self._context.builder.tokens.follow(self.model, given, strict=strict)
        state, missing = checkpoints.match_keys(state_dict, super().state_dict(), self.state_dict(), strict=strict)
        return super().load_state_dict(state, strict=False, assign=assign)._replace(missing_keys=missing)

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._overrides.note("on_save_checkpoint")
        saving.add_to_checkpoint(self._context, checkpoint)

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._overrides.note("on_load_checkpoint")
        saving.take_from_checkpoint(self._context, checkpoint)
