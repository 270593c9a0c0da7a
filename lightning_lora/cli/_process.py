"""Settings for the whole process, which the library itself leaves alone."""

import ctypes
import logging
import platform
import sys
import warnings

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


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
    _set_allocator({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def return_freed_memory() -> None:
    """Where memory counts for more than time: the gaps between tensors in glibc's heap can outgrow the tensors."""
    _set_allocator({_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 2**18, _M_TRIM_THRESHOLD: 2**22})


def _set_allocator(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
