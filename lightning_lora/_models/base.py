"""The base model of a run, named or given as an object, and what can be known of it before its weights load."""

import hashlib
import os
from functools import cached_property

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora._hub.snapshot import UnavailableError
from lightning_lora._hub.source import ModelSource
from lightning_lora._models.fingerprint import config_settings, files_fingerprint, object_fingerprint
from lightning_lora._models.load import load_skeleton, load_weights, stored_as_nf4
from lightning_lora._models.nf4.quantize import adopt_nf4, base_dtype, cast_base, is_nf4, quantize_nf4
from lightning_lora._models.structure import refuse_adapted
from lightning_lora._system.devices import best_dtype
from lightning_lora._system.logging import notice
from lightning_lora.errors import UserError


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
        self.source = ModelSource(name, revision, trust_remote_code)
        self.path: str | None = (os.path.abspath(name) if self.source.is_folder else name) or None
        self.reloadable = self.path if self.given is None else None  # an object may differ from what its name holds
        self._revision = revision
        self._as_given: dict[str, str] | None = None
        self._allow_pickle = allow_pickle

    @cached_property
    def config(self) -> PreTrainedConfig:
        return self.source.config() if self.given is None else self.given.config

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """The model without adapters. One that is named has no weights here."""
        stored_as_nf4(self.config)
        return load_skeleton(self.source, self.config) if self.given is None else self.given

    @cached_property
    def revision(self) -> str | None:
        """For a hub model, the commit that was loaded."""
        return self.source.commit() if self.given is None else self._revision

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

    @property
    def is_nf4(self) -> bool:
        return stored_as_nf4(self.config) or (self.given is not None and is_nf4(self.given))

    def natural_dtype(self, device: torch.device) -> torch.dtype:
        """What "auto" means. An object keeps its own, since a cast would change the caller's weights."""
        return best_dtype(device) if self.given is None else base_dtype(self.given)

    def load(
        self, quantize: str | None, dtype: torch.dtype, device: torch.device, *, on_host: bool = False
    ) -> PreTrainedModel:
        if self.given is None:
            return load_weights(self.source, quantize, dtype, device, allow_pickle=self._allow_pickle, on_host=on_host)
        adopt_nf4(self.given)
        self._as_given = self._as_given or object_fingerprint(self.given)
        cast_base(self.given, dtype)
        if quantize and not self.is_nf4:
            quantize_nf4(self.given)
        return self.given.train()

    def identity(self) -> dict[str, object]:
        """What a checkpoint keeps in order to know this base again in another dtype or place. Call it after `load`."""
        file = self.source.fetch("config.json") if self.given is None else None
        return {
            "source": files_fingerprint(self.source) if self.given is None else self._as_given,
            "config": config_settings(self.config),
            "config_file": file and hashlib.sha256(file.read_bytes()).hexdigest()[:16],
        }
