"""The contenders and their settings."""

from dataclasses import dataclass, field, replace
from importlib.util import find_spec

from benchmarks.speed.job import ROWS_A_STEP, Settings

_CPU_PASS_TOKENS = 480  # per micro-batch; the peers were slower at both 200 and 1,700 tokens
# cuDNN attention builds a graph for each new shape, which would dominate a short run. Other SDPA backends do not.
_NO_CUDNN: Settings = {"cudnn_attention": False}
_UNSLOTH_ON_CUDA: Settings = {
    **_NO_CUDNN,
    "pad_to_multiple_of": None,  # TRL rounds lengths up only for cuDNN's sake
    "optim": "adamw_torch_fused",
    "logging_nan_inf_filter": False,  # it synchronises with the GPU in every micro-batch
}
_TRL_ON_CUDA: Settings = {
    **_UNSLOTH_ON_CUDA,
    "attention": "quickest",
    "use_liger_kernel": find_spec("liger_kernel") is not None,
}


@dataclass(frozen=True)
class Contender:
    module: str
    settings: Settings = field(default_factory=dict)
    tuned: bool = False  # whether to give a peer its fastest micro-batch size
    cpu_settings: Settings = field(default_factory=dict)
    cuda_settings: Settings = field(default_factory=dict)
    by_default: bool = True
    by_default_on_cpu: bool = True

    @property
    def is_ours(self) -> bool:
        return self.module == "ours"

    def settings_for(self, device: str, mean_length: float) -> Settings:
        """On a CPU the peers are fastest with small micro-batches. A GPU gets the whole batch at once."""
        if not self.tuned:
            return dict(self.settings)
        if device != "cpu":
            return {**self.settings, **self.cuda_settings, "micro_batch": ROWS_A_STEP}
        fitting = [rows for rows in (1, 2, 4, ROWS_A_STEP) if rows * mean_length <= _CPU_PASS_TOKENS]
        return {**self.settings, **self.cpu_settings, "micro_batch": max(fitting, default=1)}


_UNSLOTH = Contender(
    "unsloth_lora", tuned=True, cpu_settings={"keep_freed_memory": True}, cuda_settings=_UNSLOTH_ON_CUDA
)
_PEFT = Contender("peft_lightning", tuned=True, cpu_settings={"keep_freed_memory": True}, cuda_settings=_NO_CUDNN)

CONTENDERS = {
    "ours": Contender("ours"),
    "ours-python": Contender("ours", {"through": "python"}, by_default=False),
    "ours-checkpointing": Contender("ours", {"model.activation_checkpointing": True}),
    "ours-dora": Contender("ours", {"model.dora": True}, by_default=False),
    "trl-defaults": Contender("trl_peft"),
    "trl-best": Contender(
        "trl_peft",
        {"activation_checkpointing": False},
        tuned=True,
        cpu_settings={"padding_free": True, "keep_freed_memory": True},
        cuda_settings={**_TRL_ON_CUDA, "padding_free": True},
    ),
    # Without FlashAttention padding-free attention scores all token pairs, so on a GPU padding may be faster.
    "trl-padded": Contender(
        "trl_peft",
        {"activation_checkpointing": False},
        tuned=True,
        cpu_settings={"keep_freed_memory": True},
        cuda_settings=_TRL_ON_CUDA,
        by_default_on_cpu=False,
    ),
    "trl-lean": Contender("trl_peft", {"activation_checkpointing": False, "micro_batch": 1}, by_default=False),
    "unsloth": _UNSLOTH,
    "unsloth-compiled": replace(_UNSLOTH, settings={"compile": True}, by_default=False),
    "litgpt": Contender("litgpt_lora", tuned=True, cpu_settings={"keep_freed_memory": True}, cuda_settings=_NO_CUDNN),
    "peft-compiled": replace(_PEFT, settings={"torch_compile": True}, by_default=False),
    "peft-lightning": _PEFT,
}


def default_contenders(device: str) -> list[str]:
    return [
        name
        for name, contender in CONTENDERS.items()
        if contender.by_default and (device != "cpu" or contender.by_default_on_cpu)
    ]
