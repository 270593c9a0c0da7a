"""Which device and dtype to use, and what they are called."""

import functools
import gc
from contextlib import AbstractContextManager
from pathlib import Path

import psutil
import torch

from lightning_lora._system.cuda_graphs import bytes_in_pools
from lightning_lora.errors import UserError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


def choose_device(device: str | torch.device | None = None) -> torch.device:
    if device is None or device == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise UserError(f"Unknown device {device!r}. Use auto, cpu, mps, cuda or cuda:N.") from error


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype | None:
    """None stands for "auto"."""
    name = dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtype
    if name != "auto" and name not in DTYPES:
        raise UserError(f"Unknown dtype {name!r}. Use auto, {', '.join(DTYPES)}.")
    return DTYPES.get(name)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def best_dtype(device: torch.device) -> torch.dtype:
    if has_bf16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else torch.float32


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 in hardware."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "mps":
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))
    return device.type == "cpu" and cpu_has_bf16()


@functools.cache
def cpu_has_bf16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return any(map(torch.cpu.get_capabilities().get, _BF16_FLAGS)) and torch.backends.mkldnn.is_available()
    info = Path("/proc/cpuinfo")
    return info.exists() and not _BF16_FLAGS.isdisjoint(info.read_text().split())


def matmul_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype to multiply `tensor` in. On a CPU, emulated 16-bit matmuls are far slower than upcasting."""
    if tensor.is_cpu and (tensor.dtype == torch.float16 or (tensor.dtype == torch.bfloat16 and not cpu_has_bf16())):
        return torch.float32
    return tensor.dtype


def compiles_each_shape(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether each new shape of a matmul in `dtype` is compiled, and then kept."""
    return device.type == "mps" or (device.type == "cpu" and dtype == torch.bfloat16)


def has_fused_grouped_mm(device: torch.device) -> bool:
    """Elsewhere torch loops over the groups itself. A GPU that is only planned for is taken to be a recent one."""
    if device.type != "cuda" or not hasattr(torch.nn.functional, "grouped_mm"):
        return False
    return not torch.cuda.is_available() or torch.cuda.get_device_capability(device)[0] in (9, 10)


def in_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A small model's step is bound by the host, where even a `to` that does nothing takes microseconds."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def forked_generators(device: torch.device) -> AbstractContextManager[None]:
    """Afterwards, the generators of the CPU and of `device` are as they were."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng([device], device_type=device.type)


def seed_device(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` would also reseed the other devices."""
    state = torch.Generator(device).manual_seed(seed).get_state()
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still take on the device."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached - bytes_in_pools(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    available = psutil.virtual_memory().available
    limit = container_limit()
    return available if limit is None else max(0, min(available, limit - psutil.Process().memory_info().rss))


def container_limit(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int | None:
    """The tightest memory limit on this process's control group or one above it."""
    groups = [Path("/")]
    if own.exists():
        groups += [Path(line.split(":", 2)[2]) for line in own.read_text().splitlines()]
    folders = {str(folder).lstrip("/") for group in groups for folder in (group, *group.parents)}
    files = [file for f in folders for file in (root / f / "memory.max", root / "memory" / f / "memory.limit_in_bytes")]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on the device so far."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    status = Path("/proc/self/status")
    if psutil.LINUX and status.exists() and "VmHWM:" in (text := status.read_text()):
        return int(text.split("VmHWM:")[1].split()[0]) * 1024  # getrusage would include the parent's peak
    if (peak := getattr(psutil.Process().memory_info(), "peak_wset", None)) is not None:
        return int(peak)
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def release_memory() -> None:
    """After a model has been dropped."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
