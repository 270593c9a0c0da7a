"""An objective's validation sums, added up over batches and ranks."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torchmetrics import Metric


class ValidationTotals(Metric):
    full_state_update = False
    sums: Tensor
    units: Tensor

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = names
        self.add_state("sums", torch.zeros(len(names), dtype=torch.float32), dist_reduce_fx="sum")
        self.add_state("units", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, sums: Mapping[str, Tensor], units: int) -> None:
        self.sums = self.sums + torch.stack([sums[name].float() for name in self.names])
        self.units = self.units + units

    def compute(self) -> dict[str, Tensor]:
        """The means."""
        return dict(zip(self.names, self.sums / self.units, strict=True))
