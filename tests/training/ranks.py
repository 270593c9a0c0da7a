"""Runs that the test makes on one rank, and that this script makes on two."""

import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from lightning import Callback
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader
from torchmetrics.text import WordErrorRate

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora.callbacks import (
    AdapterExport,
    GracefulCheckpoint,
    LossScaling,
    PhaseProfiler,
    TaskMetrics,
    WarmupCosine,
)
from lightning_lora.errors import UserError
from tests import runs, tiny
from tests.rewards.ranks import on_two_ranks


class Weighted(LoRAModule):
    def compute_loss(self, scores):
        return {"loss": -scores.log_probs * (1 + scores.targets % 3), "likelihood": scores.log_probs.exp()}

    def training_step(self, batch, batch_idx):
        return 0.25 * super().training_step(batch, batch_idx)


MODELS = {
    "plain": {},
    "nf4": {"quantize": "nf4", "activation_checkpointing": True, "micro_batch_tokens": 60},
    "nf4-bf16": {"quantize": "nf4", "dtype": "bfloat16", "micro_batch_tokens": 1},
    "taught": {"teacher": tiny.model(seed=3), "hidden_weight": 1.0, "attention_weight": 1.0},
    "dora": {"dora": True, "quantize": "nf4", "new_tokens": ["Count"], "train_tokens": ["<|end|>"]},
    "experts": {
        "base": "experts",
        "targets": ["qv", "experts"],
        "quantize": "nf4",
        "new_tokens": [f"{n}." for n in range(13)],
    },
    "dpo": {"objective": "dpo", "quantize": "nf4", "micro_batch_tokens": 1},
    "kto": {"objective": "kto", "sft_weight": 1.0, "micro_batch_tokens": 40},
    "extended": {"kind": Weighted, "modules_to_save": ["input_layernorm"], "micro_batch_tokens": 1},
}
STRATEGIES = {
    "ddp": lambda: "ddp",
    "fsdp2": lambda: "fsdp2",
    "stock": lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
}


class OnLastRank(Callback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_after_backward(self, trainer, module):
        if trainer.global_step == self.step and trainer.global_rank == trainer.world_size - 1:
            self.act(module)


def overflow(module):
    next(p for p in module.parameters() if p.requires_grad).grad.view(-1)[0] = torch.inf


def fit(folder, name, model, *callbacks, strategy=None, ckpt_path=None):
    """13 rows in batches of 4: in the last, one rank of two has no row. 5 rows to validate."""
    torch.manual_seed(0)
    devices, model = 2 if strategy else 1, dict(model)
    module, watch, scaling = (
        model.pop("kind", LoRAModule)(folder / model.pop("base", "base"), **{"lr": 1e-3, "dtype": "float32"} | model),
        runs.Watch(),
        LossScaling(8),
    )
    train, val = folder / "train.jsonl", folder / "val.jsonl"
    if "objective" in model:
        train, val = tiny.preferences(13), tiny.preferences(18)[13:]
    if name.endswith("images"):
        train = val = folder / "images.jsonl"
    if model.get("objective") == "kto":
        train = [{"prompt": row["prompt"], "output": row["chosen"], "label": len(row["rejected"]) > 5} for row in train]
    data = InstructionDataModule(train, val=val, batch_size=4 // devices)
    ours = [watch, scaling, WarmupCosine(1), AdapterExport(folder / name), PhaseProfiler(), OnLastRank(2, overflow)]
    options = {"devices": 2, "strategy": STRATEGIES[strategy]()} if strategy else {}
    trainer = runs.trainer(*ours, *callbacks, max_epochs=3, accumulate_grad_batches=3, gradient_clip_val=1.0, **options)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    mlp = module.model.get_decoder().layers[0].mlp
    weight = mlp.experts.down_proj.base_layer.weight if hasattr(mlp, "experts") else mlp.up_proj.weight
    return {
        "weights": runs.weights(module),
        "gradients": watch.gradients,
        "losses": watch.series("train/loss") + [loss for _, loss in watch.validations],
        "scaling": (scaling.skipped_steps, scaling.scale),
        "rates": watch.rates,
        "tokens": module.tokens_trained,
        "held_bytes": (weight.to_local() if hasattr(weight, "to_local") else weight).nbytes,
    }


def stop_and_resume(folder, strategy, model=MODELS["nf4"] | {"dropout": 0.1}, name=None):
    saves = folder / f"{name or strategy}-saves"
    found = {"unbroken": fit(folder, "scratch", model, strategy=strategy)}
    try:
        stop = OnLastRank(2, lambda _: signal.raise_signal(signal.SIGTERM))
        fit(folder, "scratch", model, GracefulCheckpoint(saves), stop, strategy=strategy)
    except SystemExit as stopped:
        found["status"] = stopped.code
    return found | {"resumed": fit(folder, "scratch", model, strategy=strategy, ckpt_path=saves / "last.ckpt")}


def score(folder, **options):
    """Five prompts in three batches, which two ranks cannot share evenly."""

    def code(answer, reference):
        return sum(answer.encode())

    task = TaskMetrics(["bleu", code, WordErrorRate()], max_new_tokens=3, batch_size=2)
    data = InstructionDataModule(folder / "train.jsonl", val=folder / "val.jsonl")
    trainer = runs.trainer(task, max_steps=1, limit_train_batches=1, **options)
    trainer.fit(LoRAModule(folder / "base", dtype="float32", lr=0), data)
    return task.history, {name: float(value) for name, value in trainer.callback_metrics.items() if "val/code" in name}


def predict(folder, **options):
    """Five prompts, which two ranks cannot share evenly."""
    module = LoRAModule(folder / "base", dtype="float32")
    module.generation_options = {"max_new_tokens": 3}
    prompts = [f"Count to {count}." * (count + 1) for count in range(5)]
    loaders = [DataLoader(prompts, batch_size=2), DataLoader(prompts, batch_size=None), prompts]
    data = InstructionDataModule(test=folder / "val.jsonl", batch_size=2)
    trainer = runs.trainer(**options)
    return [trainer.predict(module, loaders), trainer.predict(module, data), trainer.test(module, data, verbose=False)]


def validate_and_fit(folder):
    """Lightning validates in inference mode, unless the backend is gloo."""
    module, data = LoRAModule(folder / "base", dtype="float32"), InstructionDataModule(folder / "train.jsonl")
    trainer = runs.trainer(devices=2, strategy="fsdp2", max_steps=1, num_sanity_val_steps=0)
    with mock.patch("lightning.pytorch.loops.utilities.dist", SimpleNamespace(get_backend=lambda: "nccl")):
        trainer.validate(module, data, verbose=False)
        trainer.fit(module, data)
    return trainer.global_step


def copy_as_cuda_does(targets, sources, *_, **__):
    """Its batched copy takes 16-bit floats through fp32, so that every NaN comes out with the same bits."""
    for target, source in zip(targets, sources, strict=True):
        is_half = source.dtype in (torch.float16, torch.bfloat16)
        target.copy_(source.masked_fill(source.isnan(), torch.nan) if is_half else source)


def main(folder):
    torch._foreach_copy_ = copy_as_cuda_does
    results = {}
    for strategy in ("ddp", "fsdp2"):
        for name, model in MODELS.items():
            results[strategy, name] = fit(folder, f"{strategy}-{name}", model, strategy=strategy)
    results["resume", "ddp"], results["resume", "stock"] = (stop_and_resume(folder, s) for s in ("ddp", "stock"))
    results["resume", "fsdp2"] = stop_and_resume(folder, "fsdp2", MODELS["experts"])
    results["resume", "dpo"] = stop_and_resume(folder, "fsdp2", MODELS["dpo"], "dpo")
    results["images"] = fit(folder, "images", {"base": "seeing"}, strategy="ddp")
    results["scores"] = [score(folder, devices=2, strategy=strategy) for strategy in ("ddp", "fsdp2")]
    results["grpo"] = on_two_ranks(folder)
    results["validate and fit"] = validate_and_fit(folder)
    results["predict"] = predict(folder, devices=2, strategy="ddp")
    try:
        runs.trainer(devices=2, strategy=ModelParallelStrategy()).fit(LoRAModule(folder / "absent"), runs.loader({}))
    except UserError as error:
        results["tensor parallel"] = str(error)
    torch.save(results, folder / f"rank{os.environ['LOCAL_RANK']}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
