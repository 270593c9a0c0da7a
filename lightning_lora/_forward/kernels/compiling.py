"""Compiling the elementwise kernels. Planning a pass, attention and the matmuls stay as they are.

A kernel is a plain function that changes none of its arguments, and returns a tensor or a tuple of them.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from lightning_lora._models.trial import Failure, agree, attempt
from lightning_lora._system.logging import notice
from lightning_lora._system.torch_internals import mark_static

_Kernel = TypeVar("_Kernel", bound=Callable[..., object])
Compile: TypeAlias = Callable[[Callable[..., object]], Callable[..., object]]


class Compiler:
    def __init__(self, compile: Compile | None = None) -> None:
        """`compile` has a backend and its options. Without it, a kernel runs as it is."""
        self._compile = compile
        self.has_failed = False  # it then runs the plain forms, but stays on, so that a pass ends as it began
        self._kernels: dict[Callable[..., object], Callable[..., object]] = {}
        self._checked: set[tuple[object, ...]] = set()

    @classmethod
    def default(cls) -> "Compiler":
        return cls(partial(torch.compile, dynamic=True))

    @property
    def is_on(self) -> bool:
        return self._compile is not None

    def __call__(self, kernel: _Kernel, widths: tuple[int, ...] = (-1,)) -> _Kernel:
        """`widths` are the dimensions that never change. Dividing by a size that may is several times slower."""
        if self._compile is None or self.has_failed:
            return kernel
        return cast(_Kernel, partial(self._run, self._compile, kernel, widths))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()  # compiled functions cannot be pickled, and each run makes its own

    def _run(self, compile: Compile, kernel: Callable[..., object], widths: tuple[int, ...], *args: object) -> object:
        if kernel not in self._kernels:
            self._kernels[kernel] = compile(kernel)
        args = tuple(_with_fixed(widths, arg) if isinstance(arg, Tensor) else arg for arg in args)
        form = (kernel, *map(_form, args))
        with torch.no_grad():
            return self._kernels[kernel](*args) if form in self._checked else self._check(kernel, form, args)

    def _check(self, kernel: Callable[..., object], form: tuple[object, ...], args: tuple[object, ...]) -> object:
        """A kernel's first result for these dtypes and widths is compared with that of its plain form."""
        if not self._checked:
            notice("Compiling the elementwise kernels, which makes the first step slower.")
        expected = kernel(*args)
        found = attempt(self._kernels[kernel], *args)
        if isinstance(found, Failure):  # as without Triton or a C compiler
            self._fail(f"torch.compile failed: {found.first_line or found.error}")
            return expected
        pairs = list(zip(_tensors(found), _tensors(expected), strict=True))
        if not all(plain.isfinite().all() for _, plain in pairs):  # an overflow in fp16 shows nothing
            return found
        if not all(_agree_in_dtype(*pair) for pair in pairs):
            self._fail(f"the compiled {kernel.__name__.strip('_')} differs from its plain form.")
            return expected
        self._checked.add(form)
        return found

    def _fail(self, why: str) -> None:
        self.has_failed = True
        notice(f"The elementwise kernels run uncompiled, which is slower, because {why}")


def _with_fixed(widths: tuple[int, ...], tensor: Tensor) -> Tensor:
    tensor = tensor.detach()  # so it is no view, whose base the compiler would specialise on
    if tensor.ndim > 1:
        mark_static(tensor, [dim % tensor.ndim for dim in widths])
    return tensor


def _form(argument: object) -> object:
    """What does not change from one pass to the next."""
    if not isinstance(argument, Tensor):
        return argument
    return argument.dtype, argument.shape[-1] if argument.ndim > 1 else None


def _tensors(result: object) -> list[Tensor]:
    return [part for part in (result if isinstance(result, tuple) else (result,)) if isinstance(part, Tensor)]


def _agree_in_dtype(found: Tensor, expected: Tensor) -> bool:
    limits = torch.finfo(expected.dtype)
    return agree(found, expected, max(1e-4, 4 * limits.eps), floor=limits.tiny * expected.numel() ** 0.5)


EAGER = Compiler()
