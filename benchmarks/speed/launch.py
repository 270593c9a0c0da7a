"""Running one contender once, in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.speed.job import Job
from benchmarks.speed.roster import CONTENDERS
from benchmarks.speed.workloads import Workload

_ROOT = Path(__file__).parents[2]
# What `lightning-lora fit` sets for itself, as anyone can set it for any program on glibc.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(10**12)}


class NoResult(Exception):
    """The contender failed."""


class Unsupported(NoResult):
    """The contender has no way to run this."""


@dataclass(frozen=True)
class Launcher:
    model: Path
    scratch: Path
    device: str
    dtype: str
    litgpt_python: Path

    def run(self, name: str, workload: Workload, nf4: bool, settings: dict[str, Any]) -> dict[str, Any]:
        python, model, settings = Path(sys.executable), self.model, dict(settings)
        if name == "litgpt":
            if nf4 and self.device != "cuda":
                raise Unsupported("LitGPT has NF4 only on CUDA")
            python, model = self.litgpt_python, self._litgpt_checkpoint()
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            variables = {"LIGHTNING_LORA_CACHE": f"{folder}/cache", "HF_HUB_OFFLINE": "1"}
            variables |= _KEEP_FREED_MEMORY if settings.pop("keep_freed_memory", False) else {}
            job = Job(
                model=str(model),
                rows_file=str(workload.rows_file),
                examples_file=str(workload.examples_file),
                chat_template=workload.chat_template,
                steps=workload.steps,
                nf4=nf4,
                device=self.device,
                dtype=self.dtype,
                settings=settings,
                scratch=folder,
                started=time.time(),
            )
            Path(folder, "job.json").write_text(json.dumps(asdict(job)))
            self._call(python, CONTENDERS[name].module, [f"{folder}/job.json"], variables)
            if not job.result_file.exists():
                raise NoResult("it ended before the last step")
            return json.loads(job.result_file.read_text())

    def _litgpt_checkpoint(self) -> Path:
        """Converted once, and outside the time to the first step."""
        target = self.scratch / "litgpt"
        if not target.exists():
            self._call(self.litgpt_python, "litgpt_convert", [str(self.model), str(target)], {})
        return target

    def _call(self, python: Path, module: str, arguments: list[str], variables: dict[str, str]) -> None:
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        variables = {**os.environ, **variables, "CUDA_VISIBLE_DEVICES": first_gpu if self.device == "cuda" else ""}
        command = [str(python), "-m", f"benchmarks.speed.contenders.{module}", *arguments]
        ended = subprocess.run(command, cwd=_ROOT, env=variables, capture_output=True, text=True, errors="replace")
        if ended.returncode:
            lines = ended.stderr.strip().splitlines() or [""]
            print("\n".join(lines[-25:]), file=sys.stderr)
            raise NoResult(f"it failed with status {ended.returncode}: {lines[-1][:200]}")
