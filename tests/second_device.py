"""A second device, written in Python, for a machine that has no GPU.

Its tensors hold real values, in host memory that only this file can reach. As on a GPU, an operation that mixes them
with CPU tensors fails. `install` changes torch for good, so it needs a process of its own.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "standin"
aten = torch.ops.aten
operations = Counter()
bytes_to_host = [0]

_INDEXING = {aten.index.Tensor, aten.index.Tensor_out, aten.index_put_.default, aten._index_put_impl_.default}
_libraries = []
_generator_state = [torch.Generator().manual_seed(1).get_state()]


class _Backend(_DummyBackendModule):
    """It has a generator of its own, which `torch.utils.checkpoint` does not restore, as on MPS."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return _generator_state[0].clone()

    def set_rng_state(self, state, device=None):
        _generator_state[0] = state.clone()

    def device(self, _):
        return torch.device("cpu")


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


class StandIn(Accelerator):
    def setup_device(self, device):
        pass

    def teardown(self):
        pass

    parse_devices = staticmethod(lambda devices: devices)
    get_parallel_devices = staticmethod(lambda _: [torch.device(NAME, 0)])
    auto_device_count = staticmethod(lambda: 1)
    is_available = staticmethod(lambda: True)
    name = staticmethod(lambda: NAME)


def trainer_options():
    return {"accelerator": "auto", "strategy": SingleDeviceStrategy(torch.device(NAME, 0), accelerator=StandIn())}


def install():
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.Generator = _Generator
    torch.autograd.set_multithreading_enabled(False)
    everything, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_run, "PrivateUse1")
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    # torch would split these into an allocation and an `out=` form, or has no generic form of them at all.
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        space, _, rest = name.partition("::")
        if space == "aten":
            packet, _, overload = rest.partition(".")
            operation = getattr(getattr(aten, packet), overload or "default")
            kernels.impl(rest, lambda *a, _op=operation, **k: _run(_op, *a, **k), "PrivateUse1")
    torch.serialization.register_package(0, lambda _: "cpu", lambda storage, _: storage)
    torch.UntypedStorage.cpu = lambda storage: getattr(storage, "values", storage)
    _libraries.extend([everything, kernels])
    return torch.device(NAME, 0)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _on_host(tensor):
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(tensor.untyped_storage().values, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_device(values, storage=None):
    """`storage` is the device's storage for that of `values`, if it has one already."""
    if storage is None:
        host = values.untyped_storage()
        storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(NAME, 0), host.nbytes())
        storage.values = host
    tensor = torch._C._acc.create_empty_tensor((0,), values.dtype)
    return _point(tensor, storage, values)


def _point(tensor, storage, like):
    arguments = (tensor, storage, like.storage_offset(), like.shape, like.stride())
    aten.set_.source_Storage_storage_offset.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *arguments)
    return tensor


def _copy(source, target, non_blocking=False):
    bytes_to_host[0] += source.nbytes * (not _is_ours(target))
    (_on_host(target) if _is_ours(target) else target).copy_(_on_host(source) if _is_ours(source) else source)
    return target


@contextmanager
def _own_generator():
    of_cpu = torch.get_rng_state()
    torch.set_rng_state(_generator_state[0])
    try:
        yield
    finally:
        _generator_state[0] = torch.get_rng_state()
        torch.set_rng_state(of_cpu)


def _run(operation, *args, **kwargs):
    operations[operation.overloadpacket.__name__] += 1
    tensors = [value for value in tree_flatten((args, kwargs))[0] if isinstance(value, torch.Tensor)]
    if operation not in _INDEXING and any(tensor.ndim and not _is_ours(tensor) for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME} and cpu in {operation}")
    given, storages = {}, {}

    def lower(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not _is_ours(value):
            return value
        host = _on_host(value)
        given[id(host)], storages[host.untyped_storage()._cdata] = (value, host), value.untyped_storage()
        return host

    def lift(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in given:
            return _on_device(value, storages.get(value.untyped_storage()._cdata))
        tensor = given[id(value)][0]
        if tensor.shape != value.shape:  # an `out=` that was resized
            _point(tensor, _on_device(value).untyped_storage(), value)
        return tensor

    # A Python kernel is handed a number where torch had wrapped it in a tensor.
    kinds = [str(argument.type) for argument in operation._schema.arguments]
    call = operation
    if any(kind == "Tensor" and isinstance(value, int | float) for kind, value in zip(kinds, args, strict=False)):
        call = operation.overloadpacket
    draws = _own_generator() if torch.Tag.nondeterministic_seeded in operation.tags else nullcontext()
    with torch._C.DisableTorchFunction(), torch.no_grad(), draws:
        return tree_map(lift, call(*tree_map(lower, args), **tree_map(lower, kwargs)))
