"""torch's own Transformer layers read some weights directly, which would pass an adapter by."""

from torch import nn

from lightning_lora._models.structure import adapter_layers
from lightning_lora._system.logging import notice


def keep_adapters_in_use(model: nn.Module) -> None:
    encoders = [m for m in model.modules() if isinstance(m, nn.TransformerEncoderLayer) and adapter_layers(m)]
    for layer in encoders:
        layer.register_forward_pre_hook(_do_nothing)  # a layer with a hook never takes the fused inference path
    for stack in (m for m in model.modules() if isinstance(m, nn.TransformerEncoder) and adapter_layers(m)):
        stack.use_nested_tensor = False
    if encoders:
        notice(
            "In eval mode, nn.TransformerEncoderLayer ignores adapters that PEFT has loaded. "
            "Call merge_and_unload() on the PeftModel before you use it."
        )
    if any(isinstance(m, nn.MultiheadAttention) and adapter_layers(m) for m in model.modules()):
        notice("nn.MultiheadAttention never calls its out_proj, so the adapter there does not train.")


def _do_nothing(*_: object) -> None:
    pass
