"""LoRAModule: the Lightning hooks."""

import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning import Callback
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from lightning_lora._adapters.inject import report_untrained_layers
from lightning_lora._forward.batch import Rows
from lightning_lora._models.base import Base
from lightning_lora._models.linear import is_plain_linear
from lightning_lora._models.nf4.quantize import cast_base
from lightning_lora._models.sharding import is_sharded, shard_base
from lightning_lora._objectives.base import Student
from lightning_lora._objectives.cross_entropy import next_token_loss
from lightning_lora._objectives.distillation.config import Teaching
from lightning_lora._objectives.metrics import TokenMetrics
from lightning_lora._system.checkpoint_io import checked_file, use_whole_files
from lightning_lora._system.devices import parse_dtype
from lightning_lora._system.logging import notice
from lightning_lora._system.pace import Pace
from lightning_lora._system.phases import phase
from lightning_lora._training import checkpoint as record
from lightning_lora._training.accumulation import Window, added
from lightning_lora._training.adapted import AdaptedModel
from lightning_lora._training.auto_settings import MEMORY_KEYS, choose_settings, splitter_for
from lightning_lora._training.config import AdapterSettings
from lightning_lora._training.optimizers import OPTIMIZERS, make_optimizer, move_peak, take_new_settings
from lightning_lora._training.rebatch import Batching, rebatch, refuse_other_loader, saved_batching
from lightning_lora._training.resume import Position, Totals
from lightning_lora._training.step import Passes, seeded
from lightning_lora._training.strategies import accept_strategy, shards
from lightning_lora.callbacks import LossScaling, PhaseProfiler
from lightning_lora.errors import check_choice, check_number

__all__ = ["LoRAModule"]


class LoRAModule(AdaptedModel):
    """A causal language model with LoRA adapters, for the stock Trainer.

    Args:
        base: A hub id, a folder, or a loaded transformers model, which is changed in place.
        revision: The hub branch, tag or commit of the base.
        trust_remote_code: Whether the base may run Python code of its own.
        rank: The adapters' rank.
        alpha: The adapters' output is scaled by alpha / rank.
        dropout: Dropout on the adapters' input.
        targets: all-linear, attention, qv, or a list of layer names.
        rslora: Scale by alpha / sqrt(rank) instead.
        rank_pattern: Other ranks for the layers whose path ends in a match of these regular expressions.
        alpha_pattern: The same for alpha.
        quantize: nf4 stores the base's linear layers in 4 bits (QLoRA).
        dtype: The base's dtype: auto, float32, bfloat16 or float16. The adapters are always float32.
        lr: The learning rate; under a schedule, its peak.
        weight_decay: AdamW's weight decay.
        optimizer: adamw, adamw_8bit or paged_adamw_8bit.
        activation_checkpointing: Save memory by running each block twice; auto does so where memory is short.
        micro_batch_tokens: A batch of more tokens runs in several passes, with the same gradient.
        share_prefixes: Compute once what a batch's rows begin with in common, where that is exact.
        adapter: A PEFT folder or hub id to start from. It sets the rank, alpha and targets.
        teacher: A model to distil from: a hub id, a folder, a loaded model or a SafeTensorsTeacher.
        teacher_quantize: nf4 stores the teacher in 4 bits.
        distill_weight: The teacher's share of the loss; the labels have the rest.
        temperature: Softens both distributions before they are compared.
        hidden_weight: The weight of matching the teacher's hidden states.
        attention_weight: The weight of matching the teacher's attention.
        tokenizer: A tokenizer, or its hub id or folder. Default: the base's.
        train_on_bytes: Where there is no tokenizer, train on UTF-8 bytes. This ruins a pretrained model.
        base_path: What checkpoints and exports name as the base. Default: where it was loaded from.
        allow_pickle: Whether to load a base that has only pytorch_model.bin.
    """

    takes_host_batches = True  # InstructionDataModule then leaves its batches there

    def __init__(
        self,
        base: str | Path | PreTrainedModel,
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
        rank: int = 16,
        alpha: float = 32,
        dropout: float = 0.0,
        targets: str | list[str] = "all-linear",
        rslora: bool = False,
        rank_pattern: dict[str, int] | None = None,
        alpha_pattern: dict[str, float] | None = None,
        quantize: str | None = None,
        dtype: str = "auto",
        lr: float = 2e-4,
        weight_decay: float = 0.0,
        optimizer: str = "adamw",
        activation_checkpointing: bool | Literal["auto"] = "auto",
        micro_batch_tokens: int | Literal["auto"] = "auto",
        share_prefixes: bool = True,
        adapter: str | Path | None = None,
        teacher: str | Any = None,
        teacher_quantize: str | None = None,
        distill_weight: float = 0.7,
        temperature: float = 4.0,
        hidden_weight: float = 0.0,
        attention_weight: float = 0.0,
        tokenizer: Any = None,
        train_on_bytes: bool = False,
        base_path: str | None = None,
        allow_pickle: bool = False,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        check_choice("quantize", quantize, (None, "nf4"))
        check_choice("optimizer", optimizer, OPTIMIZERS)
        check_choice("activation_checkpointing", activation_checkpointing, ("auto", True, False))
        check_number("lr", lr, at_least=0)
        check_number("weight_decay", weight_decay, at_least=0)
        if micro_batch_tokens != "auto":
            check_number("micro_batch_tokens", micro_batch_tokens, at_least=1, whole=True)
        settings = AdapterSettings(rank, alpha, rslora, targets, rank_pattern, alpha_pattern, dropout)
        if adapter is not None:
            settings.start_from(adapter)
        teaching = Teaching.of(arguments)
        source = Base(base, revision, trust_remote_code, allow_pickle)
        super().__init__(
            source, settings, quantize, parse_dtype(dtype), tokenizer, int(torch.randint(2**31, (), device="cpu"))
        )
        self.save_hyperparameters({name: record.plain(value) for name, value in arguments.items()})
        self._arguments = dict(self.hparams)  # a subclass may save other hyperparameters over these
        self.train_on_bytes = train_on_bytes
        self.base_path = base_path or self.base_path
        self._lr = float(lr)
        self._memory: dict[str, Any] = {}
        self._teaching = teaching
        self.projection: nn.Parameter | None = None
        if teaching is not None:
            teaching.check(self.tokenizer)
            self.projection = teaching.new_projection(source.config, self._seed)
        self._metrics = TokenMetrics(with_kl=teaching is not None)
        self._position = Position()
        self._pace = Pace()
        self._batching: Batching | None = None
        self._resumed_batching: Batching | None = None
        self._resumed_groups: tuple[list[list[dict[str, Any]]], list[str]] = ([], [])  # and the settings that changed
        self._window: Window | None = None
        self._window_began = time.perf_counter()
        self._totals = Totals()
        self._checked_gradients = False
        self._profiler: PhaseProfiler | None = None
        if source.given is not None:
            self._load(source.given.device)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Leave to run code or open pickles comes from the caller each time, never from a file."""
        if isinstance(checkpoint_path, str | Path) and not str(checkpoint_path).startswith("http"):
            checkpoint_path = checked_file(checkpoint_path)
        careful: dict[str, Any] = {"weights_only": True, "trust_remote_code": False, "allow_pickle": False}
        return super().load_from_checkpoint(checkpoint_path, *args, **careful | kwargs)

    @property
    def learning_rate(self) -> float:
        """Under a schedule, the peak. The rate of each step is logged as `lr`."""
        return self._lr

    def set_learning_rate(self, lr: float) -> None:
        """Before or during a run. It lasts, through a schedule and through a resume."""
        check_number("lr", lr, at_least=0)
        old, self._lr = self._lr, float(lr)
        for optimizer in self._attached.optimizers if self._attached else []:
            move_peak(optimizer.param_groups, old, self._lr)

    @property
    def tokens_trained(self) -> int:
        """The tokens of all rows trained on, over all ranks and since the run began."""
        return self._totals.tokens

    @property
    def tokens_per_second(self) -> float:
        """The run's mean, validation aside."""
        return self._totals.tokens / self._totals.seconds if self._totals.seconds else 0.0

    @property
    def memory_settings(self) -> dict[str, Any]:
        """`activation_checkpointing` and `micro_batch_tokens` as they are used. Loads the weights."""
        if not self._memory:  # a resumed run keeps its first choice, and with it the order of its sums
            self._load_models()
            self._memory = choose_settings(self)
        return self._memory | {name: self._arguments[name] for name in MEMORY_KEYS if self._arguments[name] != "auto"}

    def enable_profiler(self, report_interval: int = 50) -> PhaseProfiler:
        """Profile the next `fit`. Returns the profiler, for its `report()` and `phase()`."""
        self._profiler = PhaseProfiler(report_interval=report_interval)
        return self._profiler

    def configure_callbacks(self) -> list[Callback]:
        # Lightning would drop the user's own callback for one of the same type.
        present = self.trainer.callbacks  # type: ignore[attr-defined]
        added: list[Callback] = [] if any(isinstance(c, LossScaling) for c in present) else [LossScaling()]
        return added + ([self._profiler] if self._profiler and self._profiler not in present else [])

    def setup(self, stage: str) -> None:
        accept_strategy(self.trainer.strategy)
        use_whole_files(self.trainer)
        self.summary()  # fails on a wrong precision or target, before any weights load
        self._seed = self.trainer.strategy.broadcast(self._seed)
        if stage == "fit" and self.trainer.global_step == 0:
            self._position, self._pace, self._totals = Position(), Pace(), Totals()
        if stage == "fit":
            self._batching, self._resumed_batching = Batching.of(self.trainer), None

    def configure_model(self) -> None:
        device = self._planned_device
        shard = self._attached is not None and shards(self.trainer.strategy)
        if not self._is_loaded:
            self._load(device, on_host=shard)
        if is_sharded(self.model):
            return
        cast_base(self.model, self._planned_dtype)
        if shard:
            shard_base(self.model, device)
            self.to(device)  # the projection is no part of the model
            for parameter in self._trained:
                torch.distributed.broadcast(parameter.data, src=0)

    def configure_optimizers(self) -> Optimizer:
        scaler = getattr(self.trainer.precision_plugin, "scaler", None) if self._attached else None
        name, decay = self._arguments["optimizer"], self._arguments["weight_decay"]
        # Lightning's scaler, where it is on, does not unscale for a fused optimizer before the clipping.
        return make_optimizer(name, self._trained, self._lr, decay, fused=scaler is None)

    def on_fit_start(self) -> None:
        self.train()  # Lightning does not, and from_pretrained leaves a model in eval mode
        if self._runner.head and not is_plain_linear(self._runner.head.layer):
            self._runner.head = None  # the caller has unfrozen it
        self._load_models()
        self._memory = self.trainer.strategy.broadcast(self._memory or self.memory_settings)  # one choice for all ranks
        (saved, changed), self._resumed_groups = self._resumed_groups, ([], [])
        for groups, optimizer in zip(saved, self.trainer.optimizers, strict=False):  # Lightning loads them next
            take_new_settings(groups, optimizer.param_groups, changed)

    def on_train_start(self) -> None:
        if self._batching is not None:
            self._batching.batches = self.trainer.num_training_batches
            refuse_other_loader(self._resumed_batching, self._batching, self._position)
        self._window, self._window_began = None, time.perf_counter()
        self._checked_gradients = False

    def training_step(self, batch: Mapping[str, Any], batch_idx: int = 0) -> Tensor:
        """Returns the batch's mean loss."""
        passes, trainer = self._passes(), self._attached
        rows = self._rows(batch)
        *early, last = passes.plan(rows)
        if trainer is None or not trainer.training:
            return torch.stack([passes.score(part)["loss"] for part in (*early, last)]).sum() / max(1, rows.supervised)
        if self._window is None:
            trainer.optimizers[0].zero_grad()
            self._window = Window(rows.supervised, trainer.accumulate_grad_batches)
        window = self._window
        totals: dict[str, Tensor] = {}
        with seeded(self.device, self._seed, self.current_epoch, batch_idx, self.global_rank):
            for part in early:
                totals = added(totals, sums := passes.score(part))
                with phase(trainer, "backward"):
                    trainer.strategy.backward(sums["loss"] / (window.unit * window.batches), trainer.optimizers[0])
            totals = added(totals, sums := passes.score(last))
        window.add(totals, rows.supervised, rows.tokens)
        # The value is the mean; the gradient is that of this pass's share of the window.
        return totals["loss"] / max(1, rows.supervised) + (sums["loss"] - sums["loss"].detach()) / window.unit

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        # Lightning calls this after training_step, when a batch's early passes have left their gradients already.
        if self._window is None:
            optimizer.zero_grad()

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        def last_batch_and_mean() -> Any:
            strategy = self.trainer.strategy
            # The window sums the gradients over the ranks itself.
            with strategy.block_backward_sync() if isinstance(strategy, ParallelStrategy) else nullcontext():
                loss = optimizer_closure() if optimizer_closure else None
            if self._window is not None and self._window.supervised and not self._checked_gradients:
                self._checked_gradients = True
                report_untrained_layers(self.model)
            if self._window is not None:
                with phase(self.trainer, "sync" if self.trainer.world_size > 1 else "unscale_clip"):
                    self._window.close(self._trained, self.trainer.world_size)
            return loss

        optimizer.step(closure=last_batch_and_mean)
        self._position = Position.after(self.trainer, batch_idx)
        window, self._window = self._window, None
        began, self._window_began = self._window_began, time.perf_counter()
        self.log("lr", optimizer.param_groups[0]["lr"])
        self._totals.tokens += window.tokens if window else 0
        self._totals.seconds += self._window_began - began
        if window is not None and window.supervised:
            for name, total in window.sums.items():
                self.log(f"train/{name}", total / window.supervised, prog_bar=name == "loss")
            self.log("tokens_per_second", window.tokens / (self._window_began - began), prog_bar=True)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Lightning's own refuses a fused optimizer in mixed precision, and by value fails on a skipped step.
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if not parameters:
            return
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters])
        self.log("grad_norm", norm)
        if gradient_clip_val and gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(parameters, gradient_clip_val)
        elif gradient_clip_val:
            torch.nn.utils.clip_grads_with_norm_(parameters, gradient_clip_val, norm)

    def on_validation_epoch_start(self) -> None:
        self._metrics.reset()
        self._validation_began = time.perf_counter()

    def validation_step(self, batch: Mapping[str, Any], batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        passes = self._passes()
        for part in passes.plan(self._rows(batch)):
            self._metrics.update(passes.score(part), sum(len(row.scored) for row in part))

    def on_validation_epoch_end(self) -> None:
        metrics = self._metrics.compute()
        self.log_dict({f"val/{name}": value for name, value in metrics.items()}, sync_dist=True)
        self._window_began += time.perf_counter() - self._validation_began
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._position.validation_due = False
            self._totals.add_validation(float(metrics["loss"]))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[record.KEY] = record.plain(self._record())
        saved = checkpoint.setdefault(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        pinned = {"revision": self.base_revision, "base_path": self.base_path, "trust_remote_code": False}
        pinned |= {"allow_pickle": False, "base": self._base.reloadable, **self._adapter.arguments(self._sizes)}
        if self._teaching is not None:
            pinned |= self._teaching.arguments()
        saved.update({name: value for name, value in pinned.items() if name in saved})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        resuming = self._attached is not None and self.trainer.state.fn == "fit"
        if resuming:
            self._load_models()  # to know the teacher by its weights
        else:  # the projection matters only to training
            saved_projection = checkpoint["state_dict"].pop("projection", self.projection)
            if self.projection is not None:
                checkpoint["state_dict"]["projection"] = saved_projection
        saved = record.read_record(checkpoint)
        self._take_layers_of(saved["layers"])
        now = self._record()
        record.refuse_mismatch(saved, now, resuming=resuming)
        changed = [name for name in ("lr", "weight_decay", "dropout", "dtype") if saved[name] != now[name]]
        self._lr = self._lr if "lr" in changed else saved["peak_lr"]
        if not resuming:
            return
        for name in changed:
            notice(f"The run goes on with {name} {now[name]}; the checkpoint had {saved[name]}.")
        self._resumed_groups = [state["param_groups"] for state in checkpoint.get("optimizer_states", [])], changed
        self._seed = saved["seed"]
        self._memory = saved["memory"] if saved.get("hardware", now["hardware"]) == now["hardware"] else {}
        self._totals = Totals(**{field.name: saved[field.name] for field in fields(Totals)})
        self._position, self._pace = Position(**saved["position"]), Pace(**saved.get("pace", {}))
        if self._batching is not None:
            self._resumed_batching = before = saved_batching(checkpoint, saved, self._batching)
            place = rebatch(checkpoint, self.trainer, before, self._batching, self._position, self._pace)
            self._position, self._pace = place
        self._position.restore(checkpoint, self.trainer)

    def _record(self) -> dict[str, Any]:
        summary = self.summary()
        return {
            "format_version": record.FORMAT_VERSION,
            **{name: summary[name] for name in ("base", "rank", "alpha", "dtype")},
            **{name: self._arguments[name] for name in ("lr", "weight_decay", "dropout", "optimizer")},
            "revision": self.base_revision,
            **self._identity,
            "quantize": "nf4" if self._is_nf4 else None,
            "rslora": self._adapter.rslora,
            "layers": {path: list(size) for path, size in self._sizes.items()},
            "teacher": self._teaching and self._teaching.record(),
            "peak_lr": self._lr,
            "seed": self._seed,
            "memory": self._memory,
            "hardware": self.gpu_name or self._planned_device.type,
            "position": asdict(self._position),
            "pace": asdict(self._pace),
            "batching": self._batching and asdict(self._batching),
            **asdict(self._totals),
        }

    def _load_models(self) -> None:
        self.model  # noqa: B018  # loads it
        if self._teaching is not None:
            self._teaching.load(self._runner, self._planned_device, self._planned_dtype)

    def _rows(self, batch: Mapping[str, Any]) -> Rows:
        rows = Rows(batch)
        if self._teaching is not None:
            self._teaching.refuse_unreadable(rows)
        return rows

    def _passes(self) -> Passes:
        self._load_models()
        runner, teaching, memory = self._runner, self._teaching, self.memory_settings
        runner.checkpointing = memory["activation_checkpointing"]
        share = runner.layout == "packed" and not (self._stochastic and self.training)  # or rows would share dropout
        splitter = splitter_for(self, memory["micro_batch_tokens"], share)
        splitter = replace(splitter, layout=runner.layout, alone_above=runner.alone_above)
        splitter = splitter if teaching is None else teaching.narrow(splitter)
        objective = next_token_loss if teaching is None else teaching.objective(self.projection)
        return Passes(Student(self.model, runner, self.device, splitter.share, self._attached), splitter, objective)
