"""The hardware and package versions of a benchmark run."""

import platform
import re
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.speed.job import UNSLOTH
from lightning_lora._system.devices import dtype_name

_PACKAGES = {"lightning-lora", "torch", "lightning", "transformers", "peft", "trl", "bitsandbytes", "litgpt"}
_PACKAGES |= {"flash-attn", "flash-attn-3", "kernels", "liger-kernel", "triton", "unsloth", "unsloth-zoo"}


def describe_machine(device: torch.device, dtype: torch.dtype, litgpt_python: Path) -> dict[str, object]:
    litgpt_folders = [str(path) for path in litgpt_python.parents[1].glob("lib/*/site-packages")]
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "threads": torch.get_num_threads(),
        "dtype": dtype_name(dtype),
        "versions": _versions(),
        "unsloth_versions": _versions(path=[str(UNSLOTH)]),
        "litgpt_versions": _versions(path=litgpt_folders),
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def _versions(**where: list[str]) -> dict[str, str]:
    versions: dict[str, str] = {}
    for found in metadata.distributions(**where):  # in sys.path order, so the first is the one imported
        if (name := (found.name or "").replace("_", "-")) in _PACKAGES:
            versions.setdefault(name, found.version)
    return versions
