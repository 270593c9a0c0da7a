"""Any kind of adapter, judged by stock PEFT through the folder that it is saved in."""

import copy

import peft
import pytest
import torch

from lightning_lora import InstructionDataModule, LoRAModule, PeftAdapterBundle
from lightning_lora.commands import generate, merge, verify
from tests import judge, runs, tiny
from tests.exports import load, logits, stock_answer

ROWS = [{"prompt": f"Count to {count}.", "completion": " ".join(map(str, range(count)))} for count in (2, 3, 5, 4)]


def stir(model):
    """Every trained tensor, away from where it starts."""
    generator = torch.Generator().manual_seed(1)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)


def with_nf4_experts(model):
    for name, parameter in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            parameter.data = judge.through_nf4(parameter.data)
    return judge.round_to_nf4(model)


def in_peft(base, adapter, **options):
    base.set_attn_implementation("eager")
    return peft.PeftModel.from_pretrained(base, adapter, **options)


def check_gradients(module, base, folder, rows=None, tolerance=1e-4):
    """Of one step, by PEFT's keys. Returns PEFT's model."""
    rows = rows or tiny.rows()
    stir(module.model)
    module.save_adapter(folder)
    twin = in_peft(base, folder, is_trainable=True)
    expected, found = judge.mean_loss(twin, rows), module.training_step(tiny.padded(rows))
    assert found.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    (found + expected).backward()
    ours, theirs = _as_gradients(module.model), _as_gradients(twin)
    theirs = peft.get_peft_model_state_dict(theirs, save_embedding_layers=False)
    judge.assert_same(PeftAdapterBundle.from_model(ours).peft_state_dict(), theirs, tolerance)
    return twin


def _as_gradients(model):
    copied = copy.deepcopy(model)
    for original, parameter in zip(model.parameters(), copied.parameters(), strict=True):
        if original.requires_grad:
            parameter.data = torch.zeros_like(parameter) if original.grad is None else original.grad
    return copied


def check_whole_run(base, folder, rows=ROWS, data=None, **options):
    """Trains, resumes half way, and then uses the result in every command. Returns the module."""

    def fit(steps, **resume):
        torch.manual_seed(0)
        module, trainer = LoRAModule(base, lr=1e-2, rank=4, dtype="float32", **options), runs.trainer(max_steps=steps)
        trainer.fit(module, InstructionDataModule(rows, batch_size=2, val_fraction=0, **data or {}), **resume)
        trainer.save_checkpoint(folder / f"{steps}.ckpt")
        return module.eval()

    fit(1)
    unbroken, module = fit(3), fit(3, ckpt_path=folder / "1.ckpt")
    judge.assert_identical(runs.weights(module), runs.weights(unbroken))
    expected = logits(module)
    torch.testing.assert_close(logits(LoRAModule.load_from_checkpoint(folder / "3.ckpt").eval()), expected)

    module.save_adapter(folder / "adapter")
    merge(folder / "3.ckpt", folder / "merged")
    merged = load(folder / "merged")
    torch.testing.assert_close(logits(merged), expected, atol=2e-4, rtol=1e-4)
    for export in ("adapter", "merged"):
        assert [check for check in verify(folder / export)["checks"] if not check["passed"]] == []
    answer = stock_answer(merged, module.trainer.datamodule.export_tokenizer(), [{"role": "user", "content": "Hi"}], 4)
    assert generate(folder / "adapter", "Hi", max_new_tokens=4, temperature=0)[0]["answer"] == answer
    return module
