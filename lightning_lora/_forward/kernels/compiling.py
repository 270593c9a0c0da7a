"""What `torch.compile(module)` compiles: the elementwise kernels. Planning a pass and its matmuls stay as they are."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar, cast

_Kernel = TypeVar("_Kernel", bound=Callable[..., object])
Compile: TypeAlias = Callable[[Callable[..., object]], Callable[..., object]]


class Compiler:
    def __init__(self, compile: Compile | None = None) -> None:
        """`compile` has the caller's backend and options. Without it, a kernel runs as it is."""
        self._compile = compile
        self._kernels: dict[Callable[..., object], Callable[..., object]] = {}

    def __call__(self, kernel: _Kernel) -> _Kernel:
        if self._compile is None:
            return kernel
        if kernel not in self._kernels:
            self._kernels[kernel] = self._compile(kernel)
        return cast(_Kernel, self._kernels[kernel])

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()  # compiled functions cannot be pickled, and each run makes its own


EAGER = Compiler()
