"""Settings for the whole process, which the library itself leaves alone."""

import ctypes
import logging
import platform
import sys
import warnings

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def quiet_libraries() -> None:
    """Our notices stay. Lightning's tips and its advice on settings that we chose on purpose go."""
    import transformers
    from lightning.pytorch.utilities.warnings import PossibleUserWarning

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # about inference kernels that we do not use
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec|Total length of `list` across ranks is zero")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def keep_freed_memory() -> None:
    """glibc gives each large tensor fresh pages from the kernel, and faulting them in costs a tenth of a CPU step."""
    _set_thresholds(mapped=2**25, trimmed=2**30)


def return_freed_memory() -> None:
    """Where memory counts for more than time: the gaps between tensors in glibc's heap can outgrow the tensors."""
    _set_thresholds(mapped=2**18, trimmed=2**22)


def _set_thresholds(*, mapped: int, trimmed: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, mapped)
        libc.mallopt(_M_TRIM_THRESHOLD, trimmed)
