"""What a reward is given, how its failures are told, and the look before training."""

import asyncio
import math
import re

import pytest
import torch
from trl import chat_template_utils
from trl.rewards import get_soft_overlong_punishment, think_format_reward

from lightning_lora import InstructionDataModule, LoRAModule, commands
from lightning_lora._chat.conversation import Conversation
from lightning_lora._chat.prompter import Prompter
from lightning_lora._evaluation.cases import Case
from lightning_lora._evaluation.names import NAMES
from lightning_lora._evaluation.rewards import Rewards
from lightning_lora._generation.complete import Completion
from lightning_lora.errors import RewardError, UserError
from tests import runs, tiny
from tests.rewards import common
from tests.rewards.common import fit, prompts, spread

TOKENIZER = tiny.tokenizer()
CALL = '{"name": "add", "arguments": {"a": 1}}'


def score(rewards, texts, references=("",), *, finished=True):
    cases = [
        Case(
            (row, 0, 0),
            f"rows.jsonl, line {row + 1}",
            None,
            Conversation("Why?"),
            [1],
            (0, 0),
            [one] if one else [],
            {"add"},
        )
        for row, one in enumerate(references * (len(texts) // len(references)))
    ]
    answers = [Completion(text, finished, TOKENIZER.encode(text) + [common.STOP] * finished) for text in texts]
    return Rewards(rewards).score(cases, answers, Prompter(TOKENIZER)).total.tolist()


def test_a_function_gets_what_trl_gives_it(base):
    seen, loops = [], set()

    async def later(completions, log_metric, log_extra, trainer_state, **others):
        await asyncio.sleep(0)
        loops.add(asyncio.get_running_loop())
        log_metric("planned", trainer_state.max_steps)
        log_extra("note", ["-"] * len(completions))
        seen.append(others | {"completions": completions})
        return [ids[0] for ids in others["completion_ids"]]

    rows = [{"prompt": "Hi", "labels": [1, 2], "answer": 7}, {"prompt": [{"role": "user", "content": "Ho"}], "x": {}}]
    _, watch = fit(base, rows, rewards=[later, get_soft_overlong_punishment(6, 2)], num_generations=2)
    given = seen[-1]
    assert given["prompts"] == ["Hi", "Hi", rows[1]["prompt"], rows[1]["prompt"]]
    assert (given["labels"], given["answer"]) == ([[1, 2], [1, 2], None, None], [7, 7, None, None])
    texts = TOKENIZER.batch_decode(given["completion_ids"], skip_special_tokens=True)
    assert given["completions"] == texts[:2] + [[{"role": "assistant", "content": text}] for text in texts[2:]]
    assert given["finished"] == [ids[-1] == common.STOP for ids in given["completion_ids"]]
    logged = watch.logged[0]
    assert len(loops) == 1 and logged["train/planned"] == 1
    assert logged["train/rewards/later"] == pytest.approx(sum(ids[0] for ids in given["completion_ids"]) / 4)
    parts = logged["train/rewards/later"] + logged["train/rewards/soft_overlong_punishment_reward"]
    assert logged["train/reward"] == pytest.approx(parts)


def test_a_tokenizer_that_can_parse_its_answers_does_so_as_for_trl():
    tokenizer, seen = tiny.tokenizer(), []
    tokenizer.response_template = chat_template_utils.qwen3_template
    prompt = tokenizer.encode("<|im_start|>assistant\n")
    case = Case((0, 0, 0), "", None, Conversation([{"role": "user", "content": "Hi"}]), prompt, (0, 0))
    texts = [f"<think>\nHm\n</think>\n\n<tool_call>\n{call}\n</tool_call>" for call in (CALL, "{")]
    answers = [Completion(text, False, tokenizer.encode(text)) for text in texts]
    Rewards(lambda completions: seen.extend(completions) or [0, 0]).score([case] * 2, answers, Prompter(tokenizer))
    assert seen == [[chat_template_utils.parse_response(tokenizer, one.tokens, prefix=prompt)] for one in answers]
    assert seen[0][0]["reasoning_content"] == "Hm" and seen[0][0]["tool_calls"]


METRICS = {  # a reference, a right answer and a wrong one
    **dict.fromkeys(("exact_match", "macro_f1", "rouge_l", "bleu"), ("a b c d e", "a b c d e", "x")),
    **dict.fromkeys(("json_valid", "json_match", "json_fields", "field/a"), ('{"a": 1}', '{"a":1}', "{")),
    **dict.fromkeys(("tool_name", "tool_arguments"), (CALL, CALL, "No.")),
    "final_number": ("So 6 x 7.\n#### 42", "It is 42.", "It is 41."),
    "no_call": ("Hello", "Hi", CALL),
}


@pytest.mark.parametrize("name", sorted({*NAMES, *METRICS} - {"stopped"}))
def test_every_metric_is_a_reward_and_gives_nothing_for_an_answer_that_was_cut_off(name):
    reference, right, wrong = METRICS[name]
    assert score(name, [right, wrong], (reference,)) == [1, 0]
    assert score([name, "stopped"], [right], (reference,), finished=False) == [0]


def test_a_metric_leaves_out_the_rows_that_it_cannot_score():
    number, words = score("final_number", ["4", "4"], ("4", "some"))
    assert number == 1 and math.isnan(words)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [1 / len(text) for text in completions], "'' to rows.jsonl, line 3: ZeroDivisionError"),
        (lambda completions: [len(text) or math.nan for text in completions], "returned nan .* line 3"),
        (lambda completions: [text or 1 for text in completions], "returned 'a' .* line 1"),
        (lambda completions: [1], "returned 1 values for 4 answers, in the batch that begins with rows.jsonl, line 1"),
        (lambda completions: 1.0, "returned 1.0 for 4 answers"),
        (lambda completions, truth: [1], 'takes "truth", which is no column'),
    ],
)
def test_a_failure_names_the_function_and_the_row(function, message):
    with pytest.raises(RewardError, match=f"The reward lambda .*{message}"):
        score(function, ["a", "b", "", "d"])


def test_the_look_before_training_shows_what_cheap_answers_score(base, capsys, caplog):
    def brief(completion_ids):
        return [-len(ids) for ids in completion_ids]

    _, watch = fit(base, prompts(8), rewards=brief, batch_size=8)
    logged, shown = watch.logged[0], capsys.readouterr().out  # the first step draws the same samples
    mean, equal, cut_off, empty, swapped = map(float, re.findall(r"-?[\d.]*\d", shown.partition("mean")[2]))
    assert (mean, swapped, empty) == pytest.approx((logged["train/reward"], mean, -1), abs=1e-3)
    assert (equal, cut_off) == pytest.approx((100 * logged["train/equal_groups"], 100 * logged["train/cut_off"]), abs=1)
    assert "An empty answer scores better" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rewards": think_format_reward}, "(?s)nothing to learn.*100% of groups.*supervised fine-tuning"),
        ({"rewards": think_format_reward, "max_new_tokens": 1}, "Most answers were cut off. Pass max_new_tokens=2"),
        ({"rewards": "final_number"}, "final_number needs a reference answer that is a text with a number"),
        ({"rewards": common.Recorder()}, "Every reward returned None"),
        ({"rewards": None}, "grpo needs a reward"),
        ({"rewards": "absent.score"}, "Cannot import the reward absent.score"),
    ],
)
def test_a_run_that_could_learn_nothing_stops_before_it_trains(arguments, message, base):
    with pytest.raises(UserError, match=message):
        fit(base, prompts(2), runs.at_train_start(pytest.fail), **arguments)


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"question": "Hi"}, None),
        ({"question": "Hi", "answer": 42}, None),
        ({"prompt": "Hi", "problem": "No", "solution": "a", "answer": "b", "label": False}, None),
        ({"messages": [{"role": "user", "content": "Hi"}], "ground_truth": [1]}, None),
        ({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "No"}]}, None),
        ({"text": "Hi", "category": "greeting"}, None),
        ({"a": "H", "b": "i"}, {"prompt": "{a}{b}"}),
    ],
)
def test_a_row_gives_its_prompt_and_never_its_answer(row, columns, base):
    (example,) = commands.preview(str(base), [row], objective="grpo", columns=columns, val_fraction=0)
    assert TOKENIZER.decode(example.input_ids) == "<|user|>Hi<|end|><|assistant|><|end|>"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Hi", "image": "cat.png"}, '"image" holds images, and grpo and on_policy take only text'),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, '"prompt" holds images'),
        ({"text": "Hi"}, "has no prompt. Name the prompt"),
        ({"prompt": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "H"}]}, "asks for no answer"),
    ],
)
def test_a_row_that_is_no_prompt_of_text_is_refused(row, message, base):
    with pytest.raises(UserError, match=message):
        commands.preview(str(base), [row], objective="grpo")


def test_a_prompt_alone_is_not_enough_for_supervised_training():
    data = InstructionDataModule([{"q": "Hi"}], columns={"prompt": "q"}, tokenizer=TOKENIZER)
    with pytest.raises(UserError, match="columns must name prompt and response"):
        data.setup("fit")


def test_a_loader_of_ones_own_gives_its_columns_to_the_rewards(base):
    batch = tiny.padded(tiny.rows((5, 9))) | {"weight_": torch.tensor([0, 1])}
    watch = runs.Watch()
    runs.trainer(watch).fit(LoRAModule(base, rewards=spread, **common.SETTINGS), runs.loader(batch))
    assert watch.logged[0]["train/equal_groups"] == 0.5
