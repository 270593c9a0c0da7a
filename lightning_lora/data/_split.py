"""Which examples are held out for validation, and how often an epoch visits the others."""

from dataclasses import dataclass, replace

import numpy as np

from lightning_lora.data._tokens.cache import Store

_USUAL_SHARE = 0.05
_ENOUGH_ROWS = 50  # to tell a run's steps apart
_SHARE_FOR_ENOUGH = 0.1  # the most that is held out to get them
_SHARE_FOR_LABELS = 0.2  # and to get a row of each label
_ROWS_TO_SPARE_ONE = 3  # of a label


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
class Examples:
    """A number for each."""

    prompts: np.ndarray
    rows: np.ndarray
    labels: np.ndarray | None = None  # where the answers are labels

    def only(self, mask: np.ndarray) -> "Examples":
        return Examples(self.prompts[mask], self.rows[mask], None if self.labels is None else self.labels[mask])


@dataclass(frozen=True)
class HoldOut:
    fraction: float | None  # None for as many rows as validation needs, with the labels in proportion
    max_rows: int
    seed: int
    first_choice: np.ndarray  # the prompts that an earlier stage held out, on which the model is still untrained

    def of_each(self, entries: np.ndarray, examples: Examples) -> np.ndarray:
        """As `of_all`, with each entry's own share. A prompt that one entry holds out is trained on in none."""
        masks = [entries == entry for entry in np.unique(entries)]
        each = replace(self, max_rows=self.max_rows and max(1, self.max_rows // len(masks)))
        held = [examples.prompts[own][each.of_all(examples.only(own))] for own in masks]
        mask = np.isin(examples.prompts, np.concatenate(held))
        return self.of_all(examples) if mask.all() else mask

    def of_all(self, examples: Examples) -> np.ndarray:
        """A mask of the validation examples. Those that share a prompt stay together, and some are left to train on."""
        prompts, rows = examples.prompts, examples.rows
        starts_row = np.concatenate([[True], (rows[1:] != rows[:-1]) | (prompts[1:] != prompts[:-1])])
        groups, firsts, sizes = np.unique(prompts[starts_row], return_index=True, return_counts=True)
        total = int(sizes.sum())
        order = np.random.default_rng(self.seed).permutation(len(groups))
        if self.fraction is not None:
            wanted = round(self.fraction * total)
        elif examples.labels is None:
            wanted = rows_to_hold_out(total, 0)
        else:
            labels = examples.labels[starts_row][firsts[order]]
            order = order[_in_proportion(labels)]
            wanted = rows_to_hold_out(total, len(np.unique(labels)))
        room = wanted = min(wanted, self.max_rows, total - 1)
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


def rows_to_hold_out(total: int, labels: int) -> int:
    enough = min(_ENOUGH_ROWS, _SHARE_FOR_ENOUGH * total)
    for_labels = min(labels, _SHARE_FOR_LABELS * total)
    return round(max(_USUAL_SHARE * total, enough, for_labels))


def _in_proportion(labels: np.ndarray) -> np.ndarray:
    """An order that begins with one row of each label, and goes on by their shares. The rarest labels come last."""
    _, kinds, counts = np.unique(labels, return_inverse=True, return_counts=True)
    ranks = np.empty(len(labels))
    ranks[np.argsort(kinds, kind="stable")] = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.argsort(ranks / counts[kinds] + (counts[kinds] < _ROWS_TO_SPARE_ONE), kind="stable")


def some_rows(examples: Store, count: int, seed: int) -> Store:
    """The examples of `count` rows. A larger count only adds to them."""
    rows = examples.column("row")
    chosen = np.random.default_rng([seed, 2]).permutation(np.unique(rows))[:count]
    return examples.split(np.isin(rows, chosen))[1]
