import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora._system import devices
from lightning_lora._system.devices import container_limit
from lightning_lora._training import auto_settings
from lightning_lora._training.engine import engine_of
from lightning_lora.cli import _fit, main
from lightning_lora.commands import plan
from lightning_lora.errors import UserError
from tests import runs, tiny

EIGHT_B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
EIGHT_B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 8192}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Llama 3 8B's shape, with no weights."""
    folder, config = tmp_path_factory.mktemp("large"), tiny.model().config
    config.update(EIGHT_B)
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(params=[False, True], ids=["no bf16", "bf16"])
def cpu_has_bf16(request, monkeypatch):
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: request.param)
    return request.param


def kept_bytes(module, length):
    """What autograd holds after a forward pass on one row, weights aside."""
    storages, weights = {}, {p.untyped_storage().data_ptr() for p in module.parameters()}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        module.training_step(tiny.padded(tiny.rows([length])))
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


@pytest.mark.parametrize(
    "options",
    [{}, {"targets": "qv", "rank": 4}, {"dtype": "bfloat16"}, {"dtype": "bfloat16", "dropout": 0.1, "quantize": "nf4"}],
)
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "phi3", "gpt2", "gpt_neox"])
def test_the_estimate_of_a_block_is_near_what_autograd_keeps(name, options, cpu_has_bf16):
    inner = {} if name == "gpt2" else {"intermediate_size": 256}
    shallow, deep = (LoRAModule(tiny.model(name, num_hidden_layers=n, **inner), **options) for n in (2, 4))
    measured = (kept_bytes(deep, 193) - kept_bytes(shallow, 193)) / 2 / 192
    estimate = engine_of(deep).memory_planner().footprint.student
    assert estimate.saved + estimate.saved_matrices / 192 == pytest.approx(measured, rel=0.1)


def test_the_parts_of_a_large_model_are_known_without_its_weights(large):
    found = plan(large, dtype="bfloat16")
    assert found["parts"]["base"] == 2 * 8_030_261_248
    assert [found["parts"][name] / 41_943_040 for name in ("adapters", "gradients", "optimizer")] == [4, 4, 8]
    assert found["peak_memory_bytes"] == sum(found["parts"].values())
    assert plan(large, dtype="bfloat16", quantize="nf4")["parts"]["base"] == pytest.approx(5.70e9, rel=0.01)
    assert plan(large, dtype="bfloat16", teacher=large)["parts"]["teacher"] == found["parts"]["base"]
    sharded = plan(large, dtype="bfloat16", trainer=runs.trainer(devices=2, num_nodes=2, strategy="fsdp2"))
    assert 0.25 < sharded["parts"]["base"] / found["parts"]["base"] < 0.45


def test_the_advice_does_not_count_what_the_search_for_it_has_allocated(large, monkeypatch):
    resident = itertools.count(10**9, 10**11)
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=next(resident)))
    assert plan(large, dtype="bfloat16", memory_bytes=int(16e9))["advice"]["quantize"] == "nf4"


def test_less_memory_means_smaller_passes_then_checkpointing_then_advice(large):
    found = [plan(large, dtype="bfloat16", memory_bytes=int(gb * 1e9)) for gb in (200, 40, 27, 16, 3)]
    assert [(f["activation_checkpointing"], f["fits"]) for f in found[:3]] == [(False, True)] * 2 + [(True, True)]
    assert found[0]["micro_batch_tokens"] > found[1]["micro_batch_tokens"]
    assert not found[3]["fits"] and found[3]["advice"]["quantize"] == "nf4"
    assert plan(large, dtype="bfloat16", memory_bytes=int(16e9), **found[3]["advice"])["fits"]
    assert (found[4]["fits"], found[4]["advice"]) == (False, None)


def test_a_long_row_on_a_gpu_gets_tiles_and_then_offloading_if_the_host_has_room(large, monkeypatch):
    planner = replace(
        engine_of(LoRAModule(large, dtype="bfloat16", quantize="nf4")).memory_planner(), device=torch.device("cuda")
    )
    free = 24e9 - sum(planner.footprint.weights.values())

    def chosen(longest, host):
        monkeypatch.setattr(auto_settings, "free_memory", lambda _: host)
        return [name for name, value in planner.choose(free, longest).items() if value is True]

    assert chosen(2000, 64e9) == []
    assert chosen(16_000, 64e9) == ["activation_checkpointing"]
    assert chosen(36_000, 64e9) == chosen(80_000, 8e9) == ["activation_checkpointing", "tiled_mlp"]
    assert chosen(80_000, 64e9) == ["activation_checkpointing", "tiled_mlp", "offload_activations"]


def test_a_padded_model_is_planned_without_shared_prefixes(tmp_path):
    rows = [{"prompt": "The same long question. " * 10, "completion": str(number)} for number in range(8)]
    packed, padded = (
        [
            plan(
                str(tiny.save_base(tmp_path / name, name)),
                rows,
                val_fraction=0,
                dtype="float32",
                micro_batch_tokens=4096,
                share_prefixes=share,
            )
            for share in (True, False)
        ]
        for name in ("llama", "bloom")
    )
    assert packed[0]["parts"]["activations"] < packed[1]["parts"]["activations"]
    assert padded[0]["parts"]["activations"] == padded[1]["parts"]["activations"]


def test_the_command_takes_the_flags_of_fit(large, chats_file, capsys):
    flags = ["plan", "--model.base", large, "--trainer.accelerator", "cpu", "--trainer.precision", "bf16-mixed"]
    main([*flags, "--data.train", str(chats_file), "--out", "unused", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (found["dtype"], found["from_data"]) == ("bfloat16", True) and found["longest"] < 60
    main([*flags, "--memory_gb", "16"])
    printed = capsys.readouterr().out
    assert "does not fit" in printed and "--model.quantize nf4" in printed


def test_an_unknown_argument_is_named(large):
    with pytest.raises(UserError, match="no argument rnak"):
        plan(large, rnak=4)


def test_auto_follows_the_free_memory_and_a_resumed_run_keeps_its_choice(
    base_folder, chats_file, tmp_path, monkeypatch, cpu_has_bf16
):
    def fit(free, steps, **options):
        monkeypatch.setattr(auto_settings, "free_memory", lambda _: free)
        saver = ModelCheckpoint(tmp_path, str(free), enable_version_counter=False)
        runs.trainer(saver, max_steps=steps).fit(
            LoRAModule(base_folder), InstructionDataModule(chats_file, val_fraction=0), **options
        )
        return torch.load(tmp_path / f"{free}.ckpt")["lightning_lora"]["memory"]

    target = 1024 if cpu_has_bf16 else 512
    assert fit(10**10, 1) == {"activation_checkpointing": False, "micro_batch_tokens": 4096, "target_tokens": target}
    short = fit(10**6, 1)
    assert short == {"activation_checkpointing": True, "micro_batch_tokens": 256, "target_tokens": target}
    assert fit(10**11, 2, ckpt_path=tmp_path / "1000000.ckpt") == short


def test_the_tightest_limit_above_a_container_counts(tmp_path):
    for folder, limit in {"": "max", "jobs": "2000", "jobs/ours": "3000"}.items():
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "own").write_text("0::/jobs/ours\n")
    assert container_limit(tmp_path, tmp_path / "own") == 2000


def test_running_out_of_gpu_memory_ends_with_advice(monkeypatch, capsys):
    def starve(_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(_fit, "run_fit", starve)
    with pytest.raises(SystemExit) as stop:
        main(["fit", "--model.base", "b", "--data.train", "t", "--out", "o"])
    assert stop.value.code == 1 and "--model.activation_checkpointing true" in capsys.readouterr().err


def test_offloading_saves_nothing_where_the_device_is_the_host(large):
    options = {"activation_checkpointing": True, "max_length": 8000, "trainer": runs.trainer()}
    offloaded, kept = (plan(large, offload_activations=offloading, **options) for offloading in (True, False))
    assert offloaded["parts"]["activations"] == kept["parts"]["activations"]
