"""Saving the adapter as a PEFT folder during and after training."""

import math
import operator
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora._export.peft_check import differing_scales, export_problem
from lightning_lora._export.tokenizer_files import tokenizer_files
from lightning_lora._export.writer import Export, exported_step, is_peft_model, non_lora_weights
from lightning_lora._models.nf4.quantize import float_weights
from lightning_lora._models.structure import adapter_layers
from lightning_lora._system.files import AnyPath, check_writable, recover_folder, to_path
from lightning_lora._system.logging import notice
from lightning_lora._system.phases import phase
from lightning_lora.errors import UserError, check_choice, check_number


class AdapterExport(Callback):
    """Writes the adapter, with its tokenizer and chat template, as a folder that stock PEFT loads.

    Args:
        dirpath: The folder. It holds the latest adapter, or with `monitor` the best one.
        monitor: A logged metric, such as val/loss, that is checked after each validation.
        mode: Whether the best value is the min or the max.
        every_n_train_steps: Also keep an adapter every so many steps, in `dirpath/step-N`.
        model_attr: Where a module of your own keeps its model, if that cannot be told.
    """

    def __init__(
        self,
        dirpath: str | Path,
        *,
        monitor: str | None = None,
        mode: str = "min",
        every_n_train_steps: int | None = None,
        model_attr: str | None = None,
    ) -> None:
        check_choice("mode", mode, ("min", "max"))
        if every_n_train_steps is not None:
            check_number("every_n_train_steps", every_n_train_steps, at_least=1, whole=True)
        self.dirpath = to_path(dirpath)
        self.monitor, self.mode, self.model_attr = monitor, mode, model_attr
        self.every_n_train_steps = every_n_train_steps
        self.best_score: float | None = None
        self.best_step: int | None = None
        self._first_step = self._seen_step = self._written_step = -1
        self._tokenizer_files: dict[str, bytes] = {}

    @property
    def state_key(self) -> str:
        return f"AdapterExport({self.monitor}, {self.mode}, {self.every_n_train_steps})"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.is_global_zero:
            check_writable(self.dirpath)
            recover_folder(self.dirpath)
        if stage == "fit" and trainer.global_step == 0:
            self.best_score = self.best_step = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = self._model(pl_module)
        if not is_peft_model(model) and (left := [n for n, p in float_weights(model).items() if p.requires_grad]):
            raise UserError(f"{left[0]} is trained, but an adapter holds only LoRA matrices and would lose it.")
        if is_peft_model(model) and (extra := non_lora_weights(model)):
            notice(
                f"The adapter will hold {extra[0]}, which is no LoRA A or B matrix. vLLM and the GGUF converter may "
                "refuse it, and then need a merged model."
            )
        if not is_peft_model(model):
            self._check_loadable(trainer, pl_module, model)
        self._tokenizer_files = tokenizer_files(_tokenizer_of(trainer, pl_module), getattr(model, "config", None))
        self._written_step = -1

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen_step = self._first_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        stepped, self._seen_step = trainer.global_step != self._seen_step, trainer.global_step
        if stepped and self.every_n_train_steps and trainer.global_step % self.every_n_train_steps == 0:
            latest = [self.dirpath] if self.monitor is None else []
            self._write(trainer, pl_module, self.dirpath / f"step-{trainer.global_step}", *latest)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor is not None and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._keep_if_best(trainer, pl_module, self.monitor)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_trained = trainer.global_step > self._first_step  # a resumed run may only close its last epoch
        if (
            self.monitor is not None
            and has_trained
            and not (trainer.enable_validation and any(trainer.num_val_batches))
        ):
            self._keep_if_best(trainer, pl_module, self.monitor)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run that resumes at its last step never starts training, and must still leave its adapter.
        if self._written_step < 0 and trainer.strategy.broadcast(self.best_score is None):
            self._write(trainer, pl_module, self.dirpath)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.best_score = trainer.strategy.broadcast(self.best_score)  # only rank 0 need see the folder
        if self.monitor is not None and self.best_score is None:
            notice(f"The run gave no finite {self.monitor}, so {self.dirpath} holds the last adapter, not a best one.")
        if self.best_score is None and self._written_step != trainer.global_step:
            self._write(trainer, pl_module, self.dirpath)

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score, "best_step": self.best_step, "dirpath": str(self.dirpath.resolve())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The best score so far counts only while the folder still holds the adapter that had it."""
        step = state_dict["best_step"]
        if step is None or exported_step(self.dirpath) == step:
            self.best_score, self.best_step = state_dict["best_score"], step
        else:
            self.best_score = self.best_step = None
            notice(
                f"{self.dirpath} does not hold the best adapter, from step {step}. "
                "It will hold the best of any further steps, or else the last."
            )

    def _check_loadable(self, trainer: Trainer, module: LightningModule, model: nn.Module) -> None:
        if problem := export_problem(model, *_base_of(module, model)):
            if not (trainer.ckpt_path or module.hparams.get("adapter")):
                raise UserError(f"{problem.cause} {problem.way_out}")
            notice(f"{problem.cause} This run goes on from saved weights, so it keeps them. `merge` needs no PEFT.")
        if differing_scales(model):
            notice(
                "The layers differ in rank or scale. PEFT honours that, but vLLM, SGLang and llama.cpp take one scale "
                "for all layers, and need a merged model."
            )

    def _keep_if_best(self, trainer: Trainer, module: LightningModule, monitor: str) -> None:
        if monitor not in trainer.callback_metrics:
            logged = ", ".join(trainer.callback_metrics) or "nothing"
            raise UserError(f"AdapterExport monitors {monitor!r}, which is not logged. The run logs: {logged}.")
        score, best = trainer.strategy.broadcast((float(trainer.callback_metrics[monitor]), self.best_score))
        if math.isfinite(score) and (best is None or (score < best if self.mode == "min" else score > best)):
            self._write(trainer, module, self.dirpath)
            self.best_score, self.best_step = score, trainer.global_step
        else:
            self.best_score = best

    def _write(self, trainer: Trainer, module: LightningModule, *folders: AnyPath) -> None:
        with phase(trainer, "checkpoint"):
            model, data = self._model(module), getattr(trainer, "datamodule", None)
            ours = hasattr(data, "export_tokenizer")
            export = Export(
                model,
                *_base_of(module, model),
                tokenizer=_tokenizer_of(trainer, module),
                tokenizer_files=self._tokenizer_files,
                step=trainer.global_step,
                data=data.describe() if ours else {},  # type: ignore[union-attr]
            )
            for folder in folders if trainer.is_global_zero else ():
                export.write(folder)
            trainer.strategy.barrier()
        if self.dirpath in folders:
            self._written_step = trainer.global_step

    def _model(self, module: nn.Module) -> nn.Module:
        """The model whose layer paths PEFT will know."""
        try:
            root = operator.attrgetter(self.model_attr)(module) if self.model_attr else module
        except AttributeError as error:
            raise UserError(f"model_attr is {self.model_attr!r}, but {error}.") from error
        found = _adapted_models(root)
        if not found and adapter_layers(root):  # a plain torch model
            found = [root] if self.model_attr else [child for child in root.children() if adapter_layers(child)]
        if len(found) != 1:
            raise UserError(
                f"AdapterExport found {len(found) or 'no'} models with LoRA layers in {type(root).__name__}. "
                "It needs one, from apply_lora or PEFT; name it with model_attr."
            )
        return found[0]


def _base_of(module: nn.Module, model: nn.Module) -> tuple[str | None, str | None]:
    """The name and revision that the export gives as its base."""
    name = getattr(module, "base_path", None) or getattr(model, "name_or_path", None) or None
    return name, getattr(module, "base_revision", None)


def _adapted_models(module: nn.Module) -> list[nn.Module]:
    if is_peft_model(module) or (isinstance(module, PreTrainedModel) and adapter_layers(module)):
        return [module]
    return [model for child in module.children() for model in _adapted_models(child)]


def _tokenizer_of(trainer: Trainer, module: nn.Module) -> PreTrainedTokenizerBase | None:
    data = getattr(trainer, "datamodule", None)
    if data is not None and hasattr(data, "export_tokenizer"):
        return data.export_tokenizer()
    tokenizers = (getattr(owner, "tokenizer", None) for owner in (data, module))
    return next((tokenizer for tokenizer in tokenizers if hasattr(tokenizer, "save_pretrained")), None)
