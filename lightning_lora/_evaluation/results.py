"""One model's evaluation as JSON-ready data: a row for each answer, and a summary."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from lightning_lora._chat.prompter import Prompter
from lightning_lora._evaluation.answers import PREFIXES, answer_key
from lightning_lora._evaluation.cases import Case, were_trained
from lightning_lora._evaluation.images import thumbnails
from lightning_lora._evaluation.label_errors import label_errors
from lightning_lora._evaluation.metrics import Reply
from lightning_lora._evaluation.names import REWARD, lead_metric
from lightning_lora._evaluation.ranking import Ranking
from lightning_lora._evaluation.reward_scores import RewardScores
from lightning_lora._evaluation.scoring import Scorer, Scores
from lightning_lora._generation.complete import Completion
from lightning_lora._inference.model import answer_fields
from lightning_lora._stored.run_record import PromptSet
from lightning_lora._system.types import Json

Side = Literal["tuned", "base", "prompted", "constrained", "shuffled"]

_WRONG_LISTED = 20
_LABELS_IN_A_TABLE = 100


@dataclass
class Answered:
    """One model's answers to the cases."""

    keys: Sequence[str]
    completions: Sequence[Completion]
    scores: Scores
    ranking: Ranking | None = None  # where the rows are preference pairs
    rewards: RewardScores = field(default_factory=lambda: RewardScores({}))
    best_reward: float | None = None  # of any model's answers, where the user's own rewards judge them

    @classmethod
    def of(
        cls, keys: Sequence[str], completions: Sequence[Completion], scorer: Scorer, prompter: Prompter
    ) -> "Answered":
        return cls(keys, completions, scorer.score(replies_of(completions, prompter)))

    @property
    def values(self) -> dict[str, float]:
        return self.rewards.values | (self.ranking.values if self.ranking else {}) | self.scores.values

    @property
    def metric_rows(self) -> dict[str, int]:
        pairs = {name: len(verdicts) for name, verdicts in self.ranking.verdicts.items()} if self.ranking else {}
        rewarded = {name: len(values) for name, values in self.rewards.known.items()}
        return rewarded | pairs | {name: len(measure.rows) for name, measure in self.scores.scorer.measures.items()}

    def intervals(self, other: "Answered") -> dict[str, list[float] | None]:
        """On this model's scores minus the other's."""
        found = self.ranking.intervals(other.ranking) if self.ranking and other.ranking else {}
        found = self.rewards.intervals(other.rewards) | found
        return found | {name: ends and list(ends) for name, ends in self.scores.intervals(other.scores).items()}

    def is_right(self, index: int) -> bool | None:
        """None for a row that nothing can judge."""
        name, score = self.verdict(index)
        if name == REWARD:
            return None if math.isnan(score) else score == self.best_reward
        return score == 1 if self.scores.scorer.targets[index].references else None

    def verdict(self, index: int) -> tuple[str, float]:
        """What judges an answer, and its score."""
        if self.best_reward is None:
            return self.scores.verdict(index)
        return REWARD, self.rewards.by_name[REWARD][index]

    def row(self, index: int) -> Json:
        scores = self.rewards.of_row(index) | self.scores.by_row[index]
        judged = {"right": self.is_right(index), "scores": scores, "key": self.keys[index]}
        return answer_fields(self.completions[index]) | judged


def replies_of(completions: Sequence[Completion], prompter: Prompter) -> list[Reply]:
    """An answer that is cut off in its reasoning is empty."""
    return [
        Reply(
            prompter.final_text(one.text) if one.finished or not prompter.is_still_thinking(one.text) else "",
            one.finished,
        )
        for one in completions
    ]


@dataclass
class Results:
    cases: Sequence[Case]
    sides: Mapping[Side, Answered]
    trained_prompts: PromptSet | None  # None where they are not known
    seen_left_out: int  # prompts that are no cases, since they were trained on
    trained_labels: Sequence[str]
    prompter: Prompter

    def __post_init__(self) -> None:
        self.tuned = self.sides["tuned"]
        self.base = self.sides.get("base")

    @cached_property
    def rows(self) -> list[Json]:
        rows = []
        is_seen = were_trained([case.key for case in self.cases], self.trained_prompts or PromptSet())
        for index, case in enumerate(self.cases):
            row: Json = {"place": case.place} | ({} if case.id is None else {"id": str(case.id)})
            row |= {"prompt": case.prompt, "references": case.references}
            row["in_training"] = None if self.trained_prompts is None else is_seen[index]
            row["judged_by"] = self.tuned.verdict(index)[0]
            for side, answered in self.sides.items():
                row |= {PREFIXES[side] + name: value for name, value in answered.row(index).items()}
            rows.append(row)
        return rows

    def summary(self) -> Json:
        tuned, base = self.tuned.scores, self.base and self.base.scores
        wrong = sorted((index for index, row in enumerate(self.rows) if row["right"] is False), key=self._worst_first)
        labels = tuned.scorer.labels if self.tuned.best_reward is None else None
        errors = labels and self._label_errors(labels.names)
        prompted, constrained = self.sides.get("prompted"), self.sides.get("constrained")
        shuffled = self.sides.get("shuffled")
        if labels is not None and len(labels.names) > _LABELS_IN_A_TABLE:
            labels = None
        seen_scored = sum(bool(row["in_training"]) for row in self.rows)
        is_checked = self.trained_prompts is not None or self.seen_left_out
        return {
            "rows": len(self.cases),
            "references": sum(len(case.references) for case in self.cases),
            "in_training": self.seen_left_out + seen_scored if is_checked else None,
            "includes_seen": bool(seen_scored),
            "rows_digest": answer_key([[case.key.plain, case.references] for case in self.cases], []),
            "lead": lead_metric(self.tuned.values),
            "tuned": self.tuned.values,
            "prompted": prompted and {"scores": prompted.values, "intervals": self.tuned.intervals(prompted)},
            "constrained": constrained and {"scores": constrained.values},
            "shuffled": shuffled and {"scores": shuffled.values, "intervals": self.tuned.intervals(shuffled)},
            "base": self.base and self.base.values,
            "intervals": self.base and self.tuned.intervals(self.base),
            "metric_rows": self.tuned.metric_rows,
            "confusion": labels
            and {"labels": labels.names, "tuned": tuned.confusion(), "base": base and base.confusion()},
            "label_errors": errors,
            "wrong": len(wrong),
            "wrong_where_base_is_right": base and sum(bool(self.rows[index]["base_right"]) for index in wrong),
            "wrong_answers": [self._with_thumbnails(index) for index in wrong[:_WRONG_LISTED]],
        }

    def _with_thumbnails(self, index: int) -> Json:
        shown = thumbnails(self.cases[index].ids, self.prompter)
        return self.rows[index] | ({"thumbnails": shown} if shown else {})

    def _label_errors(self, of_rows: Sequence[str]) -> Json:
        """An answer may be a label of training that none of these rows has."""
        scores = self.tuned.scores
        names = [*of_rows, *sorted({*self.trained_labels} - {*of_rows})]
        indices = {name: index for index, name in enumerate(names)}
        rows = zip(scores.scorer.measures["macro_f1"].rows, scores.statistics["macro_f1"], strict=True)
        return label_errors(
            names, [(indices.get(scores.replies[row].text, len(names)), true) for row, (_, true) in rows]
        )

    def _worst_first(self, index: int) -> tuple[bool, float]:
        """Those that the base got right come first, and then the lowest scores."""
        return not self.rows[index].get("base_right"), self.tuned.verdict(index)[1]
