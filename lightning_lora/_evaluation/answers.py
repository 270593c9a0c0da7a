"""Answering many prompts in batches, and keeping the answers so that an interrupted evaluation goes on."""

import hashlib
import json
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from lightning_lora._export.peft_config import CONFIG_FILE, WEIGHTS_FILE
from lightning_lora._export.saved import GENERATION_FILE, SavedModel
from lightning_lora._generation.complete import Completion, Prompts
from lightning_lora._generation.completer import Completer
from lightning_lora._generation.continuous import Limits
from lightning_lora._generation.request import Sampling
from lightning_lora._hub.source import ModelSource
from lightning_lora._models.identity import weights_digest
from lightning_lora._system.files import AnyPath, check_writable, exists, read_json, sha256, write_json, write_text
from lightning_lora._system.spelling import setting
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

_PROMPT_TOKENS_PER_ROW = 256
PREFIXES = {"tuned": ""} | {side: f"{side}_" for side in ("base", "prompted", "constrained", "shuffled")}  # in a row


def longest_first(prompts: Mapping[int, Sequence[int]]) -> list[int]:
    """Their keys. Prompts of similar length then run together."""
    return sorted(prompts, key=lambda key: len(prompts[key]), reverse=True)


def batch_limits(size: int) -> Limits:
    """Fewer prompts share a batch if they are long."""
    return Limits(size, prompt_tokens=size * _PROMPT_TOKENS_PER_ROW)


def batches(prompts: Mapping[int, Sequence[int]], size: int) -> Iterator[list[int]]:
    """The keys of the prompts, in fixed batches within `batch_limits`."""
    left = longest_first(prompts)
    start = 0
    while start < len(left):
        count = max(1, min(size, size * _PROMPT_TOKENS_PER_ROW // len(prompts[left[start]])))
        yield left[start : start + count]
        start += count


def model_identities(saved: SavedModel, *, with_base: bool) -> dict[bool, list[object]]:
    """By whether it is the base's. An identity differs between any two models that may answer differently."""

    def digests(*names: str) -> list[object]:
        return [sha256(file) for name in names if (file := saved.folder / name).exists()]

    if not saved.is_adapter:
        return {False: _weights_identity(saved.source)} | ({True: _weights_identity(saved.base)} if with_base else {})
    base = _weights_identity(saved.base) + digests(GENERATION_FILE)
    return {False: base + digests(CONFIG_FILE, WEIGHTS_FILE)} | ({True: base} if with_base else {})


def _weights_identity(source: ModelSource) -> list[object]:
    if not source.is_folder:
        return [source.name, source.commit()]
    configs = filter(None, map(source.fetch, ("config.json", GENERATION_FILE)))
    return [weights_digest(source) or secrets.token_hex(), *map(sha256, configs)]


def answer_key(settings: object, prompt: Sequence[int]) -> str:
    return hashlib.sha256(json.dumps([settings, prompt]).encode()).hexdigest()[:20]


class AnswerFile:
    """A JSONL file of scored answers. Until it is written, the answers so far are kept beside it."""

    def __init__(self, path: AnyPath) -> None:
        self.path, self._partial = path, path.with_name(f"{path.name}.partial")
        check_writable(path.parent)
        self.known: dict[str, Completion] = {}
        self._unsaved = False
        self._save_at = 0.0
        for file, read in ((path, self._read_finished), (self._partial, self._read_partial)):
            try:
                if exists(file):
                    read()
            except (KeyError, TypeError, ValueError, OSError):
                raise UserError(
                    f"{file} exists, and is not as evaluate writes it. Move it, or give another {setting('out')}."
                ) from None

    def add(self, answers: Mapping[str, Completion]) -> None:
        self.known |= answers
        self._unsaved |= bool(answers)
        if time.monotonic() >= self._save_at:
            self._save()

    @contextmanager
    def keeping_progress(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._save()

    def write(self, rows: Sequence[Json]) -> None:
        lines = "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
        write_text(self.path, lines.encode(errors="backslashreplace").decode())
        if exists(self._partial):
            self._partial.unlink()

    def _save(self) -> None:
        if self._unsaved:
            began = time.monotonic()
            write_json(self._partial, {"answers": stored_answers(self.known)})
            self._unsaved = False
            self._save_at = began + 50 * (time.monotonic() - began)  # it is written whole, so a long one less often

    def _read_finished(self) -> None:
        for row in map(json.loads, self.path.read_bytes().splitlines()):
            for prefix in (prefix for prefix in PREFIXES.values() if not prefix or f"{prefix}answer" in row):
                answer = row[f"{prefix}answer"], row[f"{prefix}finished"], row.get(f"{prefix}confidence")
                self.known[row[f"{prefix}key"]] = _completion(*answer)

    def _read_partial(self) -> None:
        self.known |= read_answers(dict(read_json(self._partial)["answers"]))


class KeptAnswers:
    """To prompts beside those that are scored. They are kept in the results, for the next evaluation to reuse."""

    def __init__(self, stored: Json | None) -> None:
        self._known = read_answers(stored)
        self.used: Json = {}

    def answer(
        self, completer: Completer, settings: object, prompts: Prompts, sampling: Sampling, batch_size: int
    ) -> list[Completion]:
        keys = [answer_key(settings, prompt) for prompt in prompts]
        if missing := {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in self._known}:
            answers = completer.complete(list(missing.values()), sampling, limits=batch_limits(batch_size))
            self._known |= zip(missing, answers, strict=True)
        self.used |= stored_answers({key: self._known[key] for key in keys})
        return [self._known[key] for key in keys]


def stored_answers(answers: Mapping[str, Completion]) -> Json:
    return {key: [one.text, one.finished, one.confidence] for key, one in answers.items()}


def read_answers(stored: Json | None) -> dict[str, Completion]:
    return {key: _completion(*answer) for key, answer in (stored or {}).items()}


def _completion(text: str, finished: bool, confidence: float | None = None) -> Completion:
    return Completion(text, finished, confidence=confidence)
