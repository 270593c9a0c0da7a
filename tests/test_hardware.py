import pytest
import torch

from lightning_lora import hardware
from lightning_lora._system import devices


def test_half_and_back_leaves_token_ids_alone():
    values, ids = torch.tensor([1.5, 1e5]), torch.tensor([70000])
    assert hardware.to_half(values).dtype == torch.float16
    assert hardware.to_float(hardware.to_half(values)).tolist() == [1.5, float("inf")]
    assert hardware.to_float(hardware.to_half(ids)) is ids


def test_half_savings():
    assert hardware.half_savings(torch.zeros(10, 10)) == hardware.half_savings(100) == 200
    assert hardware.half_savings(torch.nn.Linear(3, 2)) == 16
    assert hardware.half_savings(torch.zeros(5).half()) == hardware.half_savings(torch.zeros(5).long()) == 0


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpu_takes_bf16_only_with_instructions_for_it(native, dtype, monkeypatch):
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: native)
    assert hardware.supports_mixed_precision("cpu") == native
    assert devices.best_dtype(torch.device("cpu")) == dtype


@pytest.mark.parametrize(
    ("major", "mixed", "dtype"), [(6, False, torch.float16), (7, True, torch.float16), (8, True, torch.bfloat16)]
)
def test_a_gpu_is_judged_by_its_generation(major, mixed, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    assert hardware.supports_mixed_precision("cuda:0") == mixed
    assert devices.best_dtype(torch.device("cuda:0")) == dtype


def test_the_tightest_container_limit_counts(tmp_path):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "own").write_text("0::/job/step\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    assert devices.container_limit(tmp_path, tmp_path / "own") is None
    (tmp_path / "job/memory.max").write_text("4000\n")
    (tmp_path / "memory.max").write_text("9000\n")
    assert devices.container_limit(tmp_path, tmp_path / "own") == 4000
