import pytest
import torch
import transformers

from benchmarks import host_overhead
from benchmarks.operations.__main__ import long_row_bytes
from benchmarks.operations.counter import Counter
from benchmarks.operations.meta_model import MetaModel, rows_of
from lightning_lora._memory.estimate import Savings

SIZES = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 4}
SIZES |= {"num_hidden_layers": 3, "vocab_size": 272}


def test_the_counter_counts_what_plain_torch_does():
    x, weight = torch.empty(512, 1024, device="meta"), torch.empty(1024, 300, device="meta")
    with Counter() as counter:
        (x @ weight).T.add(1).sum().item()
    out = 512 * 300 * 4
    assert vars(counter.counts) == {
        "launches": 3,
        "traffic": 3 * out + 4,
        "flops": 2 * 512 * 1024 * 300,
        "syncs": 1,
        "peak": 2 * out,
    }


@pytest.mark.parametrize(
    "config",
    [transformers.Qwen3Config(**SIZES), transformers.MistralConfig(**SIZES, sliding_window=100)],
    ids=["qwen3", "sliding window"],
)
def test_a_layer_takes_at_most_90_launches_and_a_pass_never_waits_for_the_device(config):
    model = MetaModel(config)
    assert 60 < model.count_a_block(rows_of(4, 200), compiled=True).launches <= 90
    assert model.count(rows_of(4, 200, prefix=100), Savings(checkpointing=True), compiled=True).syncs == 0
    assert model.runner.attention_kernels == {"varlen"}


def test_the_plan_of_a_long_row_on_a_gpu_is_near_the_count():
    model = MetaModel(config := transformers.LlamaConfig(**SIZES))
    peaks = []
    for savings in (Savings(True), Savings(True, True), Savings(True, True, True)):
        counted, planned = long_row_bytes(model, config, 12_000, savings)
        assert planned == pytest.approx(counted, rel=0.15)
        peaks.append(counted)
    assert peaks[0] > peaks[1] > peaks[2]


def test_the_host_benchmark_times_both_tools(capsys):
    host_overhead.main(["--layers", "1", "--repeats", "1"])
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()] == ["lightning-lora", "PEFT"]
