"""The file that `generate` writes. Until it is whole, its rows are kept beside it, for a second run to go on from."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic

from lightning_lora._system.files import AnyPath, check_writable, exists, write_text
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

_OWN_FIELDS = {"prompt", "answer", "finished"}
_OTHER_FIELDS = {"confidence", "base_answer", "base_finished", "base_confidence", "id", "reference"}
_OF_AN_ANSWER = ("answer", "finished", "confidence")
_KEY = "key"  # in a row of the partial file: of the model, the settings and the prompt


def json_line(row: Json) -> str:
    return json.dumps(row, default=str) + "\n"


class AnswersFile:
    """It refuses to replace any file but an earlier one of its kind."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        self._partial = path.with_name(f"{path.name}.partial")
        self._rows: list[Json] = []
        self._save_at = 0.0
        check_writable(path.parent)
        if exists(path) and not path.is_file():
            raise UserError(f"{path} is not a regular file. {setting('out')} names the JSONL file for the answers.")
        _read(path, _OWN_FIELDS)
        self._kept = _read(self._partial, _OWN_FIELDS | {_KEY})

    def resume(self, keys: Sequence[str]) -> list[Json]:
        """The answers to the first prompts, where an interrupted run had these `keys` for them too."""
        self._keys = keys
        answers = []
        for row, key in zip(self._kept, keys, strict=False):
            if row[_KEY] != key:
                break
            answers.append({name: value for name, value in row.items() if name.endswith(_OF_AN_ANSWER)})
        if answers:
            notice(f"{len(answers):,} of the {len(keys):,} answers are taken from {self._partial}.")
        return answers

    def add(self, row: Json) -> None:
        self._rows.append(row)
        if monotonic() >= self._save_at and len(self._rows) > len(self._kept):
            self._save()

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._rows:
                with suppress(OSError):
                    self._save()
                    notice(
                        f"{len(self._rows):,} answers are kept in {self._partial}. The same command goes on from there."
                    )
            raise
        write_text(self.path, "".join(map(json_line, self._rows)))
        self._partial.unlink(missing_ok=True)

    def _save(self) -> None:
        began = monotonic()
        rows = (row | {_KEY: key} for row, key in zip(self._rows, self._keys, strict=False))
        write_text(self._partial, "".join(map(json_line, rows)))
        self._save_at = began + 50 * (monotonic() - began)  # it is written whole, so a long one less often


def _read(file: AnyPath, fields: set[str]) -> list[Json]:
    if not exists(file):
        return []
    rows = []
    with file.open("rb") as opened:
        lines = iter(lambda: opened.readline(2**26), b"")  # a file of weights may have no line break
        for line in filter(bytes.strip, lines):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict) or not fields <= row.keys() <= fields | _OTHER_FIELDS:
                raise UserError(
                    f"{file} exists, and generate did not write it. Move it, or give another {setting('out')}."
                )
            rows.append(row)
    return rows
