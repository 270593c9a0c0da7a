"""What a reward is given, how its failures are told, and the look before training."""

import asyncio
import functools
import math
import re
import sys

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


def test_bleu_gives_credit_to_short_and_nearly_right_answers():
    assert score("bleu", ["Good morning"], ("Good morning",)) == [1]
    (near,) = score("bleu", ["a b c x e f g"], ("a b c d e f g",))
    assert near == pytest.approx((6 / 7 * 5 / 7 * 3 / 6 * 1 / 5) ** 0.25)


def test_a_call_is_known_in_a_batch_whose_references_have_none():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for call in m.tool_calls or [] %}"
        "<function={{ call.function.name }}>{{ call.function.arguments | tojson }}</function>{% endfor %}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    case = Case((0, 0, 0), "", None, Conversation("Hi"), [1], (0, 0), ["Hello"], {"add"})
    answers = [Completion(text, True, [1]) for text in ("Hi", "<function=add>{}</function>")]
    assert Rewards("no_call").score([case] * 2, answers, Prompter(tokenizer)).total.tolist() == [1, 0]


def test_a_function_may_be_wrapped_be_lazy_and_change_what_it_is_given(base):
    seen = []

    def for_each(function):
        @functools.wraps(function)
        def reward(completion_ids, numbers, **_):
            return map(function, completion_ids, numbers)

        return reward

    @for_each
    def uses_up(ids, left):
        seen.append((left.pop(), len(left)))
        return sum(ids) % 5

    fit(base, [{"prompt": "Hi", "numbers": [1, math.nan]}], rewards=uses_up, sanity_check=False)
    assert seen == [(None, 1)] * 4


def test_a_metric_leaves_out_the_rows_that_it_cannot_score():
    number, words = score("final_number", ["4", "4"], ("4", "some"))
    assert number == 1 and math.isnan(words)


async def leaves(completions):
    sys.exit(3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [text or sys.exit() for text in completions], "line 3: SystemExit"),
        (lambda completions: leaves(completions), r"it called exit\(3\)"),
        (lambda completions: [one[0]["content"] for one in completions], "so is its completion"),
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


def test_the_look_before_training_shows_what_cheap_answers_score(base, capsys):
    def of_two_tokens(completion_ids):  # an empty answer beats the model's, but is not the best
        return [-abs(2 - len(ids)) for ids in completion_ids]

    _, watch = fit(base, prompts(8), rewards=of_two_tokens, batch_size=8)
    logged, shown = watch.logged[0], capsys.readouterr().out  # the first step draws the same samples
    mean, equal, cut_off, empty, swapped = map(float, re.findall(r"-?[\d.]*\d", shown.partition("mean")[2]))
    assert (mean, swapped, empty) == pytest.approx((logged["train/reward"], mean, -1), abs=1e-3)
    assert (equal, cut_off) == pytest.approx((100 * logged["train/equal_groups"], 100 * logged["train/cut_off"]), abs=1)
    assert empty > mean


def brief(completion_ids):
    return [-len(ids) for ids in completion_ids]


def test_the_check_can_be_turned_off(base):
    _, watch = fit(base, prompts(2), rewards=brief, sanity_check=False)
    assert watch.logged[0]["train/reward"] < -1


def test_a_metric_may_be_for_rows_far_down_the_data(base):
    rows = [row | {"answer": "some"} for row in prompts(40)] + [prompts(2)[1] | {"answer": "4"}]
    _, watch = fit(base, rows, rewards=[spread, "final_number"], trainer={"max_steps": 1})
    assert len(watch.gradients) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rewards": think_format_reward}, "(?s)nothing to learn.*100% of groups.*supervised fine-tuning"),
        ({"rewards": think_format_reward, "max_new_tokens": 1}, "Most answers were cut off. Pass max_new_tokens=2"),
        ({"rewards": "final_number"}, "final_number needs a reference answer that is a text with a number"),
        ({"rewards": [spread, "final_number"]}, "final_number needs a reference answer .* no row has one"),
        ({"rewards": brief}, "(?s)learn to say nothing.*an empty answer scores -1.*sanity_check=False"),
        ({"rewards": "stopped"}, "learn to say nothing"),
        ({"rewards": common.Recorder()}, "Every reward returned None"),
        ({"rewards": "checks.py"}, "as in checks.FUNCTION"),
        ({"rewards": None}, "grpo needs a reward"),
        ({"rewards": "absent.score"}, "Cannot import the reward absent.score"),
    ],
)
def test_a_run_that_could_learn_nothing_stops_before_it_trains(arguments, message, base):
    with pytest.raises(UserError, match=message):
        fit(base, prompts(2), runs.at_train_start(pytest.fail), **arguments)


def test_a_missing_column_is_found_before_anything_is_sampled(base, monkeypatch):
    monkeypatch.setattr("lightning_lora._objectives.online.sampling.complete", pytest.fail)
    with pytest.raises(RewardError, match='takes "truth", which is no column'):
        fit(base, prompts(2), rewards=lambda completions, truth: [])


def test_a_few_long_answers_bring_advice_on_the_limit(base, monkeypatch, capsys):
    def uneven(model, prompter, prompts, *_, **__):
        return [Completion("a", True, [97] * (1 if n else 40) + [common.STOP], [0.0]) for n in range(len(prompts))]

    monkeypatch.setattr("lightning_lora._objectives.online.sampling.complete", uneven)
    fit(base, prompts(2), rewards=lambda completion_ids: list(map(len, completion_ids)), max_new_tokens=None)
    assert "its longest, here 41. If short answers will do, max_new_tokens=4 is faster" in capsys.readouterr().out


def test_a_limit_that_the_user_has_not_set_must_not_cut_many_answers(base, monkeypatch):
    monkeypatch.setattr("lightning_lora._objectives.online.grpo.GRPO.default_length", 3)
    with pytest.raises(UserError, match=r"(?s)do not end within 3 tokens.*max_new_tokens=6 or more"):
        fit(base, prompts(3), rewards=spread, max_new_tokens=None)


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": "Hi", "context": "The answer"}, {"prompt": "prompt"}),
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
        ({"question": "Which?", "choices": ["pear", "chair"], "answer": "pear"}, 'may depend on "choices"'),
        ({"question": "Who?", "passage": "Austen did."}, 'may depend on "passage".*To show it to the model'),
        ({"prompt": "Who?", "context": "Austen did."}, 'may depend on "context".*To leave it out'),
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
