"""What goes wrong on a GPU for want of the right device, shown on a stand-in for one."""

import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch

from lightning_lora import LoRAModule
from lightning_lora.commands import verify
from tests import judge, runs, second_device, tiny
from tests.on_second_device import EXTRAS, ROWS, STEPS, preferences

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("second-device")


@pytest.fixture(scope="module")
def result(folder):
    command = [sys.executable, "-m", "tests.on_second_device", folder]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True, timeout=400)
    results = torch.load(folder / "results.pt")

    def of(scenario):
        assert not isinstance(results[scenario], str), results[scenario]
        return results[scenario]

    return of


@pytest.mark.parametrize("scenario", STEPS)
def test_a_named_base_takes_every_fused_form_and_has_the_gradients_of_peft(scenario, result):
    found, (name, options) = result(scenario), STEPS[scenario]
    assert found["path"] == {
        "layout": "packed",
        "attention": ["blockwise"],
        "fused": ["gated_mlp", "qkv", "rms_norm", "rotary"],
        "chunked_loss": True,
        "replayed_passes": 0,
        "slower_because": None,
    }
    on_cpu = LoRAModule(tiny.model(name))
    on_cpu.load_state_dict(found["weights"])
    twin = judge.peft_twin(judge.round_to_nf4(tiny.model(name)) if options else tiny.model(name), on_cpu.model)
    judge.mean_loss(twin, ROWS).backward()
    judge.assert_same(found["gradients"], judge.gradients(twin), 2e-3 if options else 1e-4)


@pytest.mark.parametrize("scenario", EXTRAS)
def test_experts_dora_and_token_rows_have_the_gradients_that_they_have_on_the_cpu(scenario, result, folder):
    found, (name, options) = result(scenario), EXTRAS[scenario]
    on_cpu = LoRAModule(folder / name, dtype="float32", **options)
    on_cpu.load_state_dict(found["weights"])
    on_cpu.training_step(tiny.padded(ROWS)).backward()
    judge.assert_same(found["gradients"], judge.gradients(on_cpu.model), 1e-2)


def test_offloading_moves_the_input_of_each_block_to_the_host(result):
    offloaded, kept = (result(f"llama in NF4, {how}")["bytes to the host"] for how in ("offloaded", "checkpointed"))
    tokens = 12 + sum(len(ids) - 12 - 1 for ids, _ in ROWS)
    assert offloaded - kept == 2 * tokens * 64 * 4


def test_preference_losses_are_those_of_a_cpu(result, tmp_path):
    assert result("preferences") == pytest.approx(preferences(tmp_path, runs.trainer), rel=1e-3)


def test_nothing_takes_a_slower_path(result):
    assert [text for text in result("notices") if not re.search("needs? a merged model", text)] == []


def test_after_a_run_the_model_is_still_on_its_device_and_is_the_exported_one(result, folder):
    found = result("whole_run")
    assert (found["devices"], found["devices after cpu()"]) == ({second_device.NAME}, {"cpu"})
    stock = peft.PeftModel.from_pretrained(tiny.model(), folder / "adapter")
    torch.testing.assert_close(found["logits"], stock(input_ids=ROWS[0][0][None]).logits, atol=1e-4, rtol=1e-4)
    assert found["answer"] and verify(folder / "adapter")["passed"]


def test_memory_is_linear_in_length_where_torch_has_no_lean_attention(result):
    kept = result("kept_bytes")
    assert kept[1800] < 3.2 * kept[600]


def test_a_base_for_fsdp_is_quantized_on_the_device_waits_on_the_host_and_is_broadcast_from_the_device(result):
    found = result("before_sharding")
    assert (found["handed"], found["broadcast"]) == ({"cpu"}, {second_device.NAME})
    expected = judge.through_nf4(tiny.model().model.layers[0].mlp.up_proj.weight.data)
    assert (found["weight"] - expected).norm() < 1e-2 * expected.norm()


def test_the_trials_and_the_check_of_gradients_run_on_the_device_before_fsdp_shards_the_base(result):
    found = result("before_sharding")
    assert found["path"]["layout"] == "packed" and len(found["path"]["fused"]) == 4
    assert {"index_fill_", "nll_loss_backward"} <= found["operations"].keys()


def test_a_recomputed_block_draws_the_same_dropout_masks(result):
    judge.assert_same(result("dropout, checkpointed")["gradients"], result("dropout")["gradients"])
