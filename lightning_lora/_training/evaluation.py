"""The metrics of a validation or a test: means over all ranks, for all loaders together and for each apart."""

import time
from collections import defaultdict
from collections.abc import Mapping

import torch
from lightning import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor

from lightning_lora._objectives.base import Objective
from lightning_lora._training.accumulation import Totals


class Evaluation:
    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.loader = 0  # the index of the one that is running
        self._totals: dict[int, Totals] = defaultdict(Totals)

    def add(self, batch: Totals) -> None:
        self._totals[self.loader] += batch

    def metrics(self, trainer: Trainer, objective: Objective) -> dict[str, Tensor]:
        """By their logged names. Every rank must call this. It is empty if only a subclass's own step has run."""
        if not (totals := self._over_ranks(trainer)):
            return {}
        stage, loaders = ("test", trainer.test_dataloaders) if trainer.testing else ("val", trainer.val_dataloaders)
        names = _loader_names(loaders)
        parts = {"": sum(totals.values(), Totals())}
        parts |= {f"/{names[index]}": totals[index] for index in sorted(totals) if index < len(names)}
        return {
            f"{stage}/{metric}{suffix}": value
            for suffix, part in parts.items()
            for metric, value in objective.validation_metrics(part.means()).items()
        }

    def _over_ranks(self, trainer: Trainer) -> dict[int, Totals]:
        own = {
            index: Totals({name: total.float().cpu() for name, total in part.sums.items()}, part.units)
            for index, part in self._totals.items()
        }
        ranks = [own] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(ranks, own)
        indices = {index for rank in ranks for index in rank}
        return {index: sum((rank.get(index, Totals()) for rank in ranks), Totals()) for index in indices}


def _loader_names(loaders: object) -> list[str]:
    """The keys of a dict, and for a list the names that Lightning gives. One loader alone has none."""
    combined = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)
    count = len(combined.flattened)
    if isinstance(combined.iterables, Mapping) and len(combined.iterables) == count:
        return [str(name) for name in combined.iterables]
    return [f"dataloader_idx_{index}" for index in range(count)] if count > 1 else []
