"""What only a GPU can show. The judge stays on the CPU, in fp32.

LIGHTNING_LORA_TEST_ACCELERATOR=cpu runs these tests without one.
"""

import gc
import json
import os

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback

from lightning_lora import InstructionDataModule, LoRAModule, commands, fit
from lightning_lora._forward.kernels import tiling, varlen
from lightning_lora._generation import replay
from lightning_lora._hub.source import ModelSource
from lightning_lora._models.load import load_weights
from lightning_lora._system import cuda_graphs
from lightning_lora.callbacks import AdapterExport, GracefulCheckpoint, LossScaling, PhaseProfiler
from lightning_lora.commands import verify
from tests import judge, runs, tiny
from tests.generation.test_batching import CONTINUOUS, PADDED, alone, ours, prompts
from tests.generation.test_sampling import repeated, sample
from tests.model.test_replay import CHANGES, TwoPasses, check_change, check_run, maker
from tests.training.test_optimizers import check_eight_bit

ACCELERATOR = os.environ.get("LIGHTNING_LORA_TEST_ACCELERATOR", "cuda")
pytestmark = pytest.mark.skipif(ACCELERATOR == "cuda" and not torch.cuda.is_available(), reason="needs CUDA")


def needs_bitsandbytes():
    pytest.importorskip("bitsandbytes")


def has_varlen():
    return ACCELERATOR == "cuda" and torch.cuda.get_device_capability()[0] >= 8 and torch.__version__ >= (2, 11)


needs_graphs = pytest.mark.skipif(not (torch.cuda.is_available() and has_varlen()), reason="needs an Ampere GPU")


def step(module, rows):
    """The gradients of one step, on the CPU."""
    watch = runs.Watch()
    runs.trainer(watch, LossScaling(256), accelerator=ACCELERATOR).fit(module, runs.loader(tiny.padded(rows)))
    return {key: grad.cpu() for key, grad in watch.gradients[0].items()}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1), ("float16", 0.02)])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt2"])
def test_a_step_equals_peft_on_the_cpu(name, checkpointing, dtype, tolerance, caplog):
    module, rows = (
        LoRAModule(tiny.model(name), dtype=dtype, activation_checkpointing=checkpointing),
        tiny.rows(prefix=12),
    )
    judge.stir(module.model)
    twin = judge.peft_twin(tiny.model(name), module.model)
    judge.mean_loss(twin, rows).backward()
    judge.assert_same(step(module, rows), judge.gradients(twin), tolerance)
    assert "fallback path" not in caplog.text
    assert "row by row" not in caplog.text or not has_varlen()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-2), ("bfloat16", 0.25)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        # With every expert chosen, no rounding sends a token to another. In bfloat16 these take grouped products.
        ("qwen3_moe", {"targets": ["all-linear", "experts"], "rank": 4}),
        ("gpt_oss", {"targets": ["all-linear", "experts"], "quantize": "nf4"}),
        ("lfm2", {"dora": True, "train_tokens": [3, 256]}),
    ],
)
def test_experts_hybrids_dora_and_token_rows_equal_the_cpu(name, options, dtype, tolerance, tmp_path):
    if "quantize" in options:
        needs_bitsandbytes()
    base = tiny.save_base(tmp_path, name, **{} if name == "lfm2" else {"num_experts_per_tok": 4})
    on_cpu = LoRAModule(transformers.AutoModelForCausalLM.from_pretrained(base), **options)
    judge.stir(on_cpu.model)
    on_cpu.training_step(tiny.padded(rows := tiny.rows(prefix=12))).backward()
    module = LoRAModule(base, dtype=dtype, **options)
    module.load_state_dict(on_cpu.state_dict())
    judge.assert_same(step(module, rows), judge.gradients(on_cpu.model), tolerance)


@pytest.mark.parametrize(("name", "dtype", "tolerance"), [("qwen3", "bfloat16", 0.1), ("gemma2", "float16", 0.02)])
def test_compiled_kernels_tiles_and_offloading_equal_peft(name, dtype, tolerance, caplog, monkeypatch):
    monkeypatch.setattr(tiling, "TILE", 32)
    options = {"compile_kernels": ACCELERATOR == "cuda", "tiled_mlp": True, "offload_activations": True}
    module, rows = LoRAModule(tiny.model(name), dtype=dtype, **options), tiny.rows(prefix=12)
    judge.stir(module.model)
    twin = judge.peft_twin(tiny.model(name), module.model)
    judge.mean_loss(twin, rows).backward()
    judge.assert_same(step(module, rows), judge.gradients(twin), tolerance)
    assert "uncompiled" not in caplog.text


@pytest.mark.parametrize("objective", ["dpo", "kto"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_preference_losses_follow_those_of_the_cpu(objective, dtype, base_folder):
    def losses(accelerator, dtype):
        torch.manual_seed(0)
        module, watch = LoRAModule(base_folder, objective=objective, lr=1e-3, dtype=dtype), runs.Watch()
        data = InstructionDataModule(tiny.preferences(4), val_fraction=0)
        runs.trainer(watch, LossScaling(256), accelerator=accelerator, max_epochs=3).fit(module, data)
        return watch.series("train/loss")

    assert losses(ACCELERATOR, dtype) == pytest.approx(losses("cpu", "float32"), abs=0.02)


def test_a_named_base_takes_every_fused_form_and_stays_on_the_device(base_folder, caplog):
    module = LoRAModule(base_folder)
    step(module, tiny.rows(prefix=12))
    path = module.execution_path()
    assert (path["layout"], path["fused"]) == ("packed", ["gated_mlp", "qkv", "rms_norm", "rotary"])
    assert path["attention"] == ["varlen" if has_varlen() else "sdpa_batched" if ACCELERATOR == "cuda" else "sdpa_rows"]
    assert "unfused" not in caplog.text
    assert {parameter.device.type for parameter in module.parameters()} == {ACCELERATOR}
    assert isinstance(module.generate("Hi", max_new_tokens=2), str)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_attention_without_the_variable_length_kernel_equals_peft(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(varlen, "is_usable", lambda *_: False)
    module, rows = LoRAModule(tiny.model(), dtype=dtype), tiny.rows(prefix=12)
    judge.stir(module.model)
    twin = judge.peft_twin(tiny.model(), module.model)
    judge.mean_loss(twin, rows).backward()
    judge.assert_same(step(module, rows), judge.gradients(twin), tolerance)


def test_quantizing_on_the_device_for_the_host_gives_the_same_model(base_folder):
    needs_bitsandbytes()
    place = torch.device(ACCELERATOR)
    there, here = (
        load_weights(ModelSource(str(base_folder)), "nf4", torch.float32, place, on_host=b) for b in (False, True)
    )
    assert {parameter.device.type for parameter in here.parameters()} == {"cpu"}
    expected, found = (model.model.layers[0].mlp.up_proj.dequantize(torch.float32).cpu() for model in (there, here))
    assert (found - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.parametrize("name", ["AdamW8bit", "PagedAdamW8bit"])
def test_the_8_bit_optimizers_equal_those_of_bitsandbytes(name):
    needs_bitsandbytes()
    check_eight_bit(name, ACCELERATOR)


@pytest.mark.parametrize("optimizer", ["adamw", "paged_adamw_8bit"])
def test_an_nf4_run_learns_is_profiled_and_its_export_verifies(optimizer, base_folder, chats_file, tmp_path):
    needs_bitsandbytes()
    module = LoRAModule(base_folder, quantize="nf4", optimizer=optimizer, lr=3e-3)
    watch, profiler = runs.Watch(), PhaseProfiler(report_interval=0)
    trainer = runs.trainer(watch, profiler, AdapterExport(tmp_path), accelerator=ACCELERATOR, max_epochs=3)
    trainer.fit(module, InstructionDataModule(chats_file))
    assert watch.validations[-1][1] < watch.validations[0][1]
    assert profiler.report()["phases"]["backward"]["total_seconds"] > 0
    assert verify(tmp_path)["passed"]


@pytest.mark.parametrize("name", [*CONTINUOUS.split(), *PADDED.split()])
def test_answers_are_those_of_stock_transformers_on_the_cpu(name, caplog):
    model = tiny.model(name, **{"attn_implementation": "eager"} if name == "gemma2" else {})
    expected = [alone(model, ids, 30) for ids in prompts()]
    assert ours(model.to(ACCELERATOR), prompts(), 30) == expected
    assert ours(model, prompts()[:1], 30) == expected[:1]
    assert "which is slower" not in caplog.text


@pytest.mark.parametrize("shared", [0, 40])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "float32"}, 1e-3),
        ({"dtype": "bfloat16"}, 0.15),
        ({"dtype": "float16", "dora": True, "train_tokens": [3]}, 0.03),
        ({"dtype": "bfloat16", "quantize": "nf4"}, 0.15),
    ],
    ids=str,
)
def test_samples_have_the_log_probabilities_of_a_plain_pass(options, tolerance, shared, base_folder):
    if "quantize" in options:
        needs_bitsandbytes()
    model = LoRAModule(base_folder, **options).to(ACCELERATOR).model.eval()
    judge.stir(model)
    given = repeated(prompts(shared, (3, 60, 1, 8)), 8)
    for ids, found in zip(given, sample(model, given, 80, rows=24), strict=True):
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([[*ids, *found.tokens]], device=ACCELERATOR)).logits
        expected = logits[0, len(ids) - 1 : -1].float().log_softmax(-1)[range(len(found.tokens)), found.tokens]
        assert found.log_probs == pytest.approx(expected.tolist(), abs=tolerance)
    assert replay.may_replay(model) == (ACCELERATOR == "cuda")


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_run_at_its_defaults_learns_labels_and_every_command_takes_it(quantize, base_folder, tmp_path):
    if quantize:
        needs_bitsandbytes()
    rows = [{"prompt": f"Ticket {n}: {word}", "completion": word[0]} for n, word in enumerate(["bill", "crash"] * 60)]
    data, run = tmp_path / "tickets.jsonl", tmp_path / "run"
    data.write_text("\n".join(map(json.dumps, rows)))
    fit(base_folder, data, out=run, quantize=quantize, trainer={"accelerator": ACCELERATOR, "devices": 1})
    summary = json.loads((run / "summary.json").read_text())
    assert summary["finished"] and summary["val_loss"] < 0.7 * summary["val_loss_before"]
    assert commands.generate(run, "Ticket 7: crash", device=ACCELERATOR)[0]["answer"] == "c"
    assert commands.generate(run, "Ticket 7: bill", device=ACCELERATOR, constrain=True)[0]["answer"] == "b"
    commands.evaluate(run, device=ACCELERATOR)
    commands.audit(run, device=ACCELERATOR)
    commands.merge(run, out=tmp_path / "merged")
    assert verify(run)["passed"] and verify(tmp_path / "merged")["passed"]


@needs_graphs
@pytest.mark.parametrize("prefix", [[0, 0, 40], [12, 12, 12, 0]], ids=str)
@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("llama", {"dtype": "float16"}, 0.02),
        ("qwen3", {"dtype": "bfloat16", "compile_kernels": True}, 0.1),
        ("mistral", {"dtype": "float16", "quantize": "nf4"}, 0.1),
        ("gpt2", {"dtype": "float16", "modules_to_save": ["ln_f"]}, 0.02),
        ("qwen2", {"dtype": "float16", "dora": True, "train_tokens": [3, 256]}, 0.02),
        ("llama", {"dtype": "float16", "kind": TwoPasses}, 0.02),
        ("llama", {"dtype": "float16", "micro_batch_tokens": 100}, 0.02),
    ],
    ids=str,
)
def test_replayed_passes_equal_plain_ones_on_the_cpu(name, options, tolerance, prefix):
    if "quantize" in options:
        needs_bitsandbytes()
    assert check_run(maker(name, **options), prefix=prefix, tolerance=tolerance, accelerator="cuda") >= 5


@needs_graphs
@pytest.mark.parametrize(
    "trainer", [{"strategy": "ddp", "use_distributed_sampler": False}, {"precision": "bf16-mixed"}], ids=str
)
def test_passes_are_replayed_under_ddp_and_autocast(trainer):
    assert check_run(maker(dtype="bfloat16"), tolerance=0.1, accelerator="cuda", **trainer) == 5
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@needs_graphs
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_model_reaches_its_graphs(change):
    check_change(change, 0.1, "float16", accelerator="cuda")


@needs_graphs
@pytest.mark.parametrize("options", [{"dropout": 0.1}, {"dtype": "float32"}], ids=str)
def test_training_goes_on_where_nothing_can_be_replayed(options):
    module, watch = maker(**{"dtype": "bfloat16"} | options)(), runs.Watch()
    runs.trainer(watch, max_epochs=6, accelerator="cuda").fit(module, runs.loader(tiny.padded(tiny.rows())))
    assert watch.series("train/loss")[-1] < watch.series("train/loss")[0]
    assert module.execution_path()["replayed_passes"] == 0


@needs_graphs
def test_graphs_of_training_and_of_decoding_take_turns_and_give_their_memory_back():
    def sample_between_steps(trainer, module, *_):
        sample(module.model, prompts(), 12)
        assert (cuda_graphs.bytes_in_pools(torch.device("cuda")) > 0) == (trainer.global_step > 1)

    reserved = []
    gc.collect()
    for _ in range(3):
        sampling = LambdaCallback(on_train_batch_end=sample_between_steps)
        assert check_run(maker(dtype="float16"), sampling, tolerance=0.02, accelerator="cuda") == 5
        gc.collect()
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[2] <= reserved[1]


@pytest.mark.parametrize(
    "name",
    [
        "gemma2",
        "gemma3_vision",
        "cohere",
        "granite",
        "phi",
        "phi3_longrope",
        "gpt_neox",
        "opt",
        "bloom",
        "lfm2",
        "qwen3_5",
    ],
)
def test_each_step_of_other_architectures_equals_the_cpu(name):
    check_run(maker(name, dtype="float16"), prefix=12, tolerance=0.1, accelerator=ACCELERATOR)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_each_step_of_a_mixture_of_experts_equals_the_cpu(name):
    def make(**options):
        model = tiny.model(name, num_experts_per_tok=4)
        return LoRAModule(model, targets=["all-linear", "experts"], **{"dtype": "bfloat16"} | options)

    check_run(make, tolerance=0.25, accelerator=ACCELERATOR)


@pytest.mark.parametrize("options", [{}, {"hidden_weight": 1.0}], ids=str)
def test_a_resumed_distillation_follows_the_whole_run_on_the_cpu(options, base_folder, chats_file, tmp_path):
    teacher = tiny.save_base(tmp_path / "teacher", seed=1)

    def losses(accelerator, dtype, steps, resumed=None):
        torch.manual_seed(0)
        module, watch = LoRAModule(base_folder, teacher=teacher, lr=1e-3, dtype=dtype, **options), runs.Watch()
        trainer = runs.trainer(
            watch, LossScaling(256), GracefulCheckpoint(tmp_path), accelerator=accelerator, max_steps=steps
        )
        trainer.fit(module, InstructionDataModule(chats_file, batch_size=3, val_fraction=0), ckpt_path=resumed)
        return watch.series("train/loss")

    found = losses(ACCELERATOR, "float16", 4) + losses(ACCELERATOR, "float16", 8, tmp_path / "last.ckpt")
    (tmp_path / "last.ckpt").unlink()
    assert found == pytest.approx(losses("cpu", "float32", 8), rel=0.01)


def test_fsdp2_on_one_device_equals_peft():
    module, rows, watch = LoRAModule(tiny.model(), dtype="bfloat16"), tiny.rows(prefix=12), runs.Watch()
    judge.stir(module.model)
    twin = judge.peft_twin(tiny.model(), module.model)
    judge.mean_loss(twin, rows).backward()
    try:
        runs.trainer(watch, accelerator=ACCELERATOR, strategy="fsdp2").fit(module, runs.loader(tiny.padded(rows)))
    finally:
        torch.distributed.destroy_process_group()
    judge.assert_same({key: grad.cpu() for key, grad in watch.gradients[0].items()}, judge.gradients(twin), 0.1)
