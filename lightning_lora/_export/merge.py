"""Merging an adapter into its base, one tensor at a time."""

import functools
import math
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lightning_lora._export.bundle import LayerWeights
from lightning_lora._export.record import ExportRecord
from lightning_lora._hub.source import ModelSource
from lightning_lora._inspect.checkpoint import read_checkpoint
from lightning_lora._system.devices import DTYPES, dtype_name
from lightning_lora._system.files import write_json
from lightning_lora._system.transformers_internals import Conversion, stored_forms
from lightning_lora.errors import MissingFileError, UserError

if TYPE_CHECKING:  # slow to import
    from bitsandbytes.functional import QuantState

_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_NF4_MARK = ".quant_state.bitsandbytes__nf4"
_NF4_STATE = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", _NF4_MARK)


@dataclass
class NF4Weight:
    """By bitsandbytes' functions alone, so that `merge` and `verify` do not rely on our layers."""

    codes: Tensor
    state: "QuantState"

    @classmethod
    def quantize(cls, weight: Tensor, *, double_quant: bool) -> "NF4Weight":
        """`weight` is (d_out, d_in), in the dtype that training loaded it in."""
        from bitsandbytes.functional import quantize_4bit

        weight = weight.contiguous()
        return cls(*quantize_4bit(weight, blocksize=64, compress_statistics=double_quant, quant_type="nf4"))

    def dequantize(self) -> Tensor:
        """(d_out, d_in), in fp32."""
        from bitsandbytes.functional import QuantState, dequantize_4bit, dequantize_blockwise

        state, block = self.state, self.state.blocksize
        absmax = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        # One block a row, whatever the layer's shape: the CPU kernel is wrong where a block spans two rows.
        rows = QuantState(absmax.float(), (len(absmax), block), blocksize=block, quant_type="nf4", dtype=torch.float32)
        codes = self.codes.reshape(-1).view(torch.uint8)
        codes = F.pad(codes, (0, -len(codes) % (block // 2)))
        return dequantize_4bit(codes.view(-1, 1), rows).view(-1)[: math.prod(state.shape)].view(*state.shape)


class StoredBase:
    """A base's safetensors files. A key names a tensor there, and a name is that of a model's parameter."""

    def __init__(self, source: ModelSource, skeleton: PreTrainedModel) -> None:
        self.source, self.skeleton = source, skeleton
        self.tensors = read_checkpoint(source.name, source.commit()).tensors
        source.fetch_companions()
        self._fetch = functools.cache(source.fetch)
        self.nf4_keys = {key.removesuffix(_NF4_MARK) for key in self.tensors if key.endswith(_NF4_MARK)}
        state_keys = {key + suffix for key in self.nf4_keys for suffix in _NF4_STATE}
        self.keys = [key for key in self.tensors if key not in state_keys]
        self.key_of, self.conversions = stored_forms(self.keys, skeleton)
        sizes: Counter[torch.dtype] = Counter()
        for key in self.keys:
            if self.tensors[key].dtype in _FLOATS and key not in self.nf4_keys:
                sizes[_FLOATS[self.tensors[key].dtype]] += self.tensors[key].size
        self.dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)

    def read(self, key: str) -> Tensor:
        """An NF4 weight comes dequantized, as (d_out, d_in)."""
        if key not in self.nf4_keys:
            return self._read(key)
        state = {suffix[1:]: self._read(key + suffix) for suffix in _NF4_STATE if key + suffix in self.tensors}
        from bitsandbytes.functional import QuantState

        return NF4Weight(self._read(key), QuantState.from_dict(state, torch.device("cpu"))).dequantize()

    def _read(self, key: str) -> Tensor:
        if (file := self._fetch(self.tensors[key].file)) is None:
            raise MissingFileError(f"{self.source.name} has no {self.tensors[key].file}.")
        with safe_open(file, "pt") as opened:  # anew each time, so that the pages read so far do not stay mapped
            return opened.get_tensor(key).clone()


class MergedWeights:
    """Iterates over keys and tensors. With `nf4`, the layers that it lists are first rounded as in training."""

    def __init__(
        self,
        base: StoredBase,
        layers: Mapping[str, LayerWeights],
        modules: Mapping[str, Mapping[str, Tensor]],
        nf4: ExportRecord | None,
        dtype: torch.dtype,
    ) -> None:
        self._replaced = {f"{path}.{name}": tensor for path, own in modules.items() for name, tensor in own.items()}
        self._base, self._layers, self._nf4, self._dtype = base, layers, nf4, dtype
        self._nf4_paths = set(nf4.nf4_layers if nf4 else ())
        self._update_squares = self._error_squares = 0.0
        self._read_from = {key: key for key in base.keys}  # by the key that is written
        self._name_of = {key: name for name, key in base.key_of.items()}
        self.unties = self._untie_head()
        self._conversions = self._select_conversions()

    @property
    def rounding(self) -> float:
        """The error of storing the merged weights, as a share of the adapter's update."""
        return math.sqrt(self._error_squares / self._update_squares) if self._update_squares else 0.0

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for key, source in self._read_from.items():
            was_nf4 = source in self._base.nf4_keys
            yield key, self._output(self._name_of.get(key, key), self._base.read(source), was_nf4=was_nf4)
        for conversion in self._conversions:
            parameters = conversion.parameters(self._base.read)
            merged = {name: self._output(name, tensor, was_nf4=False) for name, tensor in parameters.items()}
            for key, tensor in conversion.stored(merged).items():
                yield key, tensor.clone()  # safetensors refuses views of one tensor

    def _output(self, name: str, tensor: Tensor, *, was_nf4: bool) -> Tensor:
        path = name.removesuffix(".weight")
        if name in self._replaced:
            tensor = self._replaced[name].to(self._dtype if tensor.dtype == self._base.dtype else tensor.dtype)
        elif was_nf4 or path in self._nf4_paths or path in self._layers:
            tensor = self._merge_layer(path, tensor, was_nf4=was_nf4)
        elif tensor.dtype == self._base.dtype:  # a tensor of another dtype is stored so on purpose
            tensor = tensor.to(self._dtype)
        may_overflow = tensor.dtype == torch.float16 and self._base.dtype != torch.float16
        if may_overflow and not tensor.isfinite().all():
            raise UserError(f"{name} has values too large for {dtype_name(self._dtype)}. Use another --dtype.")
        return tensor

    def _merge_layer(self, path: str, stored: Tensor, *, was_nf4: bool) -> Tensor:
        skeleton = self._base.skeleton
        conv1d = isinstance(skeleton.get_submodule(path), Conv1D)  # whose weight is (d_in, d_out)
        weight = stored.T if conv1d and not was_nf4 else stored  # (d_out, d_in)
        if (weight.T if conv1d else weight).shape != skeleton.get_parameter(f"{path}.weight").shape:
            raise UserError(f"The base's weight of {path} has the shape {list(stored.shape)}, unlike its config.json.")
        if self._nf4 and path in self._nf4_paths and not was_nf4:
            as_loaded = weight.to(DTYPES.get(self._nf4.dtype or "", weight.dtype))
            weight = NF4Weight.quantize(as_loaded, double_quant=self._nf4.double_quant).dequantize()
        if path in self._layers:
            adapter, tensors = self._layers[path]
            update = adapter.weight_update(weight, tensors)
            self._update_squares += float(update.norm()) ** 2
            exact = update.add_(weight)  # in fp32, so that the sum is rounded once
            weight = exact.to(self._dtype)
            self._error_squares += float((exact - weight).norm()) ** 2
        return (weight.T if conv1d else weight).to(self._dtype)

    def _untie_head(self) -> bool:
        """Where the head shares the embeddings' matrix, a change to one of them must leave the other alone."""
        skeleton, key_of = self._base.skeleton, self._base.key_of
        shared = skeleton.get_input_embeddings().weight
        names = [name for name, p in skeleton.named_parameters(remove_duplicate=False) if p is shared]
        stored = [key_of[name] for name in names if name in key_of]
        if not (
            stored and any(name.removesuffix(".weight") in self._layers or name in self._replaced for name in names)
        ):
            return False
        for name in names:
            if name not in key_of:
                self._read_from[name], self._name_of[name] = stored[0], name
        return len(names) > 1

    def _select_conversions(self) -> list[Conversion]:
        """Those that make a weight which changes, and is not stored as it is. They replace their stored keys."""
        changed = [f"{path}.weight" for path in (*self._layers, *self._nf4_paths)] + list(self._replaced)
        missing = set(changed) - set(self._name_of.values())
        selected = []
        if missing and not self._base.nf4_keys:
            shapes = {key: tensor.shape for key, tensor in self._base.tensors.items()}
            for conversion in self._base.conversions:
                if made := missing.intersection(conversion.names(shapes)):
                    selected.append(conversion)
                    missing -= made
                    for key in conversion.patterns:
                        del self._read_from[key]
        if missing:
            path = min(missing, key=changed.index).removesuffix(".weight")
            raise UserError(
                f"The base's files have no tensor of its own for {path}, so the adapter cannot be merged. "
                "Use the adapter as it is, or merge it with PEFT's merge_and_unload."
            )
        return selected


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> list[Path]:
    """Holds one shard in memory, where huggingface_hub's splitting needs every tensor up front."""
    shard_of: dict[str, int] = {}
    shard: dict[str, Tensor] = {}
    sizes = [0]  # of each shard

    def save() -> None:
        try:
            save_file(shard, folder / f"part-{len(sizes) - 1}", metadata={"format": "pt"})
        except SafetensorError as error:  # such as a full disk
            raise OSError(f"Cannot write the merged weights: {error}") from error
        shard.clear()

    for key, tensor in tensors:
        if shard and sizes[-1] + tensor.nbytes > shard_bytes:
            save()
            sizes.append(0)
        shard[key], shard_of[key] = tensor.contiguous(), len(sizes) - 1
        sizes[-1] += tensor.nbytes
    save()

    names = ["model.safetensors"]
    if len(sizes) > 1:
        names = [f"model-{number:05}-of-{len(sizes):05}.safetensors" for number in range(1, len(sizes) + 1)]
        index = {"metadata": {"total_size": sum(sizes)}, "weight_map": {key: names[n] for key, n in shard_of.items()}}
        write_json(folder / "model.safetensors.index.json", index)
    for number, name in enumerate(names):
        (folder / f"part-{number}").rename(folder / name)
        shutil.copymode(folder / "config.json", folder / name)  # safetensors makes files that only their owner can read
    return [folder / name for name in names]
