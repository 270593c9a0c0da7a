"""transformers' GPU kernels for state-space, linear-attention and convolution layers."""

import torch
import transformers
from transformers import PreTrainedModel

from lightning_lora._models.structure import device_of, is_hybrid


def choose_kernels_for(model: PreTrainedModel, device: torch.device) -> None:
    """transformers chooses them for the device that a model loads on, and keeps that choice when it moves."""
    if model.use_kernels:
        model.set_use_kernels(True, device_map={"": device})


def allow_kernel_warnings(model: PreTrainedModel) -> None:
    """transformers says only once that it lacks a kernel, and the silent trials of the model have used that up."""
    if device_of(model).type != "cpu" and is_hybrid(model):
        transformers.logging.warning_once.cache_clear()
