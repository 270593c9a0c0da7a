"""The types in the commands' signatures. Importing them takes no time, so a command's help is quick."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeAlias

SEVERAL = "several"  # marks an option whose flag takes several values

Name: TypeAlias = str | os.PathLike[str]
Prompt: TypeAlias = str | Sequence[Mapping[str, object]]
Rows: TypeAlias = Iterable[object] | Mapping[str, object]
Metric: TypeAlias = str | Callable[..., object]
Metrics: TypeAlias = Annotated[Metric | Sequence[Metric] | None, SEVERAL]


@dataclass(frozen=True)
class Opening:
    """How to find a saved model's base."""

    base: Name | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False
