"""What the objectives share in which the model learns from its own answers: the prompts, the samples and their rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_lora._chat.conversation import Conversation
from lightning_lora._chat.messages import Chat
from lightning_lora._chat.prompter import Prompter
from lightning_lora._config import RunConfig
from lightning_lora._context import ExampleNeeds, context_of
from lightning_lora._evaluation.cases import Case, Exchange, make_case
from lightning_lora._forward.batch import IGNORE_INDEX, Batch, Row, to_device
from lightning_lora._forward.microbatches import Splitter
from lightning_lora._generation.complete import Completion, complete
from lightning_lora._generation.continuous import Limits
from lightning_lora._generation.request import PolicySampling, Sampling
from lightning_lora._memory.estimate import Footprint
from lightning_lora._objectives.base import Forward, Objective, Student, Sums
from lightning_lora._objectives.preference.reference import Reference
from lightning_lora._system.types import Checkpoint, Json
from lightning_lora.data._formats.convert_prompts import Problem
from lightning_lora.data._tokens.problems import COLUMN_NAMES, PROBLEM, StoredProblem
from lightning_lora.data._tokens.prompts import token_key
from lightning_lora.errors import UserError, check_number

TALLY = "tally"  # in a row's extras: what it adds to each of the batch's sums
_ROWS_AT_ONCE = {"cpu": 64, "cuda": 256}  # that are decoded together
_LOGIT_COPIES = 4  # that drawing a token holds
_TOKEN_KEYS = ("input_ids", "labels", "attention_mask", "position_ids", "lengths")


class Group(NamedTuple):
    case: Case
    answers: list[Completion]


class SamplingObjective(Objective):
    """In training, each prompt gets `num_generations` samples. In validation it gets the one greedy answer."""

    needs = ExampleNeeds(prompts=True)
    settings: ClassVar[tuple[str, ...]] = ("num_generations", "max_new_tokens", "temperature")
    is_supervised = False
    takes_own_loss = False
    uses_dropout = False  # the answers must come from the very distribution that is trained
    tallied: Sequence[str] = ("answers", "cut_off", "surprisal")
    default_generations: ClassVar[int]
    default_length: ClassVar[int]

    def __init__(self, config: RunConfig, student: Student) -> None:
        self.generations = self.default_generations if config.num_generations is None else config.num_generations
        self.added_tokens = self.default_length if config.max_new_tokens is None else config.max_new_tokens
        self.temperature = 1.0 if config.temperature is None else config.temperature
        check_number("num_generations", self.generations, at_least=1, whole=True)
        check_number("max_new_tokens", self.added_tokens, at_least=1, whole=True)
        config = replace(config, num_generations=self.generations, max_new_tokens=self.added_tokens)
        super().__init__(replace(config, temperature=self.temperature), student)
        self.reference = Reference()
        self._text_config = student.base.config.get_text_config()

    def sample(self, cases: Sequence[Case], forward: Forward, *, training: bool) -> list[Group]:
        """A sample depends on the run's seed, the step and its row, and not on its batch or its rank."""
        context = context_of(forward.module)
        count = self.generations if training else 1
        sampling = Sampling(self.added_tokens)
        if training:
            sampling = PolicySampling(self.added_tokens, self.temperature)
        seeds: list[int] = []
        for index, case in enumerate(cases):
            repeats = [earlier.position for earlier in cases[:index]].count(case.position)
            key = context.seed, forward.module.global_step, case.position[0], repeats
            seeds += (np.random.SeedSequence(key).generate_state(count, np.uint64) >> 1).tolist()

        with forward.phase("sampling"), torch.autocast(forward.device.type, enabled=False):
            answers = complete(
                forward.model,  # type: ignore[arg-type]
                prompter_of(forward),
                [case.ids for case in cases for _ in range(count)],
                sampling,
                limits=Limits(_rows_at_once(forward.device, count)),
                copy_weights=False,  # an NF4 base stays the only copy
                with_log_probs=training,
                seeds=seeds,
            )
        return [Group(case, answers[index * count :][:count]) for index, case in enumerate(cases)]

    def tally(self, rows: Sequence[Row], device: torch.device) -> Sums:
        tallies: list[Mapping[str, float]] = [row.extras[TALLY] for row in rows]  # type: ignore[misc]
        sums = [sum(tally.get(name, 0) for tally in tallies) for name in self.tallied]
        return dict(zip(self.tallied, to_device(np.array(sums, np.float32), device), strict=True))

    def answer_metrics(self, means: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`means` are over tokens."""
        return {"length": 1 / means["answers"], "cut_off": means["cut_off"] / means["answers"]}

    def describe(self) -> Json:
        return {"objective": self.config.objective, "max_new_tokens": self.added_tokens}

    def largest_rows(self, rows: Sequence[Row], splitter: Splitter, *, share: bool) -> list[Row]:
        """For the longest prompt: answers of the full length, and the longest group that would be one pass."""
        prompt = max(map(_prompt_of, rows), key=len, default=[0])
        most, count = self.added_tokens, self.generations
        largest = [Row.of(prompt, [number] * most) for number in range(count)]
        length = min(most, _room_for_answers(len(prompt), splitter, share=share) // count)
        if length > 0:
            other = [prompt[0] + 1, *prompt[1:]]  # so that it shares nothing with those
            largest += [replace(Row.of(other, [number] * length), group=0) for number in range(count)]
        return largest

    def memory_to_prepare(
        self, examples: int, longest: int, device: torch.device, dtype: torch.dtype
    ) -> dict[str, int]:
        """The KV cache, with each prompt once, and a step's logits."""
        config, count = self._text_config, self.generations
        rows = min(examples * count, _rows_at_once(device, count))
        tokens = -(-rows // count) * longest + rows * self.added_tokens
        heads = getattr(config, "num_attention_heads", None) or 1
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        values = 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * width
        cache = tokens * values * (4 if device.type == "cpu" else dtype.itemsize)
        return {"sampling": cache + rows * config.vocab_size * 4 * _LOGIT_COPIES}

    # The reference: the trained weights as the run began

    def start_from(self, model: nn.Module) -> None:
        self.reference.start_from(model)

    def add_memory(self, footprint: Footprint, dtype: torch.dtype) -> Footprint:
        weights = footprint.weights | {"reference": footprint.weights["adapters"]}
        return replace(footprint, weights=weights)

    def state_dict(self) -> Checkpoint:
        return self.reference.state_dict()

    def load_state_dict(self, state: Checkpoint, *, resuming: bool) -> None:
        if state:
            self.reference.load_state_dict(state, resuming=False)  # it has no stored log-probabilities to take up


def prompter_of(forward: Forward) -> Prompter:
    return context_of(forward.module).prompter(raw=None)


def cases_of(batch: Batch, forward: Forward) -> list[Case]:
    if any(row.images for row in batch.all_rows):
        raise UserError("The batch has images, and grpo and on_policy take only text.")
    read = _stored_case if COLUMN_NAMES in batch.inputs else _given_case
    return [read(row, batch, prompter_of(forward)) for row in batch.all_rows]


def rows_of(groups: Sequence[Group], extras: Sequence[Json], forward: Forward) -> list[Row]:
    """`extras` has one for each answer. A group runs in one pass if it fits, so that its prompt is computed once."""
    rows: list[Row] = []
    for number, (case, answers) in enumerate(groups):
        room = _room_for_answers(len(case.ids), forward.splitter, share=forward.shares_prefixes)
        is_whole = sum(len(answer.tokens) for answer in answers) <= room
        own = []
        for index, answer in enumerate(answers, len(rows)):
            tally = {"answers": 1, "cut_off": not answer.finished, "surprisal": -sum(answer.log_probs or ())}
            row = Row.of(case.ids, answer.tokens, index)
            all_extras = extras[index] | {TALLY: tally | extras[index].get(TALLY, {})}
            own.append(replace(row, group=number if is_whole else None, extras=all_extras))
        rows += sorted(own, key=lambda row: row.ids.tobytes())  # answers that begin alike share that too
    return rows


def _room_for_answers(prompt_tokens: int, splitter: Splitter, *, share: bool) -> int:
    """In a pass that holds a whole group. There is none where that would save nothing."""
    return splitter.max_tokens - prompt_tokens if share and not splitter.has_mixers else 0


def _rows_at_once(device: torch.device, group_size: int) -> int:
    return max(group_size, _ROWS_AT_ONCE.get(device.type, _ROWS_AT_ONCE["cpu"]))


def _prompt_of(row: Row) -> list[int]:
    """Up to the row's last answer. A row whose tokens all have labels, or none of them, is a prompt alone."""
    has_loss = row.labels != IGNORE_INDEX
    starts = np.flatnonzero(has_loss[1:] & ~has_loss[:-1]) + 1
    return row.ids[: starts[-1] if len(starts) else None].tolist()


def _stored_case(row: Row, batch: Batch, prompter: Prompter) -> Case:
    number, _, place, problem = StoredProblem.read(batch.inputs[PROBLEM][row.index])
    problem = problem._replace(columns=dict.fromkeys(batch.inputs[COLUMN_NAMES]) | problem.columns)
    ids = _prompt_of(row)
    exchange = Exchange((number, 0, 0), place, None, problem.chat, token_key(ids), problem)
    return make_case(exchange, prompter, ids)


def _given_case(row: Row, batch: Batch, prompter: Prompter) -> Case:
    """From a user's own loader. Any other entry of its batch that has a value for each row is a column."""
    ids = _prompt_of(row)
    columns = {
        name: values[row.index].tolist() if isinstance(values, Tensor | np.ndarray) else values[row.index]
        for name, values in batch.inputs.items()
        if name not in _TOKEN_KEYS and _has_one_for_each(values, len(batch.all_rows))
    }
    prompt = columns.get("prompt") or prompter.decode(ids)
    answer = prompter.final_text(prompter.decode(prompter.before_stop(row.ids[len(ids) :].tolist()), after=ids))
    key = token_key(ids)
    case = Case(
        (key.plain, 0, 0),
        f"row {row.index} of the batch",
        None,
        Conversation(prompt),
        ids,
        key,
        [answer] if answer else [],
    )
    return replace(case, problem=Problem(Chat([]), prompt, columns))


def _has_one_for_each(values: object, rows: int) -> bool:
    if isinstance(values, Tensor | np.ndarray):
        return values.shape[:1] == (rows,)
    return isinstance(values, list | tuple) and len(values) == rows
