"""Callbacks for the stock Lightning Trainer."""

from lightning_lora.callbacks._adapter_export import AdapterExport
from lightning_lora.callbacks._graceful_checkpoint import GracefulCheckpoint
from lightning_lora.callbacks._loss_scaling import LossScaling
from lightning_lora.callbacks._phase_profiler import PhaseProfiler
from lightning_lora.callbacks._sample_generations import SampleGenerations
from lightning_lora.callbacks._task_metrics import TaskMetrics
from lightning_lora.callbacks._warmup_cosine import WarmupCosine

__all__ = [
    "AdapterExport",
    "GracefulCheckpoint",
    "LossScaling",
    "PhaseProfiler",
    "SampleGenerations",
    "TaskMetrics",
    "WarmupCosine",
]
