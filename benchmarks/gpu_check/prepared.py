"""What the setup process writes for each model."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from benchmarks.gpu_check.results import Plan
from benchmarks.speed.workloads import Workload
from lightning_lora._system.files import write_text


@dataclass(frozen=True)
class Prepared:
    workload: Workload
    dtype: str
    flops: int  # of the timed steps
    plans: dict[str, Plan]  # by a case's `plan_name`
    peer_token_bytes: int  # a peer's approximate activation memory per token
    lacks_disk: str | None  # why the weights were not written

    def write(self, folder: Path) -> None:
        write_text(folder / "prepared.json", json.dumps(asdict(self), default=str))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return None if the setup process did not reach this model."""
        if not (folder / "prepared.json").exists():
            return None
        fields = json.loads((folder / "prepared.json").read_text())
        workload = fields.pop("workload")
        files = {key: Path(workload[key]) for key in ("rows_file", "examples_file")}
        return cls(Workload(**workload | files), **fields)
