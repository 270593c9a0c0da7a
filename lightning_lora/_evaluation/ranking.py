"""Held-out preference pairs, and the share of them in which a model finds the chosen answer the likelier."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from lightning_lora._chat.image_processing import keyed
from lightning_lora._chat.messages import Chat
from lightning_lora._chat.render import ChatRenderer
from lightning_lora._chat.values import BadRowError
from lightning_lora._evaluation.intervals import difference_of_shares
from lightning_lora._evaluation.names import RANKING
from lightning_lora._forward.batch import Row
from lightning_lora.data._formats.row import Preference
from lightning_lora.data._selection import Selection
from lightning_lora.data._tokens.examples import Example, ids_and_labels
from lightning_lora.data._tokens.preferences import tokenize_answers, why_useless

PairKey = tuple[int, int]  # the rows of the chosen answer and of the rejected one


def read_pairs(selection: Selection, renderer: ChatRenderer, max_length: int) -> dict[PairKey, list[Row]]:
    """Without those that training would drop."""
    pairs: dict[PairKey, list[Row]] = {}
    for key, preference in _preferences(selection):
        with suppress(BadRowError):
            answers = tokenize_answers(renderer, preference, max_length, "assistant", set())
            if why_useless(preference, answers) is None:
                group = len(pairs)
                sides = enumerate(filter(None, answers))
                pairs[key] = [_row(side, renderer, group, 2 * group + at) for at, side in sides]
    return pairs


def _row(answer: Example, renderer: ChatRenderer, group: int, index: int) -> Row:
    ids, labels = ids_and_labels(answer.coded())
    return Row(keyed(ids, answer.photos, renderer.images), labels, group, index)


@dataclass
class Ranking:
    verdicts: dict[str, list[bool]]  # by metric, for each pair

    @classmethod
    def of(cls, pairs: Sequence[Sequence[Row]], log_probs: Mapping[int, float]) -> "Ranking":
        """`log_probs` are by each row's index."""
        summed = [[log_probs[row.index] for row in pair] for pair in pairs]
        per_token = [[log_probs[row.index] / len(row.supervised) for row in pair] for pair in pairs]
        verdicts = ([chosen > rejected for chosen, rejected in scores] for scores in (summed, per_token))
        return cls(dict(zip(RANKING, verdicts, strict=True)))

    @property
    def values(self) -> dict[str, float]:
        return {name: fmean(verdicts) for name, verdicts in self.verdicts.items()}

    def intervals(self, other: "Ranking") -> dict[str, list[float] | None]:
        return {name: list(difference_of_shares(own, other.verdicts[name])) for name, own in self.verdicts.items()}


def _preferences(selection: Selection) -> Iterator[tuple[PairKey, Preference]]:
    """Rows with a label make pairs where one prompt has answers of both kinds."""
    labelled: dict[str, tuple[list[tuple[int, Chat]], list[tuple[int, Chat]]]] = defaultdict(lambda: ([], []))
    for row, preference in selection.preferences():
        if None not in preference:
            yield (row, row), preference
        elif isinstance(chat := preference.chosen or preference.rejected, Chat):
            prompt = ascii([chat.messages[: chat.learned_turns()[0]], chat.tools])
            labelled[prompt][preference.chosen is None].append((row, chat))
    for desirable, undesirable in labelled.values():
        for (first, chosen), (second, rejected) in zip(desirable, undesirable, strict=False):
            yield (first, second), Preference(chosen, rejected)
