"""The GPU check, on the CPU. No test here asserts a time."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass, field

import psutil
import pytest

from benchmarks.gpu_check import check, prepare
from benchmarks.gpu_check.__main__ import main, parse
from benchmarks.gpu_check.results import Results, Run, Status
from benchmarks.speed.launch import NoResult
from benchmarks.speed.process import ROOT, Child
from benchmarks.speed.workloads import Workload

pytestmark = pytest.mark.bench


def write_tests(folder, text):
    (folder / "test_some.py").write_text(f"import os, time, pytest\n{text}\n")
    return folder / "test_some.py"


def wait_until(condition):
    give_up = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.05)


def read_results(folder):
    return json.loads((folder / "results.json").read_text())


def test_the_command_at_toy_size_gives_tests_memory_and_speed(tmp_path):
    tests = write_tests(tmp_path, "def test_device(): assert os.environ['LIGHTNING_LORA_TEST_ACCELERATOR'] == 'cpu'")
    flags = "--device cpu --steps 2 --minutes 30 --contenders ours-checkpointing trl-best"
    command = [sys.executable, "-m", "benchmarks.gpu_check", *flags.split(), "--tests", tests, "--out", tmp_path]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    results = read_results(tmp_path)
    trl, ours = results["runs"]
    assert results["machine"]["versions"]["torch"]
    assert [step["status"] for step in (results["tests"], ours, trl)] == ["passed"] * 3
    assert ours["measured"]["val_loss"] == pytest.approx(trl["measured"]["val_loss"], rel=1e-3)
    assert ours["measured"]["trainable_parameters"] == trl["measured"]["trainable_parameters"]
    assert ours["plan"]["peak_memory_bytes"] == pytest.approx(ours["measured"]["fit_peak_memory_bytes"], rel=0.5)
    assert ours["plan"]["activation_checkpointing"] and ours["measured"]["used"]["activation_checkpointing"]
    assert trl["measured"]["used"]["padding_free"] and not trl["measured"]["used"]["activation_checkpointing"]
    summary = (tmp_path / "summary.txt").read_text()
    assert summary in ended.stdout and "1 passed" in summary and f"{ours['tokens_per_second']:,.0f}" in summary
    assert f"decodes {ours['measured']['decoded_tokens_per_second']['8']:,.0f} tokens/s in a batch of 8" in summary
    assert "test_device" in (tmp_path / "tests.xml").read_text()


def test_the_deadline_stops_the_children_and_what_was_left_out_is_recorded(tmp_path):
    tests = write_tests(tmp_path, "def test_endless(): time.sleep(3600)")
    before = psutil.Process().children(recursive=True)
    main(["--device", "cpu", "--minutes", "0.26", "--contenders", "ours", "--tests", str(tests), f"--out={tmp_path}"])
    results = read_results(tmp_path)
    assert {step["status"] for step in (results["tests"], results["preparation"], *results["runs"])} == {"out of time"}
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def test_a_terminated_check_keeps_its_results_and_leaves_no_process_or_folder(tmp_path, monkeypatch):
    started = tmp_path / "started"
    tests = write_tests(tmp_path, f"def test_endless(): os.mkdir({str(started)!r}); time.sleep(3600)")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device", "cpu", "--tests", tests, "--out", tmp_path]
    with psutil.Popen(command, cwd=ROOT) as process:
        try:
            wait_until(started.exists)
            children = process.children()
        finally:
            process.terminate()
    assert read_results(tmp_path)["tests"]["status"] == "pending"
    assert not list(tmp_path.glob("gpu-check-*"))
    assert children and not any(child.is_running() for child in children)


def test_a_child_at_its_limit_is_killed_with_what_it_started():
    script = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import time; time.sleep(3600)'])"
    before = set(psutil.Process().children(recursive=True))
    with Child([sys.executable, "-c", script], {}, seconds=0) as child:  # the limit is looked at only by `wait`
        wait_until(lambda: len(set(psutil.Process().children(recursive=True)) - before) == 2)
        family = set(psutil.Process().children(recursive=True)) - before
        child.wait()
    assert child.timed_out
    wait_until(lambda: all(is_dead(process) for process in family))


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("text", "seconds", "status", "reason"),
    [
        ("def test_good(): assert 1\ndef test_bad(): assert 0", 600, "failed", "1 failed, 1 passed"),
        ("def test_crash(): os._exit(9)", 600, "failed", "status 9"),
        ("def test_endless(): time.sleep(3600)", 0, "failed", "was stopped"),
        ("def test_other(): pytest.skip('needs CUDA')", 600, "skipped", "1 skipped"),
    ],
)
def test_what_fails_crashes_hangs_or_is_missing_does_not_pass(tmp_path, monkeypatch, text, seconds, status, reason):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # which halves pytest's start
    (tmp_path / "torch.py").write_text("raise ImportError('a broken installation')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    monkeypatch.setattr(check, "_TEST_SECONDS", seconds)
    with pytest.raises(SystemExit, match="1"):
        main(["--device=cpu", "--contenders=ours", f"--tests={write_tests(tmp_path, text)}", f"--out={tmp_path}"])
    results = read_results(tmp_path)
    assert results["tests"]["status"] == status and reason in results["tests"]["reason"]
    assert "a broken installation" in results["preparation"]["reason"]
    assert [run["reason"] for run in results["runs"]] == ["the model was not prepared", "bitsandbytes is not installed"]


@dataclass
class SmallGpu:
    """A launcher whose runs fit up to a micro-batch of `most_rows`, or with checkpointing."""

    most_rows: int
    loss: float = 2.0
    variables: dict = field(default_factory=dict)

    def run(self, name, workload, nf4, settings, seconds):
        if settings.get("micro_batch", 8) > self.most_rows and not settings.get("activation_checkpointing"):
            raise NoResult("it failed", ["torch.OutOfMemoryError: CUDA out of memory."])
        return {"val_loss": self.loss, "seconds": 1.0}


@pytest.fixture
def measure(tmp_path, monkeypatch):
    def on(launcher, contender, plans=None):
        monkeypatch.setattr("torch.cuda.is_available", lambda: True)
        workload = Workload("rows", 2, None, [{"input_ids": [0]}] * 16, tmp_path, tmp_path)
        run = Run("random-8b", contender)
        prepared = prepare.Prepared(launcher, workload, 1, plans or {}, has_weights=True, machine={})
        check.Check(parse([f"--out={tmp_path}"]), tmp_path).measure(run, prepared)
        return run

    return on


@pytest.mark.parametrize(("most_rows", "rows", "checkpointing"), [(8, 8, False), (5, 4, False), (0, 2, True)])
def test_a_peer_gets_the_largest_passes_that_fit(measure, most_rows, rows, checkpointing):
    run = measure(SmallGpu(most_rows), "trl-best")
    assert run.status == Status.PASSED and not run.output
    assert (run.settings["micro_batch"], run.settings["activation_checkpointing"]) == (rows, checkpointing)


@pytest.mark.parametrize(("contender", "failures"), [("ours", ["random-8b ours"]), ("trl-defaults", [])])
@pytest.mark.parametrize("launcher", [SmallGpu(0), SmallGpu(8, loss=float("nan"))])
def test_a_failing_run_fails_the_check_only_if_ours(measure, launcher, contender, failures):
    run = measure(launcher, contender)
    assert run.status == Status.FAILED
    assert Results([run]).failures() == failures


def test_what_does_not_fit_by_the_plan_is_not_tried_by_a_peer_either(measure):
    run = measure(SmallGpu(8), "trl-best", {"random-8b ours": {"fits": False, "peak_memory_bytes": 9e9}})
    assert run.status == Status.SKIPPED and "9.0 GB do not fit" in run.reason


def test_we_are_compared_with_the_fastest_peer_that_ran():
    def run(contender, speed, memory):
        measured = {"val_loss": 2, "peak_memory_bytes": memory, "used": {}}
        return Run("m", contender, status=Status.PASSED, tokens_per_second=speed, measured=measured)

    late = Run("m", "litgpt", status=Status.OUT_OF_TIME)
    results = Results([run("ours", 300, 1e9), run("trl-best", 100, 2e9), run("trl-padded", 200, 4e9), late])
    assert "Speed 1.50x and memory 0.25x that of trl-padded" in results.summary()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--minutes", "0"], "--minutes must be"),
        (["--steps", "1"], "--steps must be"),
        (["--tests", "nowhere.py"], "does not exist"),
        (["--out", __file__], "is a file"),
        ([], "finds no GPU"),
    ],
)
def test_a_mistake_ends_with_status_2_and_writes_nothing(tmp_path, monkeypatch, capsys, args, message):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        main(["--out", str(tmp_path / "out"), *args])
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
