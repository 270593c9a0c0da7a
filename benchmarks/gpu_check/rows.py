"""Seeded prompts and completions, with lengths like those of an instruction dataset."""

import math
import random
import string

_WORDS = 400  # few enough that the random models' tokenizer gives each word one token
# The median and maximum length in words. Lengths are log-normal.
_PROMPT, _COMPLETION = (80, 300), (200, 700)
_SPREAD = 0.7


def make_rows(count: int) -> list[dict[str, str]]:
    """The rows have no common system prompt, so shared prefixes give us no advantage."""
    generator = random.Random(0)
    words = ["".join(generator.choices(string.ascii_lowercase, k=generator.randint(2, 6))) for _ in range(_WORDS)]

    def text(median: int, most: int) -> str:
        length = min(most, math.ceil(generator.lognormvariate(math.log(median), _SPREAD)))
        return " ".join(generator.choices(words, k=length))

    return [{"prompt": text(*_PROMPT), "completion": text(*_COMPLETION)} for _ in range(count)]
