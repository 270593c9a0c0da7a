"""The auxiliary loss by which a mixture of experts keeps its routers balanced. The model itself computes it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_lora._models.modes import evaluating
from lightning_lora._models.structure import device_of
from lightning_lora._objectives.base import Sums
from lightning_lora._system.logging import notice, quietly
from lightning_lora.errors import UserError

_NAME = "router_aux_loss"
_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")


def asks_for_router_loss(model: nn.Module) -> bool:
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))  # type: ignore[operator, union-attr]


@dataclass(frozen=True)
class RouterLoss:
    coefficient: float

    @classmethod
    def of(cls, model: nn.Module) -> "RouterLoss | None":
        """What the model adds to its cross-entropy, as a call on two tokens shows."""
        if not asks_for_router_loss(model):
            return None
        ids = torch.arange(2, device=device_of(model))[None]
        with evaluating(model), quietly(), torch.autocast(ids.device.type, enabled=False):
            output = model(input_ids=ids, labels=ids, use_cache=False, return_dict=True)

        name = type(model).__name__
        if not isinstance(auxiliary := getattr(output, "aux_loss", None), Tensor):
            notice(f"output_router_logits is set, but transformers computes no auxiliary loss for {name}.")
            return None
        cross_entropy = F.cross_entropy(output.logits[0, 0].float(), ids[0, 1])
        owners = (model, model.config.get_text_config())  # type: ignore[operator, union-attr]
        for coefficient in (getattr(owner, key, None) for owner in owners for key in _COEFFICIENTS):
            if coefficient is not None and torch.isclose(cross_entropy + coefficient * auxiliary, output.loss):
                return cls(coefficient)
        raise UserError(
            f"{name} has an auxiliary loss, but no router_aux_loss_coef explains what it adds to its loss. "
            "Set output_router_logits to false in its config to train without it."
        )

    def added_to(self, sums: Sums, auxiliary: Tensor) -> Sums:
        if _NAME in sums:
            raise UserError(f"compute_loss returned {_NAME!r}, which is a built-in metric. Give yours another name.")
        return sums | {"loss": sums["loss"] + self.coefficient * auxiliary, _NAME: auxiliary.detach()}
