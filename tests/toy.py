"""A LightningModule that knows nothing of this library."""

import torch
from lightning import LightningModule

from tests import runs


def batches(*factors):
    """One batch for each factor, which multiplies its loss."""
    generator = torch.Generator().manual_seed(0)
    return runs.loader(*((torch.randn(4, 8, generator=generator), factor) for factor in factors))


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.1)


class Toy(LightningModule):
    def __init__(self, make_optimizer=adam):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
        self.make_optimizer = make_optimizer

    def training_step(self, batch, batch_idx=0):
        return (self.net(batch[0]).float() - 1).square().mean() * batch[1]

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())
