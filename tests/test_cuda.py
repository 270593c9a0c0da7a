"""What only a GPU can show. The judge stays on the CPU, in fp32."""

import pytest
import torch

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora.callbacks import AdapterExport, LossScaling, PhaseProfiler
from lightning_lora.commands import verify
from tests import judge, runs, tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
ACCELERATOR = "cuda"


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1), ("float16", 0.02)])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt2"])
def test_a_step_equals_peft_on_the_cpu(name, checkpointing, dtype, tolerance, caplog):
    module, rows = (
        LoRAModule(tiny.model(name), dtype=dtype, activation_checkpointing=checkpointing),
        tiny.rows(prefix=12),
    )
    judge.stir(module.model)
    twin, watch = judge.peft_twin(tiny.model(name), module.model), runs.Watch()
    judge.mean_loss(twin, rows).backward()
    runs.trainer(watch, LossScaling(256), accelerator=ACCELERATOR).fit(module, runs.loader(tiny.padded(rows)))
    judge.assert_same({key: grad.cpu() for key, grad in watch.gradients[0].items()}, judge.gradients(twin), tolerance)
    assert "plain path" not in caplog.text and "row by row" not in caplog.text


@pytest.mark.parametrize("optimizer", ["adamw", "paged_adamw_8bit"])
def test_an_nf4_run_learns_is_profiled_and_its_export_verifies(optimizer, base_folder, chats_file, tmp_path):
    module = LoRAModule(base_folder, quantize="nf4", optimizer=optimizer, lr=3e-3)
    watch, profiler = runs.Watch(), PhaseProfiler(report_interval=0)
    trainer = runs.trainer(watch, profiler, AdapterExport(tmp_path), accelerator=ACCELERATOR, max_epochs=3)
    trainer.fit(module, InstructionDataModule(chats_file))
    assert watch.validations[-1][1] < watch.validations[0][1]
    assert profiler.report()["phases"]["backward"]["total_seconds"] > 0
    assert verify(tmp_path)["passed"]
