"""The base model of a run, named or given as an object, and the fingerprints by which a checkpoint knows it."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora._chat.image_format import ImageFormat
from lightning_lora._chat.prompt_format import PromptFormat
from lightning_lora._hub.snapshot import UnavailableError
from lightning_lora._hub.source import ModelSource, cached_config
from lightning_lora._inspect.checkpoint import PickleOnlyError, read_checkpoint
from lightning_lora._models.experts.storage import expert_layers, quantize_experts
from lightning_lora._models.identity import THREADS, tensor_digest, weights_digest
from lightning_lora._models.load import load_skeleton, load_weights
from lightning_lora._models.nf4.quantize import adopt_nf4, base_dtype, cast_base, float_weights, is_nf4, quantize_nf4
from lightning_lora._models.nf4.tensor import NF4Tensor
from lightning_lora._models.quantized.config import stored_as_nf4, stored_method
from lightning_lora._models.quantized.files import WeightFiles, quantized_files
from lightning_lora._models.structure import embedding_rows, refuse_adapted, weight_of
from lightning_lora._models.vision import takes_images
from lightning_lora._stored.adapter_record import RECORD_FILE, WeightsDigest
from lightning_lora._stored.lookup import read_record
from lightning_lora._system.devices import best_dtype, dtype_name
from lightning_lora._system.files import sha256
from lightning_lora._system.logging import notice
from lightning_lora.errors import UserError

_SAMPLES = 251  # of each tensor
_MAX_TENSORS = 1000
# These say how a model is stored, loaded or sampled from, and not what it computes.
_IGNORED_SETTINGS = {"dtype", "torch_dtype", "transformers_version", "architectures", "auto_map", "quantization_config"}
_IGNORED_SETTINGS |= {"use_cache", "return_dict", "output_attentions", "output_hidden_states", "id2label", "label2id"}
_IGNORED_SETTINGS |= {"bos_token_id", "eos_token_id", "pad_token_id", "initializer_range", "transformers_weights"}


class Base:
    def __init__(self, base: object, revision: str | None, trust_remote_code: bool, allow_pickle: bool) -> None:
        self.given: PreTrainedModel | None = None
        if isinstance(base, nn.Module):
            refuse_adapted(base)
            given = getattr(base, "_orig_mod", base)  # as torch.compile wraps it
            if not isinstance(given, PreTrainedModel) or not given.can_generate():
                raise UserError(f"base must be a transformers causal language model, not a {type(base).__name__}.")
            if given.config.is_encoder_decoder:
                raise UserError(f"{type(base).__name__} is an encoder-decoder, not a causal language model.")
            self.given, base = given, given.name_or_path
        if not isinstance(base, str | os.PathLike):
            raise UserError(
                "base must be a hub id, a folder or a loaded model. "
                "A checkpoint of a model object needs it again: load_from_checkpoint(..., base=model)."
            )
        name = os.path.expanduser(base)
        self.source = ModelSource(name, revision, trust_remote_code, allow_pickle)
        self.path: str | None = (os.path.abspath(name) if self.source.is_folder else name) or None
        self.reloadable = self.path if self.given is None else None  # an object may differ from what its name holds
        self._as_given: dict[str, str] | None = None
        self._before_resizing: dict[str, str] | None = None
        self._whole_as_given: dict[str, str] | None = None
        self.given_experts: dict[str, Tensor] = {}  # kept until it is known that no checkpoint wants them back

    @cached_property
    def config(self) -> PreTrainedConfig:
        return self.source.config() if self.given is None else self.given.config

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """The model without adapters. One that is named has no weights here."""
        if self.given is None:
            return load_skeleton(self.source, self.config)
        if (method := stored_method(self.config)) not in (None, "nf4"):
            raise UserError(f"The given model is quantized with {method}. Give its hub id or its folder instead.")
        return self.given

    @cached_property
    def files(self) -> WeightFiles | None:
        """Those of a named model that is stored quantized."""
        return quantized_files(self.source, self.config, self.skeleton) if self.given is None else None

    @property
    def nf4_sizes(self) -> dict[str, int] | None:
        """The bytes of each linear layer that is stored in NF4, by its path. None if the headers show no NF4."""
        return self.files.nf4_sizes if self.files is not None and self.is_nf4 else None

    @property
    def has_nf4_experts(self) -> bool:
        """Whether they are stored so."""
        return self.files is not None and self.files.has_nf4_experts

    @cached_property
    def revision(self) -> str | None:
        """For a hub model, the commit that was loaded."""
        return self.source.commit() if self.given is None else self.source.revision

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        if self.given is None:
            return self.source.tokenizer()
        try:
            return self.source.tokenizer() if self.source.name else None
        except UnavailableError as error:
            notice(f"The given model is left without a tokenizer: {error}")
            return None
        except UserError:
            return None  # an object's name need not lead anywhere

    @cached_property
    def added_rows(self) -> range:
        """The token ids that a given model has beyond the base that its export will name."""
        if self.given is None:
            return range(0)
        published = cached_config(self.path, self.revision) or cached_config(self.source.name, self.source.revision)
        if published is None:
            return range(0)
        rows = embedding_rows(self.given)
        return range(getattr(published.get_text_config(), "vocab_size", rows), rows)

    def image_format(self) -> ImageFormat | None:
        """Training on text must not fail for the lack of a processor, so the format may have no files."""
        if not takes_images(self.config):
            return None
        with suppress(UserError):
            record = self.source.fetch(RECORD_FILE)  # a merged model keeps the size that it was trained with
            trained = None if record is None else (read_record(record.parent).prompt or PromptFormat()).images
            return trained or ImageFormat.of(self.source, self.config.model_type)
        return ImageFormat(self.config.model_type, {})

    def processor_template(self) -> str | None:
        """The file of a chat template that only the processor reads."""
        file = self.source.fetch("chat_template.json")
        return None if file is None else str(file)

    def rename(self, path: str | None) -> None:
        if path != self.path:
            self.path = path
            vars(self).pop("added_rows", None)

    @property
    def is_nf4(self) -> bool:
        return stored_as_nf4(self.config) or (self.given is not None and is_nf4(self.given))

    def natural_dtype(self, device: torch.device) -> torch.dtype:
        """What "auto" means. An object keeps its own, since a cast would change the caller's weights."""
        return best_dtype(device) if self.given is None else base_dtype(self.given)

    def load(
        self,
        quantize: str | None,
        dtype: torch.dtype,
        device: torch.device,
        *,
        on_host: bool = False,
        float_experts: bool = False,
    ) -> PreTrainedModel:
        if self.given is None:
            return load_weights(self.source, quantize, dtype, device, on_host=on_host, float_experts=float_experts)
        adopt_nf4(self.given)
        self._as_given = self._as_given or object_fingerprint(self.given)
        self._whole_as_given = self._whole_as_given or _whole_fingerprint(self.given, self.added_rows)
        if self.added_rows:
            self._before_resizing = object_fingerprint(self.given, without=self.added_rows)
        cast_base(self.given, dtype)
        if quantize and not self.is_nf4:
            quantize_nf4(self.given)
        if quantize and not float_experts:
            self.given_experts |= quantize_experts(self.given)
        return self.given.train()

    def float_experts(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """The fused experts as they were before NF4. An object's are empty once it has been used."""
        if self.given is not None:
            return self.given_experts
        layers = expert_layers(load_weights(self.source, None, dtype, torch.device("cpu"), float_experts=True))
        return {path: weight_of(layer).data for path, layer in layers.items()}

    def stored_weights(self) -> WeightsDigest | None:
        """What an export keeps. For an object, it is of the model that the export names."""
        if self.given is not None:
            return weights_on_disk(self.path, self.revision)
        return whole_weights(self.source)

    def _whole(self) -> dict[str, str] | None:
        if self.given is not None:
            return self._whole_as_given
        digest = weights_digest(self.source)
        return None if digest is None else {"kind": "files", "digest": digest}

    def identity(self) -> dict[str, object]:
        """What a checkpoint keeps in order to know this base again in another dtype or place. Call it after `load`."""
        file = self.source.fetch("config.json") if self.given is None else None
        return {
            "whole": self._whole(),
            "source": files_fingerprint(self.source) if self.given is None else self._as_given,
            "before_resizing": self._before_resizing,
            "config": dict(_flat(json.loads(json.dumps(self.config.to_dict(), default=str)))),
            "config_file": file and sha256(file)[:16],
        }


def fingerprint(model: nn.Module, quantized_on: torch.device | None = None) -> dict[str, str]:
    """Of the weights as they are trained on."""
    packed = [layer.packed for layer in model.modules() if isinstance(layer, NF4Tensor)]
    kind = dtype_name(base_dtype(model)) + (f", nf4 on {(quantized_on or packed[0].device).type}" if packed else "")
    return {"kind": kind, "digest": _digest(map(_sample, (*float_weights(model).values(), *packed)))}


def files_fingerprint(source: ModelSource) -> dict[str, str] | None:
    """Of the weights as they are stored, which no dtype, quantization or device changes. None for a pickle."""
    try:
        tensors = read_checkpoint(source.name, source.commit()).tensors
    except PickleOnlyError:
        return None

    def sample(name: str) -> Tensor:
        with safe_open(str(source.fetch(tensors[name].file)), "pt") as file:  # anew, so that no pages stay mapped
            return _sample(file.get_tensor(name)).clone()

    return {"kind": "files", "digest": _digest(map(sample, sorted(tensors)[:: 1 + len(tensors) // _MAX_TENSORS]))}


def object_fingerprint(model: nn.Module, without: range | None = None) -> dict[str, str]:
    """Of a model as it is given. Rounded to bf16, it is the same whether the caller loaded it in that or in fp32.

    `without` are added rows, which transformers draws at random.
    """
    if without:
        weights = (
            w[: without.start] if len(w.shape) and len(w) == without.stop else w for w in float_weights(model).values()
        )
        return {"kind": dtype_name(base_dtype(model)), "digest": _digest(map(_sample, weights))}
    if base_dtype(model) == torch.float16 or any(isinstance(layer, NF4Tensor) for layer in model.modules()):
        return fingerprint(model)
    return {"kind": "object", "digest": _digest(_sample(w).bfloat16() for w in float_weights(model).values())}


def whole_weights(source: ModelSource) -> WeightsDigest | None:
    digest = weights_digest(source)
    return None if digest is None else WeightsDigest("whole", digest)


def weights_on_disk(name: str | None, revision: str | None) -> WeightsDigest | None:
    """Of a base in a folder. A commit on the hub cannot change, and may not be downloaded."""
    with suppress(UserError):
        if name and os.path.isdir(name):
            return whole_weights(ModelSource(name, revision))
    return None


def has_weights(source: ModelSource, expected: WeightsDigest) -> bool:
    """True also where they cannot be compared."""
    if expected.kind == "whole":
        return weights_digest(source) in (None, expected.digest)
    sampled = files_fingerprint(source)
    return sampled is None or sampled["digest"] == expected.digest


def _whole_fingerprint(model: nn.Module, added_rows: range) -> dict[str, str] | None:
    """As `object_fingerprint`, of every value but those in the added rows. NF4 codes may differ between devices."""
    if is_nf4(model):
        return None
    is_fp16 = base_dtype(model) == torch.float16

    def digest(weight: Tensor) -> bytes:
        has_added_rows = added_rows and weight.ndim and len(weight) == added_rows.stop
        values = weight.data[: added_rows.start] if has_added_rows else weight.data
        return tensor_digest(values if is_fp16 else values.bfloat16())

    with ThreadPoolExecutor(THREADS if base_dtype(model) != torch.float32 else 1) as pool:  # each cast is a copy
        digests = list(pool.map(digest, float_weights(model).values()))
    kind = "float16 object" if is_fp16 else "object"
    return {"kind": kind, "digest": hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]}


def _flat(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """What decides the model's function besides its weights, by dotted name."""
    for name, value in settings.items():
        if name in _IGNORED_SETTINGS or name.startswith("_"):
            continue
        yield prefix + name, "set" if isinstance(value, dict) else value
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")


def _sample(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:: max(1, weight.numel() // _SAMPLES)]


def _digest(samples: Iterable[Tensor]) -> str:
    digests = sorted(hashlib.sha256(sample.float().cpu().numpy().tobytes()).digest() for sample in samples)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]
