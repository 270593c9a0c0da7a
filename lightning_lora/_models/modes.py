"""Running a model aside from training: in eval mode, and a 16-bit one in fp32 arithmetic."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_lora._system.attention_backends import without_cudnn_attention
from lightning_lora._system.devices import forked_generators

# These refuse operands of two dtypes. Elementwise operations upcast by themselves.
_STRICT = {F.linear, F.layer_norm, F.rms_norm, F.conv1d, torch.addmm, torch.bmm, torch.matmul, Tensor.matmul}
_CASTS = {Tensor.to, Tensor.type, Tensor.type_as}
_VALUES_AT_ONCE = 2**22

is_upcasting = ContextVar("is_upcasting", default=False)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients. Each module's mode and the random generators come back afterwards."""
    device = next(model.parameters()).device
    modes = {module: module.training for module in model.modules()}
    with torch.no_grad(), forked_generators(device), without_cudnn_attention():
        set_eval_mode(model)
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            for module, training in modes.items():
                module.training = training


def set_eval_mode(model: nn.Module) -> None:
    for module in model.modules():
        # A bitsandbytes layer in eval mode repacks its weight on some CPUs, and cannot be trained after that.
        module.training = hasattr(module, "quant_state") and module.training


class UpcastMode(TorchFunctionMode):
    """Activations are fp32 from the embedding on, and each weight is upcast only while it is used."""

    rounded = False  # whether the model's own code has cast activations back to 16 bits

    def __enter__(self) -> Self:
        self._token = is_upcasting.set(True)
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        is_upcasting.reset(self._token)
        super().__exit__(*error)

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding:
            return func(*args, **kwargs).float()
        if func is F.linear and not kwargs and _is_half(args[1]):
            return _linear_in_parts(*args)
        if func in _STRICT:
            return func(*map(_upcast, args), **{name: _upcast(value) for name, value in kwargs.items()})
        result = func(*args, **kwargs)
        if func in _CASTS and _is_half(result) and args[0].dtype == torch.float32 and result.ndim > 2:
            self.rounded = True
        return result


def _linear_in_parts(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A large vocabulary's head would take gigabytes in fp32."""
    parts = weight.split(max(1, _VALUES_AT_ONCE // weight.shape[1]))
    out = torch.cat([F.linear(x.float(), part.float()) for part in parts], dim=-1)
    return out if bias is None else out + bias


def _is_half(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def _upcast(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and _is_half(value) else value
