"""Scoring answers with rewards: metrics by their name, and functions that are called as TRL calls them."""

import asyncio
import inspect
import math
import os
import re
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache, partial
from typing import SupportsFloat

import numpy as np
from torch import nn
from transformers import PreTrainedTokenizerBase, TrainerState

from lightning_lora._chat.conversation import Prompt
from lightning_lora._chat.prompter import Prompter
from lightning_lora._config import Reward
from lightning_lora._evaluation.cases import Case
from lightning_lora._evaluation.metric_rewards import metric_rewards
from lightning_lora._evaluation.names import NAMES, REWARD, REWARDS_PREFIX, choice_for
from lightning_lora._evaluation.results import replies_of
from lightning_lora._evaluation.reward_scores import RewardScores
from lightning_lora._generation.complete import Completion
from lightning_lora._system.imports import import_object
from lightning_lora._system.types import Json
from lightning_lora.errors import RewardError, UserError

_IMPORT_PATH = re.compile(r"\w+([.:]\w+)+")
_NOT_COLUMNS = ("prompt", "completion")
_MOST_TRIED_ALONE = 512  # answers, in search of the one on which a function fails


@dataclass
class Scored:
    by_function: dict[str, np.ndarray]  # each (answers,), with NaN where the function gave None
    logged: list[tuple[str, float]] = field(default_factory=list)  # by `log_metric`
    notes: dict[str, list[object]] = field(default_factory=dict)  # by `log_extra`

    def named(self) -> RewardScores:
        """As `evaluate` shows them. A single function is the whole reward."""
        each = {REWARDS_PREFIX + name: rewards.tolist() for name, rewards in self.by_function.items()}
        return RewardScores({REWARD: self.total.tolist()} | (each if len(each) > 1 else {}))

    @property
    def total(self) -> np.ndarray:
        """(answers,), with NaN where every function gave None."""
        each = np.stack(list(self.by_function.values()))
        return np.where(np.isnan(each).all(0), np.nan, np.nansum(each, 0))


class Rewards:
    """Nothing is imported until `load` or `score`."""

    def __init__(self, given: Reward | Iterable[Reward] | None) -> None:
        self._given: dict[str, Reward] = {}
        for reward in _listed(given):
            stem = name = _name_of(reward)
            while name in self._given:
                name = f"{stem}_{len(self._given) + 1}" if name == stem else f"{name}_"
            self._given[name] = reward

    @property
    def names(self) -> list[str]:
        """Only a built-in metric has the name of one."""
        return list(self._given)

    @property
    def are_built_in(self) -> bool:
        return all(map(choice_for, self._given))

    def check_arguments(self, cases: Sequence[Case], prompter: Prompter) -> None:
        """Raises RewardError if a function takes a column that the rows lack. It calls none."""
        arguments = _arguments(cases, [Completion("", True)] * len(cases), prompter)
        for name, reward in self.load().items():
            if cases and not isinstance(reward, str):
                _Call(name, reward, arguments, TrainerState(), cases).keywords(slice(0), Scored({}))

    def load(self) -> dict[str, Reward]:
        """Each function, or the name of a built-in metric."""
        return {name: _imported(reward) for name, reward in self._given.items()}

    def score(
        self,
        cases: Sequence[Case],
        answers: Sequence[Completion],
        prompter: Prompter,
        state: TrainerState | None = None,
    ) -> Scored:
        """`cases` has one for each answer. Raises RewardError."""
        scored = Scored({name: np.empty(0) for name in self._given})
        if not answers:
            return scored
        arguments = _arguments(cases, answers, prompter)
        calls, results = {}, {}
        for name, reward in self.load().items():
            if isinstance(reward, str):
                results[name] = metric_rewards(reward, cases, replies_of(answers, prompter), prompter)
            else:
                calls[name] = _Call(name, reward, arguments, state or finished_state(1), cases)
        started = {name: call.start(scored) for name, call in calls.items()}  # the async ones run side by side
        results |= {name: calls[name].finish(wait) for name, wait in started.items()}
        scored.by_function = {name: np.array(results[name], dtype=float) for name in self._given}
        return scored


def finished_state(step: int | None) -> TrainerState:
    """Outside training, a reward that changes over the run is as it was at the end."""
    return TrainerState(epoch=1, num_train_epochs=1, global_step=step or 1, max_steps=step or 1)


def _arguments(cases: Sequence[Case], answers: Sequence[Completion], prompter: Prompter) -> dict[str, list[object]]:
    """Those with a value for each answer. A column that a row lacks is None, as in a `datasets` table."""
    columns = [case.problem.columns if case.problem else {} for case in cases]
    names = dict.fromkeys(name for row in columns for name in row if name not in _NOT_COLUMNS)
    prompts = [case.problem.prompt if case.problem else case.prompt for case in cases]
    return {
        "finished": [answer.finished for answer in answers],
        **{name: [row.get(name) for row in columns] for name in names},
        "prompts": list(prompts),
        "completions": [
            _completion(list(answer.tokens), prompt, case.ids, prompter.tokenizer)
            for answer, prompt, case in zip(answers, prompts, cases, strict=True)
        ],
        "completion_ids": [list(answer.tokens) for answer in answers],
    }


def _completion(ids: list[int], prompt: Prompt, prompt_ids: list[int], tokenizer: PreTrainedTokenizerBase) -> object:
    """A text for a text, and a list of one message for a chat. A tokenizer may part its reasoning and its calls."""
    text = tokenizer.decode(ids, skip_special_tokens=True)
    if isinstance(prompt, str):
        return text
    message: Json = {"role": "assistant", "content": text}
    if getattr(tokenizer, "response_template", None) is not None:
        with suppress(ValueError, TypeError):  # the model has not kept to the form
            parsed = dict(tokenizer.parse_response(ids, prefix=prompt_ids))
            message = parsed | {"content": str(parsed.get("content") or "").removesuffix(str(tokenizer.eos_token))}
    return [message]


@dataclass
class _Call:
    """Of one function, on a batch of answers."""

    name: str
    function: Callable[..., object]
    arguments: Mapping[str, list[object]]
    state: TrainerState
    cases: Sequence[Case]

    def start(self, scored: Scored) -> Callable[[], object]:
        """Returns what waits for the result."""
        with self._naming_failures():
            return self._begin(slice(None), scored)

    def finish(self, wait: Callable[[], object]) -> list[float | None]:
        with self._naming_failures():
            result = wait()
            result = list(result) if isinstance(result, Iterator) else result
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(self.cases):
            found = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.80}"
            raise RewardError(
                f"The reward {self.name} returned {found} for {len(self.cases)} answers, in the batch that begins with "
                f"{self.cases[0].place}. It must return a list with a number or None for each answer."
            )
        for index, value in enumerate(values):
            is_number = isinstance(value, SupportsFloat) and math.prod(getattr(value, "shape", ())) == 1
            if value is not None and not (is_number and math.isfinite(value)):
                raise RewardError(
                    f"The reward {self.name} returned {value!r:.80} for {self._answer(index)}. "
                    "It must return a finite number, or None where it does not apply."
                )
        return [None if value is None else float(value) for value in values]

    def keywords(self, part: slice, scored: Scored) -> Json:
        # The answers to one prompt share its row, which a function may change.
        offered: Json = {name: list(map(deepcopy, values[part])) for name, values in self.arguments.items()}
        offered["trainer_state"] = self.state
        offered["log_metric"] = lambda name, value: scored.logged.append((str(name), float(value)))
        offered["log_extra"] = lambda column, values: scored.notes.setdefault(str(column), []).extend(values)
        return self._taken(offered)

    def _begin(self, part: slice, scored: Scored) -> Callable[[], object]:
        result = self.function(**self.keywords(part, scored))
        if not inspect.isawaitable(result):
            return lambda: result
        return asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop(os.getpid())).result

    def _taken(self, offered: Json) -> Json:
        """A function without **kwargs gets only what it names."""
        parameters = inspect.signature(self.function, follow_wrapped=False).parameters.values()
        for one in parameters:
            is_named = one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
            if is_named and one.default is one.empty and one.name not in offered:
                raise RewardError(
                    f'The reward {self.name} takes "{one.name}", which is no column of the data. '
                    f"It is called with these keywords: {', '.join(offered)}."
                )
        if any(one.kind is one.VAR_KEYWORD for one in parameters):
            return offered
        return {one.name: offered[one.name] for one in parameters if one.name in offered}

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except RewardError:
            raise
        except (Exception, SystemExit) as error:  # a user's code can fail in any way, or run the model's own
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise RewardError(
                f"The reward {self.name} failed on {self._culprit(type(error))}: {type(error).__name__}: {error} "
                f"({frame.filename}, line {frame.lineno}){self._hint(error)}"
            ) from error

    def _hint(self, error: BaseException) -> str:
        if isinstance(error, TypeError) and "string indices" in str(error):
            return ". Where a row's prompt is a text, so is its completion. Only a list of messages gets messages."
        return ""

    def _culprit(self, kind: type[BaseException]) -> str:
        """The function scores a whole batch, so the row is found by halving that."""
        start, end = 0, len(self.cases)
        while 1 < end - start <= _MOST_TRIED_ALONE:
            middle = (start + end) // 2
            start, end = (start, middle) if self._fails(slice(start, middle), kind) else (middle, end)
        if end - start == 1 and self._fails(slice(start, end), kind):
            return self._answer(start)
        return f"the batch that begins with {self.cases[0].place}"

    def _fails(self, part: slice, kind: type[BaseException]) -> bool:
        try:
            self._begin(part, Scored({}))()
        except (Exception, SystemExit) as error:
            return type(error) is kind
        return False

    def _answer(self, index: int) -> str:
        completion = self.arguments["completions"][index]
        text = completion[0]["content"] if isinstance(completion, list) else completion
        return f"the answer {text!r:.80} to {self.cases[index].place}"


async def _awaited(result: Awaitable[object]) -> object:
    try:
        return await result
    except SystemExit as error:  # which would end the loop, and leave us waiting
        raise RuntimeError(f"it called exit({error.code!r})") from error


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """It lasts, as an async client is bound to the loop of its first use. A notebook's own is running already."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def _listed(given: Reward | Iterable[Reward] | None) -> Iterator[Reward]:
    items = [] if given is None else [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    for item in items:
        if isinstance(item, str):
            yield from filter(None, (name.strip() for name in item.split(",")))
        elif callable(item) and not isinstance(item, nn.Module | type):
            yield item
        else:
            raise UserError(
                f"A reward is a metric's name, an import path or a function, not {item!r:.60}. "
                "To use a reward model, call it in a function.",
                setting="rewards",
            )


def _name_of(reward: Reward) -> str:
    if isinstance(reward, str) and choice_for(reward):
        return reward
    if isinstance(reward, str) and reward.endswith(".py"):
        module = os.path.basename(reward).removesuffix(".py")
        raise UserError(f"Name the reward's function, as in {module}.FUNCTION, and not its file.", setting="rewards")
    if isinstance(reward, str) and not _IMPORT_PATH.fullmatch(reward):
        raise UserError(
            f"Unknown reward {reward!r}. Use {', '.join(NAMES)}, or an import path such as file.function.",
            setting="rewards",
        )
    while isinstance(reward, partial):
        reward = reward.func
    path = reward if isinstance(reward, str) else getattr(reward, "__name__", type(reward).__name__)
    name = re.sub(r"\W", "", re.split("[.:]", path)[-1])
    return f"own_{name}" if choice_for(name) else name


def _imported(reward: Reward) -> Reward:
    if not isinstance(reward, str) or choice_for(reward):
        return reward
    found = import_object(reward, "the reward")
    if not callable(found) or isinstance(found, nn.Module | type):
        raise UserError(f"The reward {reward} is a {type(found).__name__}, not a function.", setting="rewards")
    return found
