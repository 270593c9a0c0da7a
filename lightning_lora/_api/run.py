"""`lightning_lora.load`, and the Run that it and `fit` return."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from lightning_lora import commands
from lightning_lora._chat.conversation import is_one_prompt
from lightning_lora._display.console import answering_progress
from lightning_lora._display.tables import Answer, Answers, Checks, Result, ScoreTable, Suspects
from lightning_lora._export.gguf.locate import is_gguf
from lightning_lora._runs.folder import RunFolder
from lightning_lora._system.activity import showing_activities
from lightning_lora._system.files import exists, is_url
from lightning_lora._system.quiet import quiet_libraries
from lightning_lora.commands._opening import NameWithWeights, open_saved
from lightning_lora.commands._options import Name, Opening, Prompt
from lightning_lora.commands._run_settings import unknown_argument
from lightning_lora.errors import UserError

_Result = TypeVar("_Result")


class Run(NameWithWeights):
    """A trained model. Each method takes the options of its command.

    The weights load at the first `generate` or `evaluate`, and stay until `free` or the end of a `with` block.
    A Run stands for its path wherever one is taken, as in `fit(adapter=run)` and `run.evaluate(other_run)`.
    """

    def __init__(
        self,
        path: Name,
        *,
        base: Name | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        name = os.path.expanduser(path)
        is_local = not is_url(name) and os.path.exists(name)
        super().__init__(os.path.abspath(name) if is_local else name)
        self.path = Path(self) if is_local else name
        self._opening: dict[str, Any] = vars(Opening(base, revision, trust_remote_code, allow_pickle))
        self.rewards: object = None  # for `evaluate`: those that `fit` has just run

    def generate(self, prompts: Prompt | Iterable[object] | None = None, **options: Any) -> Answer | Answers:
        """The answer to a text or a conversation, or the answers to a list of those, a DataFrame or a file's Path."""
        prompts = options.pop("prompt", prompts)
        is_one = is_one_prompt(prompts) or (prompts is None and bool(options.get("image")))
        given: dict[str, Any] = {"prompt" if is_one else "prompts": prompts}
        rows = self._call(commands.generate, **given, **options)
        return Answer.of(rows[0]) if is_one else Answers(map(Answer.of, rows))

    def evaluate(self, *others: Name, **options: Any) -> ScoreTable:
        """Scores beside the base's, and beside those of any `others`."""
        if not all(isinstance(other, str | os.PathLike) for other in others):
            raise UserError("evaluate takes its rows as data=.", setting="data")
        with showing_activities(), answering_progress() as on_progress:
            defaults = {"on_progress": on_progress, "rewards": self.rewards}
            return ScoreTable(self._call(commands.evaluate, *others, **defaults | options))

    def audit(self, **options: Any) -> Suspects:
        """The training rows that are most likely wrong."""
        with showing_activities(), answering_progress() as on_progress:
            return Suspects(self._call(commands.audit, **{"on_progress": on_progress} | options))

    def export(self, out: Name, **options: Any) -> Result:
        return Result(self._call(commands.export, out, **options))

    def merge(self, out: Name, **options: Any) -> Result:
        return Result(self._call(commands.merge, out, **options))

    def verify(self, **options: Any) -> Checks:
        """It loads the export anew, with stock libraries."""
        return Checks(self._call(commands.verify, **options))

    def report(self, *others: Name, out: Name | None = None) -> os.PathLike[str]:
        return commands.report(str(self._folder().path), *others, out=out)

    def summary(self) -> Result:
        """The run's summary.json."""
        return Result(self._folder().read_summary())

    def free(self) -> None:
        """Give the model's memory back. It loads again when it is next needed."""
        self.weights.free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def __str__(self) -> str:
        return os.fspath(self)

    def __repr__(self) -> str:
        return f"Run({os.fspath(self)!r})"

    def _repr_html_(self) -> str | None:
        folder = RunFolder(os.fspath(self))
        summary: Mapping[str, object] = folder.read_summary() if exists(folder.config) else {}
        shown = ("finished", "failure", "steps", "tokens", "val_loss_before", "val_loss", "best_step", "adapter")
        return Result({name: summary.get(name) for name in shown})._repr_html_() if summary else None

    def _call(self, command: Callable[..., _Result], /, *words: object, **options: object) -> _Result:
        known = list(inspect.signature(command).parameters)
        if unknown := sorted(options.keys() - known):
            raise UserError(unknown_argument(command.__name__, unknown[0], known), setting=unknown[0])
        opening = {name: value for name, value in self._opening.items() if name in known}
        with quiet_libraries():
            return command(self, *words, **opening | options)

    def _folder(self) -> RunFolder:
        own = RunFolder(os.fspath(self))
        folder = own if exists(own.config) else RunFolder.around(os.fspath(self))
        if folder is None:
            raise UserError(f"{self} is in no run's folder, so it has no summary and no report.")
        return folder


def load(
    path: Name,
    *,
    base: Name | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> Run:
    """Open a run's folder, an adapter, a checkpoint, a merged model, a GGUF file or a hub id. No weights load yet.

    The options are those of the commands, and hold for all of the Run's methods.
    """
    opening = Opening(base, revision, trust_remote_code, allow_pickle)
    if not is_gguf(path) and not exists(RunFolder(path).config):
        open_saved(path, opening)  # says what is wrong with it
    return Run(path, **vars(opening))
