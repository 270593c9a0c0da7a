"""Runs on the stand-in device, for test_second_device.py: `python -m tests.on_second_device FOLDER`."""

import logging
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
from lightning import Callback

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora._training import engine
from lightning_lora.callbacks import AdapterExport, GracefulCheckpoint, SampleGenerations
from tests import judge, runs, second_device, tiny

STEPS = {
    "llama": ("llama", {}),
    "llama in NF4, checkpointed": ("llama", {"quantize": "nf4", "activation_checkpointing": True}),
    "llama in NF4, offloaded": ("llama", {"quantize": "nf4", "offload_activations": True}),
    "gemma2": ("gemma2", {}),
    "qwen3": ("qwen3", {}),
}
EXTRAS = {
    "experts": ("gpt_oss", {"targets": ["all-linear", "experts"], "quantize": "nf4"}),
    "DoRA and token rows": (
        "qwen2",
        {"dora": True, "train_tokens": [3, 256], "new_tokens": [f"<{n}>" for n in range(13)]},
    ),
}
DROPOUT = {
    "dropout": ("llama", {"dropout": 0.5, "activation_checkpointing": False}),
    "dropout, checkpointed": ("llama", {"dropout": 0.5, "activation_checkpointing": True}),
}
ROWS = tiny.rows(prefix=12)


class Stir(Callback):
    def on_train_start(self, trainer, module):
        self.bytes_before = second_device.bytes_to_host[0]

    def on_fit_start(self, trainer, module):
        judge.stir(module.model)
        self.weights = {name: tensor.cpu() for name, tensor in module.state_dict().items()}


def trainer(*callbacks, **options):
    return runs.trainer(*callbacks, **second_device.trainer_options() | options)


def one_step(folder, name, options):
    torch.manual_seed(0)
    module, stir, watch = LoRAModule(tiny.save_base(folder / name, name), **options), Stir(), runs.Watch()
    trainer(stir, watch).fit(module, runs.loader(tiny.padded(ROWS)))
    return {
        "bytes to the host": second_device.bytes_to_host[0] - stir.bytes_before,
        "weights": stir.weights,
        "gradients": {key: grad.cpu() for key, grad in watch.gradients[0].items()},
        "path": module.execution_path(),
    }


def whole_run(folder):
    """Taught, with dropout, stopped and resumed."""
    base, data = tiny.save_base(folder / "base"), tiny.write_chats(folder / "chats.jsonl", 8)
    for steps, resumed in ((1, None), (2, folder / "last.ckpt")):
        module, stir = LoRAModule(base, teacher=base, hidden_weight=1.0, dropout=0.1, lr=1e-2), Stir()
        callbacks = [
            stir,
            AdapterExport(folder / "adapter"),
            GracefulCheckpoint(folder),
            SampleGenerations(count=1, max_new_tokens=2),
        ]
        rows = InstructionDataModule(data, batch_size=2, val_fraction=0.25)
        trainer(*callbacks, max_steps=steps).fit(module, rows, ckpt_path=resumed)
    found = {"devices": {parameter.device.type for parameter in module.parameters()}}
    found["answer"] = module.generate("Hi", max_new_tokens=3)
    found["logits"] = module.eval()(input_ids=ROWS[0][0][None]).logits.detach().cpu()
    return found | {"devices after cpu()": {parameter.device.type for parameter in module.cpu().parameters()}}


def preferences(folder, make_trainer=trainer):
    """The losses of two epochs."""
    watch = runs.Watch()
    for objective in ("dpo", "kto"):
        torch.manual_seed(0)
        module = LoRAModule(tiny.save_base(folder / "base"), objective=objective, lr=1e-2, dtype="float32")
        make_trainer(watch, max_epochs=2).fit(module, InstructionDataModule(tiny.preferences(4), val_fraction=0))
    return watch.series("train/loss")


def kept_bytes(folder):
    """What a pass saves for its backward pass, by the row's length."""
    module, found = LoRAModule(tiny.save_base(folder / "long"), activation_checkpointing=False), {}
    module.trainer = trainer()
    module.configure_model()
    for length in (600, 1800):
        kept = {}

        def count(tensor, kept=kept):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            loss = module.training_step(tiny.padded(tiny.rows([length])))
        found[length] = sum(kept.values())
        del loss
    return found


def before_sharding(folder):
    """FSDP itself needs a real backend, so this stops at what it is handed."""
    base, found = tiny.save_base(folder / "sharded"), {"broadcast": set()}
    module = LoRAModule(base, quantize="nf4", teacher=base, hidden_weight=1.0)
    module.trainer = trainer()

    def shard(model, device):
        found["handed"] = {parameter.device.type for parameter in model.parameters()}
        found["operations"] = dict(second_device.operations)
        found["path"] = module.execution_path()
        found["weight"] = model.model.layers[0].mlp.up_proj.base_layer.dequantize(torch.float32)
        torch.nn.Module.to(model, device)

    second_device.operations.clear()
    with (
        mock.patch.multiple(engine, shards=lambda _: True, shard_base=shard),
        mock.patch("torch.distributed.broadcast", lambda tensor, src: found["broadcast"].add(tensor.device.type)),
    ):
        module.configure_model()
    return found


def main(folder):
    second_device.install()
    scenarios = {key: lambda f, a=arguments: one_step(f, *a) for key, arguments in (STEPS | EXTRAS | DROPOUT).items()}
    results, notices = {}, []
    logging.getLogger("lightning_lora").addFilter(lambda record: notices.append(record.getMessage()))
    for key, scenario in (
        scenarios | {f.__name__: f for f in (whole_run, preferences, kept_bytes, before_sharding)}
    ).items():
        try:
            results[key] = scenario(folder)
        except Exception:
            results[key] = traceback.format_exc()
    torch.save(results | {"notices": notices}, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
