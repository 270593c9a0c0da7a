"""Who runs, and with which settings."""

from dataclasses import dataclass, field
from importlib.util import find_spec

from benchmarks.speed.job import ROWS_A_STEP, Settings

_CPU_PASS_TOKENS = 480  # the peers were slower in passes of 200 tokens, and in passes of 1,700
# cuDNN's attention builds a graph for each new shape, which would fill a short run. Without it SDPA builds nothing.
_NO_CUDNN: Settings = {"cudnn_attention": False}
_TRL_ON_CUDA: Settings = {
    **_NO_CUDNN,
    "attention": "quickest",
    "pad_to_multiple_of": None,  # TRL rounds lengths up only for cuDNN's sake
    "use_liger_kernel": find_spec("liger_kernel") is not None,
    "optim": "adamw_torch_fused",
    "logging_nan_inf_filter": False,  # it waits for the GPU in every pass
}


@dataclass(frozen=True)
class Contender:
    module: str
    settings: Settings = field(default_factory=dict)
    tuned: bool = False  # whether a peer's passes get the size that is quickest
    cpu_settings: Settings = field(default_factory=dict)
    cuda_settings: Settings = field(default_factory=dict)
    by_default_on_cpu: bool = True

    @property
    def is_ours(self) -> bool:
        return self.module == "ours"

    def settings_for(self, device: str, mean_length: float) -> Settings:
        """On a CPU the peers are quickest in small passes. A GPU gets the whole step at once."""
        if not self.tuned:
            return dict(self.settings)
        if device != "cpu":
            return {**self.settings, **self.cuda_settings, "micro_batch": ROWS_A_STEP}
        fitting = [rows for rows in (1, 2, 4, ROWS_A_STEP) if rows * mean_length <= _CPU_PASS_TOKENS]
        return {**self.settings, **self.cpu_settings, "micro_batch": max(fitting, default=1)}


CONTENDERS = {
    "ours": Contender("ours"),
    "ours-checkpointing": Contender("ours", {"model.activation_checkpointing": True}),
    "trl-defaults": Contender("trl_peft"),
    "trl-best": Contender(
        "trl_peft",
        {"activation_checkpointing": False},
        tuned=True,
        cpu_settings={"padding_free": True, "keep_freed_memory": True},
        cuda_settings={**_TRL_ON_CUDA, "padding_free": True},
    ),
    # Without FlashAttention a padding-free pass attends over all its tokens, so on a GPU padding may be quicker.
    "trl-padded": Contender(
        "trl_peft",
        {"activation_checkpointing": False},
        tuned=True,
        cpu_settings={"keep_freed_memory": True},
        cuda_settings=_TRL_ON_CUDA,
        by_default_on_cpu=False,
    ),
    "litgpt": Contender("litgpt_lora", tuned=True, cpu_settings={"keep_freed_memory": True}, cuda_settings=_NO_CUDNN),
    "peft-lightning": Contender(
        "peft_lightning", tuned=True, cpu_settings={"keep_freed_memory": True}, cuda_settings=_NO_CUDNN
    ),
}


def default_contenders(device: str) -> list[str]:
    return [name for name, contender in CONTENDERS.items() if device != "cpu" or contender.by_default_on_cpu]
