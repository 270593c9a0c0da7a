"""The metrics of a validation or a test: means over all ranks, for all data together and for each loader or source."""

import time
from collections import defaultdict
from collections.abc import Mapping

import torch
from lightning import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor

from lightning_lora._forward.batch import Batch
from lightning_lora._objectives.base import Objective
from lightning_lora._training.accumulation import Totals
from lightning_lora._training.step import Step

_Part = tuple[int, str]  # a loader's index, and the name of a source in it


class Evaluation:
    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.began = time.perf_counter()
        self.loader = 0  # the index of the one that is running
        self._totals: dict[_Part, Totals] = defaultdict(Totals)

    def add_batch(self, step: Step, batch: Batch) -> Totals:
        parts = {source: step.evaluate(rows) for source, rows in batch.by_source().items()}
        for source, totals in parts.items():
            self._totals[self.loader, source or ""] += totals
        return sum(parts.values(), Totals())

    def metrics(self, trainer: Trainer) -> dict[str, Tensor]:
        """By their logged names. Every rank must call this. It is empty if only a subclass's own step has run."""
        if not (totals := self._over_ranks(trainer)):
            return {}
        stage, loaders = ("test", trainer.test_dataloaders) if trainer.testing else ("val", trainer.val_dataloaders)
        names = _loader_names(loaders)
        parts: dict[str, Totals] = defaultdict(Totals)
        for (index, source), part in sorted(totals.items()):
            loader = f"/{names[index]}" if index < len(names) else ""
            for suffix in dict.fromkeys(["", loader, f"{loader}/{source}" if source else ""]):
                parts[suffix] += part
        return {
            f"{stage}/{metric}{suffix}": value
            for suffix, part in parts.items()
            for metric, value in self.objective.validation_metrics(part.means()).items()
        }

    def _over_ranks(self, trainer: Trainer) -> dict[_Part, Totals]:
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
