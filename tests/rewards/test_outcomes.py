"""What `fit` chooses for GRPO, and which adapter it leaves."""

import math
import random
from statistics import fmean, pstdev

import pytest

import lightning_lora
from lightning_lora import LoRAModule
from lightning_lora._runs.folder import RunFolder
from lightning_lora._runs.reward_noise import is_clearly_lower
from lightning_lora._training.engine import engine_of
from lightning_lora.errors import DivergedError
from tests.rewards import common


def test_a_small_file_gets_more_epochs_and_a_fallen_reward_exports_nothing(base, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_lora.commands.report", lambda folder: None)
    epochs, validated = set(), []

    def falling(completion_ids, trainer_state):
        epochs.add(trainer_state.epoch)
        rewards = [sum(ids) % 3 - 9 * bool(trainer_state.global_step) for ids in completion_ids]
        validated[:] = rewards
        return rewards

    settings = common.SETTINGS | {"max_new_tokens": 2, "num_generations": 2, "samples": {"count": 0}}
    rows = common.prompts(168)
    with pytest.raises(DivergedError, match="the validation reward fell from"):
        lightning_lora.fit(base, rows[8:], val=rows[:8], out=tmp_path, rewards=falling, batch_size=80, **settings)
    run = RunFolder(tmp_path)
    assert not run.adapter.exists() and not run.best.exists()
    assert {0, 0.5, 1, 1.5} <= epochs and max(run.logged_metrics()) == 4
    assert run.logged_metrics()[4]["val/reward_std"] == pytest.approx(pstdev(validated), abs=1e-3)


def test_chance_seldom_passes_for_a_fall_and_a_real_one_is_seen():
    draw = random.Random(0)

    def validation(chance):
        rewards = [draw.random() < chance for _ in range(100)]
        return {"val/reward": fmean(rewards), "val/reward_std": pstdev(rewards)}

    def share_of_falls(first, second):
        return fmean(is_clearly_lower({1: validation(first), 2: validation(second)}, 2, 1, 100) for _ in range(200))

    assert share_of_falls(0.4, 0.4) < 0.05 and share_of_falls(0.6, 0.3) > 0.95
    assert not is_clearly_lower({1: validation(1), 2: {"val/reward": math.nan}}, 2, 1, 100)


def test_the_rate_follows_the_alpha_of_a_starting_adapter(base, tmp_path):
    def rate(**arguments):
        return engine_of(LoRAModule(objective="grpo", rewards="stopped", **arguments)).learning_rate

    LoRAModule(base, alpha=256).save_adapter(tmp_path)
    assert rate(adapter=tmp_path) == rate(base=base, alpha=256) == pytest.approx(rate(base=base) / 8, rel=0.05)
