"""No command replaces what is not its own output, and none loses what it has done."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lightning_lora import InstructionDataModule, LoRAModule, commands
from lightning_lora._export import ownership
from lightning_lora._training.step import Step
from lightning_lora.callbacks import AdapterExport, GracefulCheckpoint
from lightning_lora.cli import main
from lightning_lora.commands import _merging
from lightning_lora.errors import UserError
from tests import exports, runs, tiny
from tests.exports import WEIGHTS, cli

PROMPTS = [f"Count to {number}." for number in range(6)]


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def cell(base, rows, *callbacks, lr=0.01, steps=1, **options):
    module = LoRAModule(base, lr=lr, dtype="float32")
    runs.trainer(*callbacks, max_steps=steps).fit(module, InstructionDataModule(rows), **options)
    return module


@pytest.mark.parametrize(
    "name", ["train.jsonl", "run/adapter/adapter_model.safetensors", "run/config.yaml", "qa.jsonl"]
)
def test_generate_replaces_only_its_own_answers(name, fit):
    run = fit("run", train=tiny.write_chats(Path("train.jsonl"), 4))
    Path("qa.jsonl").write_text('{"prompt": "Hi", "answer": "Hello"}\n')
    before = Path(name).read_bytes()
    with pytest.raises(UserError, match="generate did not write it"):
        commands.generate(run, prompts=PROMPTS, out=name)
    assert Path(name).read_bytes() == before
    for count in (2, 1):
        commands.generate(run, prompts=PROMPTS[:count], out="answers.jsonl", compare=True, max_new_tokens=1)
    assert len(Path("answers.jsonl").read_text().splitlines()) == 1


def test_an_interrupted_generate_keeps_its_answers_and_goes_on(base, caplog):
    def stop_at_the_fourth(row, _):
        if row["prompt"] == PROMPTS[3]:
            raise KeyboardInterrupt

    options = {"prompts": PROMPTS, "batch_size": 2, "dtype": "float32", "max_new_tokens": 4}
    commands.generate(base, out="whole.jsonl", **options)
    with pytest.raises(KeyboardInterrupt):
        commands.generate(base, out="cut.jsonl", on_row=stop_at_the_fourth, **options)
    assert len(Path("cut.jsonl.partial").read_text().splitlines()) == 4
    shutil.copyfile("cut.jsonl.partial", "other.jsonl.partial")
    commands.generate(base, out="other.jsonl", **options | {"max_new_tokens": 3})
    assert "are taken from" not in caplog.text
    commands.generate(base, out="cut.jsonl", **options)
    assert "4 of the 6 answers are taken from" in caplog.text and not Path("cut.jsonl.partial").exists()
    assert Path("cut.jsonl").read_text() == Path("whole.jsonl").read_text()


def test_report_replaces_only_a_report(fit):
    run = fit("run")
    Path("index.html").write_text("<p>Mine</p>")
    with pytest.raises(UserError, match="is no report of lightning-lora"):
        commands.report(run, out="index.html")
    assert commands.report(run, out="page.html") == commands.report(run, out="page.html")


def test_nothing_exports_into_another_run_or_a_model(fit, base, chats_file, capsys):
    run = fit("run")
    before = contents(run), contents(base)
    module = cell(base, chats_file)
    for folder in (run / "adapter", run, base):
        with pytest.raises(SystemExit):
            fit("other", "--export.dirpath", folder)
        with pytest.raises(UserError, match="Choose another folder"):
            cell(base, chats_file, AdapterExport(folder))
        with pytest.raises(UserError, match="Choose another folder"):
            module.save_adapter(folder)
    assert (contents(run), contents(base)) == before


def test_another_programs_adapter_of_other_data_is_refused_before_training(base, chats_file, monkeypatch):
    cell(base, chats_file, AdapterExport("ours"))
    exports.by_peft("stock", base, target_modules=["q_proj"])
    monkeypatch.setattr(ownership, "_writers_of_this_process", set())
    for folder, cause in (("ours", "was trained on other data"), ("stock", "lightning-lora did not write")):
        before = contents(folder)
        with pytest.raises(UserError, match=cause):
            cell(base, tiny.write_chats(Path("other.jsonl"), 3), AdapterExport(folder))
        assert contents(folder) == before


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_cell_runs_again_and_the_earlier_results_are_kept(is_restarted, base, chats_file, monkeypatch):
    def run(**options):
        return cell(
            base, chats_file, AdapterExport("adapter", every_n_train_steps=1), GracefulCheckpoint("saves"), **options
        )

    run()
    first, checkpoint = contents("adapter"), Path("saves/last.ckpt").read_bytes()
    if is_restarted:
        monkeypatch.setattr(ownership, "_writers_of_this_process", set())
    run(lr=0.02, steps=2)
    assert contents("adapter.previous-1") == first != contents("adapter")
    assert Path("saves/previous-1.ckpt").read_bytes() == checkpoint
    run(lr=0.02, steps=3, ckpt_path="saves/last.ckpt").save_adapter("adapter")
    assert sorted(path.name for path in [*Path().glob("*previous*"), *Path("saves").iterdir()]) == [
        "adapter.previous-1",
        "last.ckpt",
        "previous-1.ckpt",
    ]


def test_a_resume_with_no_checkpoint_does_not_train_over_a_finished_run(fit, capsys):
    run = fit("run")
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    printed = cli(capsys, "fit", "--out", run, "--resume", "--trainer.max_steps", 4, status=2)
    assert "no checkpoint to resume from" in printed.err and contents(run) == before


def test_of_two_merges_into_one_folder_the_later_fails_and_nothing_mixes(fit, monkeypatch):
    first, second, write = fit("first"), fit("second", "--model.lr", 0.1), _merging.write_shards

    def while_another_finishes(*arguments):
        monkeypatch.setattr(_merging, "write_shards", write)
        commands.merge(second, "elsewhere", shard_mb=0.1)
        Path("elsewhere").rename("merged")
        return write(*arguments)

    monkeypatch.setattr(_merging, "write_shards", while_another_finishes)
    with pytest.raises(UserError, match="merged is not empty"):
        commands.merge(first, "merged")
    assert commands.verify("merged")["passed"] and not Path("merged/model.safetensors").exists()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_out_of_memory_saves_the_last_step_and_its_advice_resumes_exactly(
    accumulate, fit, tmp_path, capsys, monkeypatch
):
    flags = ["--trainer.max_steps", 6, "--trainer.accumulate_grad_batches", accumulate, "--data.val_fraction", 0]
    unbroken, train, calls = fit("unbroken", *flags), Step.train, []

    def starve(*arguments):
        calls.append(loss := train(*arguments))
        if len(calls) == 4 * accumulate:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return loss

    monkeypatch.setattr(Step, "train", starve)
    with pytest.raises(SystemExit):
        fit("run", *flags)
    assert torch.load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == 3
    first, *lines = capsys.readouterr().err.partition("Out of memory")[2].splitlines()
    advised = [word for line in lines if line.startswith("  --") for word in line.partition("(")[0].split()]
    main([*shlex.split(first.partition("lightning-lora ")[2]), *advised])
    assert advised and json.loads((tmp_path / "run/summary.json").read_text())["finished"]
    torch.testing.assert_close(
        *(load_file(run / "adapter" / WEIGHTS) for run in (tmp_path / "run", unbroken)), atol=1e-4, rtol=0
    )


def test_evaluate_out_of_memory_advises_its_own_flags(fit, capsys, monkeypatch):
    def starve(*_, **__):
        raise MemoryError

    run = fit("run")
    monkeypatch.setattr("lightning_lora._inference.model.load_weights", starve)
    printed = cli(capsys, "evaluate", run, status=1).err
    assert "--batch_size" in printed and "--model." not in printed
