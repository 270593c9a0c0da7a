"""Saving the adapter as a PEFT folder during and after training."""

import math
import operator
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora._adapters.parts import lora_state_dict
from lightning_lora._context import ModuleWithContext, context_of
from lightning_lora._evaluation.names import choice_for_logged
from lightning_lora._export.ownership import Writer
from lightning_lora._export.peft_check import check_exportable
from lightning_lora._export.tokenizer_files import tokenizer_files
from lightning_lora._export.writer import Export, exported_step, is_peft_model, non_lora_weights, optimizer_settings
from lightning_lora._models.base import weights_on_disk
from lightning_lora._models.structure import adapter_layers
from lightning_lora._stored.adapter_record import AdapterRecord, Validation
from lightning_lora._stored.run_record import DataRecords, History
from lightning_lora._system.activity import activity
from lightning_lora._system.files import AnyPath, check_writable, recover_folder, to_path
from lightning_lora._system.lightning_internals import callbacks_of, datamodule_of, phase
from lightning_lora._system.logging import notice
from lightning_lora._system.types import Checkpoint
from lightning_lora.callbacks._prompting import data_records
from lightning_lora.callbacks._task_metrics import latest_validation
from lightning_lora.data import InstructionDataModule
from lightning_lora.errors import UserError, check_choice, check_number

_RISING = re.compile(
    r"(val|test)/(accuracy|rewards?)(/.+)?|train/reward|tokens_per_second"
)  # of the metrics that LoRAModule logs


class AdapterExport(Callback):
    """Writes the adapter, its tokenizer and its chat template as a folder that PEFT loads.

    It refuses a folder with another program's adapter of another base or other data. One from an earlier fit, as
    when a notebook's cell is run again, is kept in a folder beside it.

    Args:
        dirpath: The folder.
        monitor: Keep the adapter that is best by this logged metric, such as val/loss.
        mode: Whether the best value is the min or the max. Default: max for accuracies, task metrics and speed.
        every_n_train_steps: Also keep an adapter every this many steps, in `dirpath/step-N`.
        model_attr: The attribute that holds your own module's model, if there are several.
    """

    def __init__(
        self,
        dirpath: str | Path,
        *,
        monitor: str | None = None,
        mode: str | None = None,
        every_n_train_steps: int | None = None,
        model_attr: str | None = None,
    ) -> None:
        should_rise = bool(_RISING.fullmatch(monitor or "") or choice_for_logged(monitor))
        self.has_given_mode = mode is not None
        mode = ("max" if should_rise else "min") if mode is None else mode
        check_choice("mode", mode, ("min", "max"))
        if should_rise and mode == "min":
            notice(f"AdapterExport keeps the adapter with the lowest {monitor}. For the highest, set its mode to max.")
        if every_n_train_steps is not None:
            check_number("every_n_train_steps", every_n_train_steps, at_least=1, whole=True)
        self.dirpath = to_path(dirpath)
        self.monitor, self.mode, self.model_attr = monitor, mode, model_attr
        self.every_n_train_steps = every_n_train_steps
        self.best_score: float | None = None
        self.best_step: int | None = None
        self._first_step = self._last_step = self._written_step = -1
        self._tokenizer_files: dict[str, bytes] = {}
        self._validation: Validation | None = None  # for the model card
        self._history = History()  # the module's, if it is a LoRAModule
        self._has_made_room = False  # and the earlier adapter is still there, as only that of a step was written

    @property
    def state_key(self) -> str:
        return f"AdapterExport({self.monitor}, {self.mode}, {self.every_n_train_steps})"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.is_global_zero:
            check_writable(self.dirpath)
            recover_folder(self.dirpath)
        if stage == "fit" and trainer.global_step == 0:
            self.best_score = self.best_step = None
            self._validation = None
            self._history = History()
            self._history.begin_fit(trainer)

    @activity("Checking that PEFT will load the adapter and its tokenizer")
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = _find_model(pl_module, self.model_attr)
        if isinstance(pl_module, ModuleWithContext):
            self._history = context_of(pl_module).history
        self._claim(trainer, model)
        self._has_made_room = False
        if not is_peft_model(model):
            is_trained = bool(trainer.ckpt_path or pl_module.hparams.get("adapter"))
            check_exportable(model, *_base_of(pl_module, model), is_trained=is_trained)
        elif extra := non_lora_weights(model):
            notice(f"The adapter will hold {extra[0]}, which is no LoRA matrix. vLLM and GGUF may need a merged model.")
        if outside := _trained_outside(pl_module, model):
            notice(f"{outside[0]} is trained, but is no part of the exported model. Only checkpoints will hold it.")
        self._tokenizer_files = tokenizer_files(_tokenizer_of(trainer, pl_module), getattr(model, "config", None))
        self._written_step = -1
        self._history.base_weights = self._history.base_weights or weights_on_disk(*_base_of(pl_module, model))

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        self._last_step = self._first_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        step = trainer.global_step
        if step != self._last_step and self.every_n_train_steps and step % self.every_n_train_steps == 0:
            latest = [self.dirpath] if self.monitor is None else []
            self._write(trainer, self.dirpath / f"step-{step}", *latest)
        self._last_step = step

    def on_validation_end(self, trainer: Trainer, *_: object) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validation = latest_validation(trainer)
            if self.monitor is None:  # the last step's card should have its results, so it is written again
                self._written_step = -1
            self._write_if_best(trainer)

    def on_train_epoch_end(self, trainer: Trainer, *_: object) -> None:
        has_trained = trainer.global_step > self._first_step  # a resumed run may only close its last epoch
        validates = trainer.enable_validation and any(trainer.num_val_batches)
        if has_trained and not validates:
            self._write_if_best(trainer)

    def on_train_end(self, trainer: Trainer, *_: object) -> None:
        self.best_score = trainer.strategy.broadcast(self.best_score)  # other ranks may not see the folder
        if self.monitor is not None and self.best_score is None:
            notice(f"The run gave no finite {self.monitor}, so {self.dirpath} holds the last adapter, not a best one.")
        if self.best_score is None and self._written_step != trainer.global_step:
            self._write(trainer, self.dirpath)

    def on_fit_end(self, trainer: Trainer, *_: object) -> None:
        # A run that resumes at its last step never starts training.
        if self._written_step < 0 and trainer.strategy.broadcast(self.best_score is None):
            self._write(trainer, self.dirpath)

    def state_dict(self) -> Checkpoint:
        best = {"best_score": self.best_score, "best_step": self.best_step}
        return best | {"dirpath": str(self.dirpath.resolve()), "writer": self._history.writer}

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        """The best score counts only while the folder still holds its adapter."""
        self._history.writer = state_dict.get("writer")
        step = state_dict["best_step"]
        if step is None or exported_step(self.dirpath) == step:
            self.best_score, self.best_step = state_dict["best_score"], step
        else:
            self.best_score = self.best_step = None
            notice(
                f"{self.dirpath} does not hold the best adapter, from step {step}. "
                "It will hold the best of any further steps, or else the last."
            )

    def _write_if_best(self, trainer: Trainer) -> None:
        if self.monitor is None:
            return
        logged = trainer.callback_metrics
        if self.monitor not in logged:
            names = ", ".join(logged) or "nothing"
            raise UserError(f"AdapterExport monitors {self.monitor!r}, which is not logged. The run logs: {names}.")
        score, self.best_score = trainer.strategy.broadcast((float(logged[self.monitor]), self.best_score))
        is_better = operator.lt if self.mode == "min" else operator.gt
        if math.isfinite(score) and (self.best_score is None or is_better(score, self.best_score)):
            self._write(trainer, self.dirpath)
            self.best_score, self.best_step = score, trainer.global_step

    def _is_own(self, folder: AnyPath) -> bool:
        """For a subclass that knows."""
        return False

    def _writer(self, trainer: Trainer, model: nn.Module, records: DataRecords) -> Writer:
        return Writer(self._history.writer, _base_of(trainer.lightning_module, model)[0], records.summary)

    def _claim(self, trainer: Trainer, model: nn.Module) -> None:
        refusal = None
        try:
            if trainer.is_global_zero and not self._is_own(self.dirpath):
                self._writer(trainer, model, data_records(trainer)).check(self.dirpath)
        except UserError as error:
            refusal = str(error)
        if refusal := trainer.strategy.broadcast(refusal):
            raise UserError(refusal)

    def _write(self, trainer: Trainer, *folders: AnyPath) -> None:
        with phase(trainer, "checkpoint"), _averaged_weights(trainer):
            module, records = trainer.lightning_module, data_records(trainer)
            model = _find_model(module, self.model_attr)
            own_training = replace(optimizer_settings(trainer.optimizers), validation=self._validation)
            known = AdapterRecord(
                step=trainer.global_step,
                base_weights=self._history.base_weights,
                prompt=records.prompt,
                data=records.summary,
                training=context_of(module).training_record() or own_training,
                writer=self._history.writer,
            )
            tokenizer = _tokenizer_of(trainer, module)
            export = Export(model, *_base_of(module, model), tokenizer, self._tokenizer_files, known, records.run)
            if trainer.is_global_zero and not (self._is_own(folders[0]) or self._has_made_room):
                self._writer(trainer, model, records).make_room(self.dirpath)
            self._has_made_room = self.dirpath not in folders and not self._is_own(folders[0])
            for folder in folders if trainer.is_global_zero else ():
                export.write(folder)
            trainer.strategy.barrier()
        if self.dirpath in folders:
            self._written_step = trainer.global_step


@contextmanager
def _averaged_weights(trainer: Trainer) -> Iterator[None]:
    """Under weight averaging, those are what is validated and kept. These two hooks swap them in and out."""
    with ExitStack() as stack:
        for averaging in callbacks_of(trainer, WeightAveraging):
            WeightAveraging.on_validation_epoch_start(averaging, trainer, trainer.lightning_module)
            stack.callback(WeightAveraging.on_validation_epoch_end, averaging, trainer, trainer.lightning_module)
        yield


def _trained_outside(module: LightningModule, model: nn.Module) -> list[str]:
    exported = set(model.parameters())
    trained = (name for name, p in module.named_parameters() if p.requires_grad and p not in exported)
    return [name for name in trained if name not in context_of(module).training_only_parameters()]


def _find_model(module: nn.Module, attribute: str | None) -> nn.Module:
    """The model from which PEFT's layer paths start."""
    try:
        root = operator.attrgetter(attribute)(module) if attribute else module
    except AttributeError as error:
        raise UserError(f"model_attr is {attribute!r}, but {error}.") from error
    models: list[nn.Module] = []
    for owner in [root] if attribute else root.children():
        inner = _adapted_models(owner)
        has_own_layers = sum(len(lora_state_dict(model)) for model in inner) < len(lora_state_dict(owner))
        models += [owner] if inner and has_own_layers else inner  # as where a plain torch model wraps a backbone
    if not models and adapter_layers(root):  # a plain torch model
        models = [root] if attribute else [child for child in root.children() if adapter_layers(child)]
    if len(models) != 1:
        raise UserError(
            f"AdapterExport found {len(models) or 'no'} models with LoRA layers in {type(root).__name__}. "
            "It needs one, from apply_lora or PEFT; name it with model_attr."
        )
    return models[0]


def _base_of(module: LightningModule, model: nn.Module) -> tuple[str | None, str | None]:
    """The base's name and revision."""
    name, revision = context_of(module).named_base
    return name or getattr(model, "name_or_path", None) or None, revision


def _adapted_models(module: nn.Module) -> list[nn.Module]:
    if is_peft_model(module) or (isinstance(module, PreTrainedModel) and adapter_layers(module)):
        return [module]
    return [model for child in module.children() for model in _adapted_models(child)]


def _tokenizer_of(trainer: Trainer, module: nn.Module) -> PreTrainedTokenizerBase | None:
    if isinstance(data := datamodule_of(trainer), InstructionDataModule):
        return data.export_tokenizer()
    tokenizers = (getattr(owner, "tokenizer", None) for owner in (data, module))
    return next((tokenizer for tokenizer in tokenizers if hasattr(tokenizer, "save_pretrained")), None)
