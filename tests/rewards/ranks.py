"""GRPO on two ranks, for the script that tests/training/test_many_devices.py starts."""

import os

import torch

from lightning_lora.callbacks import GracefulCheckpoint
from lightning_lora.errors import UserError
from tests import runs
from tests.rewards import common


def fit(folder, ranks, *callbacks, breaks=False, strategy="ddp", ckpt_path=None):
    """5 prompts in batches of 2: in the last, one rank of two has none. The first is an equal group."""

    def score(completion_ids, weight_, trainer_state, log_metric):
        if os.environ.get("LOCAL_RANK") == "1":
            log_metric("of_one_rank", 1)
            if breaks and trainer_state.global_step == 1:
                raise KeyError("broken")
        return common.spread(completion_ids, weight_)

    trainer = {"devices": ranks, "strategy": strategy if ranks > 1 else "auto"}
    options = {"batch_size": 2 // ranks, "trainer": trainer, "rewards": score, "ckpt_path": ckpt_path}
    module, watch = common.fit(folder / "stopping", common.prompts(5), *callbacks, **options)
    return {"weights": runs.weights(module), "gradients": watch.gradients, "rewards": watch.series("train/reward")}


def on_two_ranks(folder):
    found = {"unbroken": fit(folder, 2)}
    failing = {"failure": {"breaks": True}, "sharded": {"strategy": "fsdp2"}}
    for name, options in failing.items():
        try:
            fit(folder, 2, GracefulCheckpoint(folder / "grpo-saves"), **options)
        except UserError as error:
            found[name] = str(error)
    saved = folder / "grpo-saves" / "last.ckpt"
    return found | {"saved_step": torch.load(saved)["global_step"], "resumed": fit(folder, 2, ckpt_path=saved)}
