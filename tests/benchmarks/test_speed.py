"""The speed benchmark's arithmetic and fairness. No test here depends on a time."""

import json

import peft
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed import models
from benchmarks.speed.__main__ import main
from benchmarks.speed.contenders.attention import check_packed_rows
from benchmarks.speed.contenders.stock import lora_config
from benchmarks.speed.flops import model_flops
from benchmarks.speed.meter import validation_loss
from benchmarks.speed.workloads import make_workload, read_rows
from tests import tiny

pytestmark = pytest.mark.bench


def test_validation_loss_equals_that_of_transformers_on_a_padded_batch():
    model, rows = tiny.model(), tiny.rows()
    examples = [{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in rows]
    expected = model(**tiny.padded(rows)).loss.item()
    assert validation_loss(model, examples, torch.device("cpu")) == pytest.approx(expected, rel=1e-5)


def test_flops_are_near_what_torch_counts_for_peft(tmp_path):
    model = tiny.model(num_hidden_layers=8)
    model.config.save_pretrained(tmp_path)
    ids = torch.arange(4)[None]  # so short that attention, which torch counts in its own way, is next to nothing
    adapted = peft.get_peft_model(model, lora_config())
    with FlopCounterMode(display=False) as counter:
        adapted(input_ids=ids, labels=ids).loss.backward()
    example = {"input_ids": ids[0].tolist(), "labels": ids[0].tolist()}
    assert model_flops(tmp_path, [example]) == pytest.approx(counter.get_total_flops(), rel=0.03)


def test_a_random_model_in_several_files_loads_whole_and_starts_as_transformers_would(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "_FILE_BYTES", 100_000)
    folder = models.model_folder("random-tiny", tmp_path, [{"text": "some words"}], torch.device("cpu"))
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert len(list(folder.glob("*.safetensors"))) > 1 and not any(report.values())
    stock = transformers.AutoModelForCausalLM.from_config(model.config)
    for found, expected in zip(model.parameters(), stock.parameters(), strict=True):
        assert found.float().norm().item() == pytest.approx(expected.float().norm().item(), rel=0.1)


def test_sdpa_keeps_packed_rows_apart_and_an_attention_that_does_not_is_refused():
    def merely_causal(module, query, key, value, *_, **__):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2), None

    transformers.AttentionInterface.register("merely_causal", merely_causal)
    check_packed_rows("sdpa", "cpu", torch.float32)
    with pytest.raises(RuntimeError, match="attends to the one before"):
        check_packed_rows("merely_causal", "cpu", torch.float32)


def test_validation_rows_are_not_trained_on_and_do_not_depend_on_the_steps(base_folder, chats_file, tmp_path):
    def split(steps):
        arguments = {"steps": steps, "val_rows": 5, "own_template": True}
        workload = make_workload("chats", read_rows(chats_file), base_folder, tmp_path / str(steps), **arguments)
        return json.loads(workload.examples_file.read_text())

    short, long = split(2), split(5)
    assert short["val"] == long["val"] and len(long["train"]) == 40
    assert not any(example in long["train"] for example in long["val"])


def test_ratios_are_of_medians_and_name_the_fastest_peer(tmp_path, capsys):
    def run(contender, speed, memory=2e9):
        figures = {"tokens_per_second": speed, "flops_per_second": speed, "peak_memory_bytes": memory, "val_loss": 2}
        return {**place, "contender": contender, "first_step_seconds": 1, **figures}

    place = {"model": "m", "workload": "w", "steps": 3, "val_rows": 4, "nf4": False, "product_flops_per_second": 600}
    runs = [run("ours", speed, 1e9) for speed in (100, 300, 900)] + [run("trl-defaults", 50), run("trl-best", 150)]
    runs.append({**place, "contender": "litgpt", "error": "it failed"})
    machine = {"device": "CPU", "threads": 2, "dtype": "float32"}
    for name, some in (("a", runs[:2]), ("b", runs[2:])):
        (tmp_path / name).write_text(json.dumps({"machine": machine, "runs": some}))
    main(["--show", str(tmp_path / "a"), str(tmp_path / "b")])
    table = capsys.readouterr().out
    assert "| ours | 3 | 300 (100 to 900) | 50% | 1.00 |" in table and "| litgpt | 0 | it failed |" in table
    assert "fastest peer (trl-best): speed 2.00x, memory 0.50x" in table and "defaults: speed 6.00x" in table


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Pass --data"),
        (["--workloads", "other"], "no workload 'other'"),
        (["--data", ".", "--steps", "1"], "at least 2"),
        (["--data", ".", "--set", "litgpt.micro_batch=3"], "must divide"),
        (["--data", "nowhere", "--contenders", "ours"], "Cannot read nowhere"),
        (["--show", "nowhere.json"], "holds no results"),
    ],
)
def test_a_mistake_ends_with_status_2(capsys, args, message):
    with pytest.raises(SystemExit, match="2"):
        main(args)
    assert message in capsys.readouterr().err


def test_we_and_trl_train_as_many_parameters_to_the_same_loss(base_folder, chats_file, tmp_path):
    flags = "--contenders ours trl-best --nf4 off --steps 3 --repeats 1 --val-rows 3 --device cpu --dtype float32"
    out = tmp_path / "speed.json"
    main([*flags.split(), "--models", str(base_folder), "--workloads", f"chats={chats_file}", "--out", str(out)])
    ours, trl = json.loads(out.read_text())["runs"]
    assert ours["trainable_parameters"] == trl["trainable_parameters"]
    assert ours["val_loss"] == pytest.approx(trl["val_loss"], rel=0.01)


def test_both_run_dpo_on_the_same_tokens(base_folder, tmp_path):
    """The meter refuses a run on other tokens. Each tool draws its own first weights, so the losses are only close."""
    (pairs := tmp_path / "pairs.json").write_text(json.dumps(tiny.preferences(20)))
    flags = "--contenders ours trl-best --nf4 off --steps 3 --repeats 1 --val-rows 3 --device cpu --dtype float32"
    out = tmp_path / "speed.json"
    main([*flags.split(), "--models", str(base_folder), "--workloads", f"dpo={pairs}", "--out", str(out)])
    ours, trl = json.loads(out.read_text())["runs"]
    assert ours["trainable_parameters"] == trl["trainable_parameters"]
    assert ours["val_loss"] == pytest.approx(trl["val_loss"], rel=0.002)
