"""Where an evaluation is kept if no file is named. One never replaces another of other rows or other options."""

import hashlib
import json
import os
import re
from pathlib import Path, PurePath
from typing import NamedTuple

from lightning_lora._runs.folder import RunFolder
from lightning_lora._system.files import AnyPath, exists, is_url, read_json, to_path, write_json
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.data._readers.entries import has_only_paths, with_absolute_paths
from lightning_lora.errors import UserError


class Destination(NamedTuple):
    answers: AnyPath
    identity: str  # a digest of the model's place, the rows' place and the options

    @classmethod
    def choose(
        cls, model_name: str, run: RunFolder | None, split: str, data: object, options: Json, content: object
    ) -> "Destination":
        """Never inside a model's folder: that gets shared, and the answers hold the user's rows.

        Rows in memory have no place, so they are known by their `content`.
        """
        model = to_path(model_name) if is_url(model_name) else Path(os.path.abspath(model_name))
        label = _file_name(model.name.removesuffix(".ckpt"))
        rows = (
            split
            if data is None
            else _file_name(PurePath(data).stem)
            if isinstance(data, str | os.PathLike)
            else "rows"
        )
        if run is not None:
            folder, place = run.evaluations, str(model).removeprefix(str(run.path))  # a run may be moved
            name = rows if model == run.adapter else f"{rows}-{label}"
        elif Path.cwd().is_relative_to(str(model)):
            raise UserError(
                f"The answers hold your rows, so they are not written into the model's folder. Give {setting('out')}."
            )
        else:
            folder, place, name = Path("evaluation"), str(model), f"{label}-{rows}"
        source = with_absolute_paths(data) if data is None or has_only_paths(data) else content
        identity = hashlib.sha256(json.dumps([place, split, source, options], default=str).encode()).hexdigest()[:8]
        plain, marked = (cls(folder / f"{stem}.jsonl", identity) for stem in (name, f"{name}-{identity}"))
        if not options and plain.is_free() and not exists(marked.results):
            return plain
        if not marked.is_free():
            raise UserError(f"{marked.results} is not as evaluate wrote it. Move it, or give {setting('out')}.")
        return marked

    @property
    def results(self) -> AnyPath:
        return self.answers.with_suffix(".json")

    def is_free(self) -> bool:
        try:
            return not exists(self.results) or read_json(self.results).get("identity") == self.identity
        except (UserError, OSError):
            return False

    def read_results(self) -> Json:
        return read_json(self.results) if exists(self.results) else {}

    def write_results(self, summary: Json) -> None:
        figures = {name: value for name, value in summary.items() if name not in ("below_minimum", "against_first")}
        write_json(self.results, figures | {"identity": self.identity})


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text).strip("._") or "rows"
