"""The GPU check, on the CPU. No test here asserts a time."""

import json
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from benchmarks.gpu_check import agenda, schedule
from benchmarks.gpu_check.__main__ import main
from benchmarks.gpu_check.agenda import Case
from benchmarks.gpu_check.deadline import Deadline, Limit
from benchmarks.gpu_check.prepared import Prepared
from benchmarks.gpu_check.results import Results, Run, Status, Suite
from benchmarks.gpu_check.runs import obstacle, perform, settings_for, twin_of
from benchmarks.gpu_check.suite import SuiteProcess
from benchmarks.gpu_check.summary import render
from benchmarks.speed.launch import Launcher, NoResult
from benchmarks.speed.process import ROOT, Child
from benchmarks.speed.workloads import Workload

pytestmark = pytest.mark.slow

PLAN = {
    "fits": True,
    "peak_memory_bytes": 9e9,
    "available_bytes": 10e9,
    "parts": {"base": 4e9, "activations": 4e9, "logits": 1e9},
}


@pytest.fixture
def prepared(tmp_path):
    """One step of 1,700 tokens, or 8,000 once padded."""
    train = [{"input_ids": [0] * length} for length in [100] * 7 + [1000]]
    workload = Workload("rows", 2, None, train, tmp_path / "rows.jsonl", tmp_path / "examples.json")
    return Prepared(workload, "float32", 1, {"ours": PLAN}, peer_token_bytes=10**6, lacks_disk=None)


def write_tests(folder, text):
    (folder / "test_some.py").write_text(f"import os, time, pytest\n{text}\n")
    return folder / "test_some.py"


def wait_until(condition):
    give_up = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.05)


def test_the_command_at_toy_size_gives_tests_memory_and_speed(tmp_path):
    tests = write_tests(tmp_path, "def test_device(): assert os.environ['LIGHTNING_LORA_TEST_ACCELERATOR'] == 'cpu'")
    flags = "--device cpu --steps 2 --minutes 30 --contenders ours-checkpointing trl-best litgpt"
    command = [sys.executable, "-m", "benchmarks.gpu_check", *flags.split(), "--tests", tests]
    command += ["--litgpt-python", tmp_path / "absent", "--out", tmp_path / "out.json"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    results = json.loads((tmp_path / "out.json").read_text())
    trl, ours, litgpt = results["runs"]
    assert results["finished"] and results["machine"]["versions"]["torch"]
    assert [step["status"] for step in (results["tests"], ours, trl, litgpt)] == ["passed"] * 3 + ["skipped"]
    assert ours["measured"]["val_loss"] == pytest.approx(trl["measured"]["val_loss"], rel=1e-3)
    assert ours["measured"]["trainable_parameters"] == trl["measured"]["trainable_parameters"]
    assert ours["plan"]["peak_memory_bytes"] == pytest.approx(ours["measured"]["fit_peak_memory_bytes"], rel=0.5)
    assert ours["plan"]["activation_checkpointing"] and ours["measured"]["used"]["activation_checkpointing"]
    assert trl["measured"]["used"]["padding_free"] and not trl["measured"]["used"]["activation_checkpointing"]
    assert "Tests: 1 passed" in ended.stdout and "LitGPT is not installed" in ended.stdout
    assert f"{ours['tokens_per_second']:,.0f}" in ended.stdout
    assert f"decodes {ours['measured']['decoded_tokens_per_second']['8']:,.0f} tokens/s for 8 prompts" in ended.stdout


def test_the_deadline_stops_the_children_and_what_was_left_out_is_recorded(tmp_path, capsys):
    tests, out = write_tests(tmp_path, "def test_endless(): time.sleep(3600)"), tmp_path / "out.json"
    before = psutil.Process().children(recursive=True)
    main(["--device", "cpu", "--minutes", "0.01", "--contenders", "ours", "--tests", str(tests), "--out", str(out)])
    results = json.loads(out.read_text())
    assert {step["status"] for step in (results["tests"], results["preparation"], *results["runs"])} == {"out of time"}
    assert "not all of it ran" in capsys.readouterr().out
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def test_a_terminated_check_keeps_its_results_and_leaves_no_process_or_folder(tmp_path, monkeypatch):
    tests = write_tests(tmp_path, "def test_quick(): assert os.sep\ndef test_endless(): time.sleep(3600)")
    out, scratch = tmp_path / "out.json", tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device", "cpu", "--tests", tests, "--out", out]
    with psutil.Popen(command, cwd=ROOT) as check:
        try:
            wait_until(lambda: out.exists() and '"status": "passed",\n    "detail"' in out.read_text())
            children = check.children()
        finally:
            check.terminate()
    results = json.loads(out.read_text())
    assert [outcome["status"] for outcome in results["tests"]["outcomes"].values()] == ["passed", "pending"]
    assert not results["finished"] and not list(scratch.glob("gpu-check-*"))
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


def test_a_limit_is_the_allowance_until_the_deadline_is_nearer():
    assert Deadline(540).limit(180) == Limit(180, is_deadline=False)
    assert Deadline(1080).limit(180) == Limit(360, is_deadline=False)
    assert Deadline(540, began=time.monotonic() - 530).limit(180) == Limit(0, is_deadline=True)


@pytest.mark.parametrize(
    ("text", "seconds", "status", "reason"),
    [
        ("def test_good(): assert 1\ndef test_bad(): assert 0", 600, Status.FAILED, "1 of 2 failed"),
        ("import absent_module", 600, Status.FAILED, "1 of 1 failed"),
        ("def test_crash(): os._exit(9)", 600, Status.FAILED, "status 9"),
        ("def test_endless(): time.sleep(3600)", 0, Status.FAILED, "was stopped"),
        ("def test_other(): pytest.skip('needs CUDA')", 600, Status.SKIPPED, "needs CUDA"),
    ],
)
def test_tests_that_fail_crash_hang_or_skip_do_not_pass(tmp_path, monkeypatch, text, seconds, status, reason):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # which halves pytest's start
    suite = Suite()
    with SuiteProcess(suite, write_tests(tmp_path, text), "cpu", tmp_path, {}, Limit(seconds, False)) as process:
        process.wait()
        process.update()
    assert suite.status == status and reason in suite.reason


def test_a_failing_preparation_gives_status_1_and_missing_packages_are_skipped(tmp_path, monkeypatch, capsys):
    (tmp_path / "torch.py").write_text("raise ImportError('a broken installation')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    find_spec = agenda.find_spec
    for module in (agenda, schedule):
        absent = ("pytest", "trl", "bitsandbytes")
        monkeypatch.setattr(
            module, "find_spec", lambda name, absent=absent: None if name in absent else find_spec(name)
        )
    with pytest.raises(SystemExit, match="1"):
        main(["--device", "cpu", "--contenders", "ours", "trl-best", "--out", str(tmp_path / "out.json")])
    results = json.loads((tmp_path / "out.json").read_text())
    assert [step["reason"] for step in (results["tests"], *results["runs"])] == [
        "pytest is not installed",
        "the model was not prepared",
        "trl is not installed",
        "bitsandbytes is not installed",
    ]
    assert "a broken installation" in capsys.readouterr().out


@pytest.mark.parametrize(("contender", "fails_the_check"), [("ours", True), ("peft-lightning", False)])
def test_a_failing_run_is_recorded_and_fails_the_check_only_if_ours(prepared, tmp_path, contender, fails_the_check):
    for name in ("lightning", "peft"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('a broken installation')")
    launcher = Launcher(tmp_path, tmp_path, "cpu", "float32", tmp_path, {"PYTHONPATH": str(tmp_path)})
    run = Run(case=Case("random-tiny", contender))
    perform(run, prepared, launcher, Deadline(540))
    assert run.status == Status.FAILED and "a broken installation" in run.reason and run.output
    assert bool(Results({}, [run]).failures()) == fails_the_check


def test_a_run_that_the_deadline_stops_is_no_failure(prepared, tmp_path):
    run = Run(case=Case("random-tiny", "ours"))
    perform(run, prepared, Launcher(tmp_path, tmp_path, "cpu", "float32", tmp_path), Deadline(0.1))
    assert run.status == Status.OUT_OF_TIME


@pytest.mark.parametrize(("loss", "status"), [(2.0, Status.PASSED), (float("nan"), Status.FAILED)])
def test_a_peer_out_of_memory_tries_checkpointing_and_must_end_with_a_finite_loss(prepared, loss, status):
    class SmallGpu:
        def run(self, name, workload, nf4, settings, seconds):
            if not settings.get("activation_checkpointing"):
                raise NoResult("it failed", ["torch.OutOfMemoryError: CUDA out of memory."])
            return {"val_loss": loss, "seconds": 1.0}

    run = Run(case=Case("random-8b", "trl-best"))
    perform(run, prepared, SmallGpu(), Deadline(540))
    assert run.status == status and run.settings["activation_checkpointing"]


@pytest.mark.parametrize(
    ("contender", "token_bytes", "rows", "checkpointing"),
    [("trl-best", 1e6, 8, False), ("trl-padded", 1e6, 4, False), ("trl-padded", 1e7, 2, True)],
)
def test_a_peer_gets_the_largest_passes_that_fit(prepared, contender, token_bytes, rows, checkpointing):
    settings = settings_for(Case("random-8b", contender), replace(prepared, peer_token_bytes=token_bytes), "cuda")
    assert (settings["micro_batch"], settings["activation_checkpointing"]) == (rows, checkpointing)


def test_variants_that_memory_has_made_the_same_run_once(prepared):
    whole, halves = Case("random-1b", "trl-padded"), Case("random-1b", "trl-padded", most_rows=4)
    for token_bytes, is_repeat in ((1e6, True), (1e3, False)):
        prepared = replace(prepared, peer_token_bytes=token_bytes)
        first = Run(case=whole, status=Status.PASSED, settings=settings_for(whole, prepared, "cuda"))
        assert twin_of(Run(case=halves), [first], prepared, "cuda") is (first if is_repeat else None)


def test_what_does_not_fit_by_the_plan_is_not_tried_by_a_peer_either(prepared):
    too_large = replace(prepared, plans={"ours": PLAN | {"fits": False}, "ours NF4": PLAN})
    assert "9.0 GB do not fit" in obstacle(Case("random-8b", "trl-best"), too_large)
    assert obstacle(Case("random-8b", "trl-best", nf4=True), too_large) is None


def test_we_are_compared_with_the_fastest_variant_that_ran():
    def run(contender, speed, memory):
        measured = {"val_loss": 2, "peak_memory_bytes": memory, "used": {}}
        return Run(case=Case("m", contender), status=Status.PASSED, tokens_per_second=speed, measured=measured)

    late = Run(case=Case("m", "litgpt"), status=Status.OUT_OF_TIME)
    text = render(Results({}, [run("ours", 300, 1e9), run("trl-best", 100, 2e9), run("trl-padded", 200, 4e9), late]))
    assert "speed 1.50x and memory 0.25x that of trl-padded, the fastest peer (2 of 3 ran)" in text


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--minutes", "0"], "--minutes must be"),
        (["--steps", "1"], "--steps must be"),
        (["--tests", "nowhere.py"], "does not exist"),
        (["--out", "."], "is a folder"),
    ],
)
def test_a_mistake_ends_with_status_2(capsys, args, message):
    with pytest.raises(SystemExit, match="2"):
        main(args)
    assert message in capsys.readouterr().err


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="2"):
        main(["--out", str(tmp_path / "out.json")])
    assert "finds no GPU" in capsys.readouterr().err and not (tmp_path / "out.json").exists()
