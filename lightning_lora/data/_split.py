"""Holding rows out for validation."""

import numpy as np


def held_out(prompts: np.ndarray, rows: np.ndarray, fraction: float, max_rows: int, seed: int) -> np.ndarray:
    """A mask of the validation examples. Those that share a prompt stay together, and some are left to train on."""
    starts_row = np.concatenate([[True], (rows[1:] != rows[:-1]) | (prompts[1:] != prompts[:-1])])
    groups, sizes = np.unique(prompts[starts_row], return_counts=True)
    total = int(sizes.sum())
    room = wanted = min(round(fraction * total), max_rows, total - 1)
    chosen = []
    for group in np.random.default_rng(seed).permutation(len(groups)):
        if not room:
            break
        if sizes[group] <= room:
            chosen.append(group)
            room -= sizes[group]
    if wanted and not chosen and sizes.min() <= min(max_rows, total / 2):
        chosen.append(sizes.argmin())
    return np.isin(prompts, groups[chosen])
