"""Run one contender once, in its own process."""

import json
import math
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from torch import nn

from benchmarks.speed.job import UNSLOTH, Job, Measurement, Settings
from benchmarks.speed.models import skeleton
from benchmarks.speed.process import Child, offline_on_one_device
from benchmarks.speed.roster import CONTENDERS
from benchmarks.speed.workloads import Workload
from lightning_lora._models.experts.storage import expert_layers
from lightning_lora._models.structure import linear_layers

# The allocator setting that `lightning-lora fit` uses. It works for any program on glibc.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(10**12)}


class NoResult(Exception):
    """The contender failed. `output` has the last lines that it printed."""

    def __init__(self, reason: str, output: Sequence[str] = ()) -> None:
        super().__init__(reason)
        self.output = list(output)


class Unsupported(NoResult):
    """The contender does not support this configuration."""


class TimedOut(NoResult):
    """The contender was stopped at its time limit."""


@dataclass(frozen=True)
class Launcher:
    model: Path
    scratch: Path
    device: str
    dtype: str
    litgpt_python: Path
    variables: dict[str, str] = field(default_factory=dict)  # for every contender's environment

    def job(self, workload: Workload, nf4: bool, settings: Settings, folder: Path) -> Job:
        model = skeleton(self.model) if (self.model / "config.json").is_file() else nn.Module()
        return Job(
            linear_layers=list(linear_layers(model)),
            experts=list(expert_layers(model)),
            model=str(self.model),
            rows_file=str(workload.rows_file),
            examples_file=str(workload.examples_file),
            chat_template=workload.chat_template,
            steps=workload.steps,
            untimed_steps=workload.untimed_steps,
            nf4=nf4,
            device=self.device,
            dtype=self.dtype,
            settings=settings,
            scratch=str(folder),
            started=time.time(),
            pairs=workload.pairs,
        )

    def run(
        self,
        name: str,
        workload: Workload,
        nf4: bool,
        settings: Settings,
        seconds: float = math.inf,
        *,
        validates: bool = True,
    ) -> Measurement:
        """`seconds` is the time limit."""
        until = time.monotonic() + seconds
        python, model, settings = Path(sys.executable), self.model, dict(settings)
        if workload.pairs and CONTENDERS[name].module not in ("ours", "trl_peft"):
            raise Unsupported("it has no DPO")
        if name == "litgpt":
            if nf4 and self.device != "cuda":
                raise Unsupported("LitGPT supports NF4 only on CUDA")
            python, model = self.litgpt_python, self._litgpt_checkpoint(until)
        if CONTENDERS[name].module == "unsloth_lora" and not UNSLOTH.exists():
            raise Unsupported("Unsloth is not installed. Use `make bench`")
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            variables = {"LIGHTNING_LORA_CACHE": f"{folder}/cache"}
            variables |= _KEEP_FREED_MEMORY if settings.pop("keep_freed_memory", False) else {}
            job = self.job(workload, nf4, settings, Path(folder))
            job.model, job.validates = str(model), validates
            Path(folder, "job.json").write_text(json.dumps(asdict(job)))
            self._call(python, CONTENDERS[name].module, [f"{folder}/job.json"], variables, until)
            if not job.result_file.exists():
                raise NoResult("it ended before the last step")
            return json.loads(job.result_file.read_text())

    def _litgpt_checkpoint(self, until: float) -> Path:
        """Convert the model once, so that this does not count towards the time to the first step."""
        target = self.scratch / "litgpt"
        if not target.exists():
            self._call(self.litgpt_python, "litgpt_convert", [str(self.model), str(target)], {}, until)
        return target

    def _call(self, python: Path, module: str, arguments: list[str], variables: dict[str, str], until: float) -> None:
        command = [str(python), "-m", f"benchmarks.speed.contenders.{module}", *arguments]
        variables = self.variables | variables | offline_on_one_device(self.device)
        with Child(command, variables, until - time.monotonic()) as child:
            child.wait()
            if child.timed_out:
                raise TimedOut(f"it was stopped after {child.seconds:.0f} s", child.last_lines())
            if child.status:
                raise NoResult(child.failure(), child.last_lines())
