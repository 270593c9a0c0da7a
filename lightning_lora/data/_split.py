"""Which examples are held out for validation, and how often an epoch visits the others."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Mix:
    """An epoch visits each example of an entry `weight` times. For a fraction, the examples take turns over epochs."""

    entries: np.ndarray  # the index of each example's entry
    weights: list[float]

    def __len__(self) -> int:
        return sum(count for _, count in self._parts())

    def examples(self, seed: int, epoch: int) -> np.ndarray:
        """The indices of an epoch's examples, entry after entry."""
        chosen = []
        for number, (members, count) in enumerate(self._parts()):
            repeats, rest = divmod(count, len(members))
            turns = np.random.default_rng([seed, number, 1]).permutation(members)
            extra = np.sort(turns.take(np.arange(epoch * rest, (epoch + 1) * rest), mode="wrap"))
            chosen += [np.tile(members, repeats), extra]
        return np.concatenate(chosen)

    def _parts(self) -> list[tuple[np.ndarray, int]]:
        parts = [(np.flatnonzero(self.entries == entry), weight) for entry, weight in enumerate(self.weights)]
        return [(members, max(1, round(weight * len(members)))) for members, weight in parts if len(members)]


@dataclass(frozen=True)
class HoldOut:
    fraction: float
    max_rows: int
    seed: int
    first_choice: np.ndarray  # the prompts that an earlier stage held out, on which the model is still untrained

    def of_each(self, entries: np.ndarray, prompts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """As `of_all`, with each entry's own share. A prompt that one entry holds out is trained on in none."""
        masks = [entries == entry for entry in np.unique(entries)]
        each = replace(self, max_rows=self.max_rows and max(1, self.max_rows // len(masks)))
        held = [prompts[own][each.of_all(prompts[own], rows[own])] for own in masks]
        mask = np.isin(prompts, np.concatenate(held))
        return self.of_all(prompts, rows) if mask.all() else mask

    def of_all(self, prompts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """A mask of the validation examples. Those that share a prompt stay together, and some are left to train on."""
        starts_row = np.concatenate([[True], (rows[1:] != rows[:-1]) | (prompts[1:] != prompts[:-1])])
        groups, sizes = np.unique(prompts[starts_row], return_counts=True)
        total = int(sizes.sum())
        room = wanted = min(round(self.fraction * total), self.max_rows, total - 1)
        order = np.random.default_rng(self.seed).permutation(len(groups))
        order = order[np.argsort(~np.isin(groups[order], self.first_choice), kind="stable")]
        chosen = []
        for group in order:
            if not room:
                break
            if sizes[group] <= room:
                chosen.append(group)
                room -= sizes[group]
        if wanted and not chosen and sizes.min() <= min(self.max_rows, total / 2):
            chosen.append(sizes.argmin())
        return np.isin(prompts, groups[chosen])
