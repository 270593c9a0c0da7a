"""Where a classifier goes wrong: answers that are no label, the worst labels and the commonest confusions."""

from collections import Counter
from collections.abc import Sequence

from lightning_lora._system.types import Json

_LISTED = 5


def label_errors(names: Sequence[str], pairs: Sequence[tuple[int, int]]) -> Json:
    """Each pair is the index of the answered label and of the true one. `len(names)` stands for any other answer."""
    rows = Counter(true for _, true in pairs)
    wrong = [(given, true) for given, true in pairs if given != true]
    missed = Counter(true for _, true in wrong)
    worst = sorted(missed, key=lambda true: (-missed[true] / rows[true], -rows[true], true))
    confused = Counter(pair for pair in wrong if pair[0] != len(names))
    return {
        "rows": len(pairs),
        "no_label": len(wrong) - confused.total(),
        "worst": [
            {"label": names[true], "right": rows[true] - missed[true], "rows": rows[true]} for true in worst[:_LISTED]
        ],
        "confusions": [
            {"reference": names[true], "answer": names[given], "rows": count}
            for (given, true), count in confused.most_common(_LISTED)
        ],
    }
