import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import ParallelStrategy
from safetensors.torch import load_file

from lightning_lora import LoRAModule
from lightning_lora._training.strategies import accept_strategy
from lightning_lora.errors import UserError
from tests import judge, runs, tiny
from tests.images import bases
from tests.rewards import common
from tests.rewards import ranks as grpo
from tests.training import ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    tiny.save_base(folder / "base")
    tiny.save_base(folder / "experts", "qwen3_moe")
    common.save_base(folder / "stopping")
    tiny.write_chats(folder / "train.jsonl", 13)
    tiny.write_chats(folder / "val.jsonl", 5)
    bases.save("qwen3_vl", folder / "seeing")
    (folder / "images.jsonl").write_text("".join(json.dumps(row) + "\n" for row in bases.rows(folder) * 3))
    return folder


@pytest.fixture(scope="module")
def two(folder):
    """What each of two gloo processes found."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        env = os.environ | {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free.getsockname()[1]),
            "OMP_NUM_THREADS": "1",
        }
    command, root = [sys.executable, "-m", "tests.training.ranks", folder], Path(__file__).parents[2]
    processes = [subprocess.Popen(command, cwd=root, env=env | {"LOCAL_RANK": str(rank)}) for rank in range(2)]
    try:
        assert [process.wait(timeout=400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("model", ranks.MODELS)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_ranks_equal_one_with_twice_the_batch(strategy, model, two, folder):
    one = ranks.fit(folder, "one", ranks.MODELS[model])
    found, other = (rank[strategy, model] for rank in two)
    judge.assert_identical(other["weights"], found["weights"])
    torch.testing.assert_close(found["weights"], one["weights"], atol=1e-5, rtol=0)
    judge.assert_same(found["gradients"][-1], one["gradients"][-1], 1e-4)
    assert found["losses"] == other["losses"] == pytest.approx(one["losses"], abs=1e-5)
    assert found["scaling"] == other["scaling"] == one["scaling"] == (1, 4)
    assert (found["rates"], found["tokens"]) == (one["rates"], one["tokens"])
    assert found["held_bytes"] == one["held_bytes"] // (2 if strategy == "fsdp2" else 1)

    exports = folder / f"{strategy}-{model}", folder / "one"
    torch.testing.assert_close(*(load_file(f / "adapter_model.safetensors") for f in exports), atol=1e-5, rtol=0)
    assert len({(f / "adapter_config.json").read_text() for f in exports}) == 1


def test_two_ranks_equal_one_on_images(two, folder):
    one = ranks.fit(folder, "one-images", {"base": "seeing"})
    torch.testing.assert_close(two[0]["images"]["weights"], one["weights"], atol=1e-5, rtol=0)
    assert two[1]["images"]["losses"] == pytest.approx(one["losses"], abs=1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "stock", "fsdp2", "dpo"])
def test_a_signal_to_one_rank_stops_both_and_they_resume_bit_for_bit(strategy, two, folder):
    for rank in two:
        found = rank["resume", strategy]
        assert found["status"] == 143
        judge.assert_identical(found["resumed"]["weights"], found["unbroken"]["weights"])
    saved = torch.load(folder / f"{strategy}-saves/last.ckpt", weights_only=True)
    assert saved["global_step"] == 3 and all(".lora_" in key or ".token_adapter." in key for key in saved["state_dict"])


def test_two_ranks_predict_and_test_each_row_once_and_in_order(two, folder):
    *answers, metrics = ranks.predict(folder)
    assert len(set(answers[0][2])) > 2
    for rank in two:
        assert rank["predict"][:2] == answers
        assert rank["predict"][2][0] == pytest.approx(metrics[0], rel=1e-5)


def test_task_metrics_count_each_row_once_on_two_ranks(two, folder):
    history, logged = ranks.score(folder)
    assert history[-1]["rows"] == 5 and logged["val/code"] == pytest.approx(history[-1]["metrics"]["code"])
    assert [rank["scores"] for rank in two] == [[(history, logged)] * 2] * 2


def test_a_strategy_that_cannot_be_served_is_refused_before_loading(two):
    assert "Tensor parallelism is not supported" in two[0]["tensor parallel"]
    other = type("OtherStrategy", (ParallelStrategy,), {})
    other.__abstractmethods__ = frozenset()
    with pytest.raises(UserError, match="OtherStrategy is not supported"):
        accept_strategy(other())


def test_spawned_ranks_hand_the_adapter_back(folder):
    module = LoRAModule(folder / "base", dtype="float32")
    runs.trainer(devices=2, strategy="ddp_spawn").fit(
        module, ranks.InstructionDataModule(folder / "train.jsonl", batch_size=2)
    )
    assert all(tensor.any() for tensor in module.state_dict().values())


def test_a_sharded_model_trains_after_a_validation_as_nccl_runs_it(two):
    assert [rank["validate and fit"] for rank in two] == [1, 1]


def test_grpo_on_two_ranks_equals_one_and_a_reward_that_fails_on_one_stops_and_saves_both(two, folder):
    one = grpo.fit(folder, 1)
    for found in (rank["grpo"] for rank in two):
        for gradient, expected in zip(found["unbroken"]["gradients"], one["gradients"], strict=True):
            judge.assert_same(gradient, expected)
        assert found["unbroken"]["rewards"] == pytest.approx(one["rewards"])
        assert "score failed on the answer" in found["failure"] and found["saved_step"] == 1
        judge.assert_identical(found["resumed"]["weights"], found["unbroken"]["weights"])
        assert "cannot sample under FSDP2" in found["sharded"]
