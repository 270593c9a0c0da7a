"""Answers from a GGUF file, through llama.cpp's server."""

import copy
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

from lightning_lora._export.gguf.adapter import served_flags
from lightning_lora._export.gguf.file import GGUFFile
from lightning_lora._export.gguf.locate import Located
from lightning_lora._export.gguf.origin import check_origin
from lightning_lora._export.gguf.prompting import Prompting
from lightning_lora._export.gguf.server import Server, ServerError, serving
from lightning_lora._export.saved import SavedModel
from lightning_lora._generation.complete import Completion, OnCompletion, Prompts
from lightning_lora._generation.continuous import Limits
from lightning_lora._generation.request import Sampling, answer_budget
from lightning_lora._inference.model import InferenceModel
from lightning_lora._system.files import sha256
from lightning_lora._system.logging import notice
from lightning_lora._system.spelling import setting
from lightning_lora.errors import UserError

_MAX_SLOTS = 8  # each has a cache of the full length
_NOT_TEXT = "Failed to parse input"  # what llama-server says in place of an answer that is not UTF-8


class ServedCompleter:
    """It answers greedily, to the tokens that its run would get."""

    def __init__(self, located: Located, saved: SavedModel, of_run: InferenceModel, device: str) -> None:
        self._skeleton = of_run.skeleton
        self._prompter = of_run.prompter
        self._file = GGUFFile(located.path)
        self._prompting = Prompting.of(saved)
        if self._file.is_adapter and located.base_file is None:
            raise UserError(f"{located.name} is an adapter. Give the GGUF file of its base with {setting('base')}.")
        model = GGUFFile(located.base_file) if located.base_file and self._file.is_adapter else self._file
        check_origin(self._file, model, saved)
        self._model_path = model.path
        self._grammar = ""
        self._device_flags = ["--device", "none"] if device == "cpu" else []
        self.identity: list[object] = [sha256(path) for path in dict.fromkeys([located.path, self._model_path])]

    def following(self, grammar: str) -> "ServedCompleter":
        """The same, with answers that follow a GBNF grammar."""
        constrained = copy.copy(self)
        constrained._grammar = grammar
        return constrained

    def complete(
        self,
        prompts: Prompts,
        sampling: Sampling,
        *,
        limits: Limits | None = None,
        on_completion: OnCompletion | None = None,
        with_log_probs: bool = False,
    ) -> list[Completion]:
        if not prompts:
            return []
        budgets = [answer_budget(self._skeleton, ids, sampling.max_new_tokens) for ids in prompts]
        context = max(len(ids) + budget for ids, budget in zip(prompts, budgets, strict=True)) + 1
        slots = min(_MAX_SLOTS, len(prompts), limits.rows if limits else _MAX_SLOTS)
        self._refused: list[list[int]] = []
        pool = ThreadPoolExecutor(slots)
        try:
            with tempfile.TemporaryDirectory() as scratch:
                flags = served_flags(self._file, self._model_path, self._prompting, Path(scratch))
                with serving([*flags, *self._device_flags], context=context, slots=slots) as server:
                    requests = enumerate(zip(prompts, budgets, strict=True))
                    answer = partial(self._answer, server, with_log_probs=with_log_probs)
                    numbers = {pool.submit(answer, *request): number for number, request in requests}
                    for future in as_completed(numbers):
                        completion = future.result()
                        if on_completion is not None:
                            on_completion(numbers[future], completion)
        finally:
            pool.shutdown(cancel_futures=True)  # the server is gone by now, so no request is left waiting
        if self._refused:
            notice(f"llama-server refused {len(self._refused):,} answers that are not UTF-8. They count as empty.")
        return [future.result() for future in numbers]

    def _answer(self, server: Server, ids: list[int], budget: int, *, with_log_probs: bool) -> Completion:
        penalty = {"repeat_penalty": self._prompting.repeat_penalty, "repeat_last_n": len(ids) + budget}
        try:
            answer = server.complete(ids, budget, n_probs=int(with_log_probs), grammar=self._grammar, **penalty)
        except ServerError as error:
            if _NOT_TEXT not in str(error):
                raise
            self._refused.append(ids)
            return Completion("", False)
        finished = answer["stop_type"] == "eos"
        text = self._prompter.decode(answer["tokens"][: -1 if finished else None], after=ids)
        log_probs = [one["logprob"] for one in answer["completion_probabilities"]] if with_log_probs else None
        return Completion(text, finished, answer["tokens"], log_probs)
