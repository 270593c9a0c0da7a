"""One tool's GRPO steps, in a process of its own. It is given a Job as JSON, and writes a Measurement."""

import json
import sys
import tempfile
import time
import zlib
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_lora._system.devices import peak_memory

SAMPLES = 8
UNTIMED_STEPS = 1
_LR = 1e-5


@dataclass(frozen=True)
class Job:
    model: str
    questions: list[str]  # for all steps
    prompts: int  # in a step
    equal_groups: int  # of those
    new_tokens: int
    device: str
    dtype: str
    trl: dict[str, Any] | None  # None for ours. `micro_batch`, and any field of GRPOConfig
    result_file: str

    @property
    def rows(self) -> list[dict[str, object]]:
        return [{"prompt": [{"role": "user", "content": question}]} for question in self.questions]


@dataclass(frozen=True)
class Measurement:
    step_seconds: list[float]
    cpu_seconds: float  # of the mean timed step
    answer_tokens: float  # the same
    peak_memory_bytes: int


class Meter:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._ends: list[tuple[float, float]] = []
        self._tokens = 0
        register_optimizer_step_post_hook(self._step_ended)

    def reward(self, completion_ids: list[list[int]], **_: object) -> list[float]:
        """It differs between any two answers, but for those of the first `equal_groups` prompts."""
        if len(self._ends) >= UNTIMED_STEPS:
            self._tokens += sum(map(len, completion_ids))
        rewards = [zlib.crc32(repr((index, ids)).encode()) / 2**32 for index, ids in enumerate(completion_ids)]
        return [0.0 if index < self._job.equal_groups * SAMPLES else reward for index, reward in enumerate(rewards)]

    def _step_ended(self, *_: object) -> None:
        if self._job.device != "cpu":
            torch.accelerator.synchronize()
        self._ends.append((time.perf_counter(), time.process_time()))

    def result(self) -> Measurement:
        walls, cpus = zip(*self._ends[UNTIMED_STEPS - 1 :], strict=True)
        seconds = [end - start for start, end in pairwise(walls)]
        peak = peak_memory(torch.device(self._job.device))
        return Measurement(seconds, (cpus[-1] - cpus[0]) / len(seconds), self._tokens / len(seconds), peak)


def train_ours(job: Job, meter: Meter) -> None:
    """With its defaults."""
    from lightning import Trainer

    from lightning_lora import InstructionDataModule, LoRAModule

    settings: dict[str, Any] = {"num_generations": SAMPLES, "max_new_tokens": job.new_tokens, "lr": _LR}
    module = LoRAModule(job.model, dtype=job.dtype, objective="grpo", rewards=meter.reward, **settings)
    data = InstructionDataModule(job.rows, batch_size=job.prompts, shuffle=False, val_fraction=0)
    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator=job.device, devices=1, max_epochs=1, gradient_clip_val=1.0, **quiet).fit(module, data)


def train_trl(job: Job, meter: Meter, settings: dict[str, Any]) -> None:
    import datasets
    import peft
    import trl

    answers = job.prompts * SAMPLES
    micro_batch = min(answers, settings.pop("micro_batch"))
    arguments = {
        "model_init_kwargs": {"dtype": job.dtype},
        "use_cpu": job.device == "cpu",
        "bf16": job.dtype == "bfloat16",
        "activation_checkpointing": False,
        "pad_to_multiple_of": None,
        "num_generations": SAMPLES,
        "max_completion_length": job.new_tokens,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": answers // micro_batch,
        "shuffle_dataset": False,
        "num_train_epochs": 1,
        "learning_rate": _LR,
        "save_strategy": "no",
        "report_to": "none",
    }
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    with tempfile.TemporaryDirectory() as scratch:
        config = trl.GRPOConfig(scratch, **arguments | settings)
        rows = datasets.Dataset.from_list(job.rows)
        trl.GRPOTrainer(job.model, meter.reward, config, rows, peft_config=lora).train()


def run(job: Job) -> None:
    torch.manual_seed(0)
    meter = Meter(job)
    if job.trl is None:
        train_ours(job, meter)
    else:
        train_trl(job, meter, dict(job.trl))
    Path(job.result_file).write_text(json.dumps(asdict(meter.result())))


if __name__ == "__main__":
    run(Job(**json.loads(Path(sys.argv[1]).read_bytes())))
