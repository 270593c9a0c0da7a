"""Seeded prompts and completions, of lengths like those of an instruction data set."""

import math
import random
import string

_WORDS = 400  # so few that the random models' tokenizer makes one token of each
# The median and the most, in words. Between them lengths are log-normal.
_PROMPT, _COMPLETION = (80, 300), (200, 700)
_SPREAD = 0.7


def make_rows(count: int) -> list[dict[str, str]]:
    """They have no system prompt in common, so shared prefixes give us no advantage."""
    generator = random.Random(0)
    words = ["".join(generator.choices(string.ascii_lowercase, k=generator.randint(2, 6))) for _ in range(_WORDS)]

    def text(median: int, most: int) -> str:
        length = min(most, math.ceil(generator.lognormvariate(math.log(median), _SPREAD)))
        return " ".join(generator.choices(words, k=length))

    return [{"prompt": text(*_PROMPT), "completion": text(*_COMPLETION)} for _ in range(count)]
