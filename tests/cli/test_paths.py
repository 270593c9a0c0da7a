"""Names that YAML or a glob would misread, and run folders at a URL."""

import json
import os
import shutil

import boto3
import fsspec
import pytest
import s3fs
import yaml
from botocore.exceptions import EndpointConnectionError
from moto.server import ThreadedMotoServer

from lightning_lora import LoRAModule
from lightning_lora._system.files import atomic_folder, local_copy, to_path, write_text
from lightning_lora.cli import main
from lightning_lora.commands import generate, merge, report, verify
from lightning_lora.errors import UserError
from tests import tiny
from tests.cli.test_fit import assert_same_run, failure, long_run
from tests.exports import trained

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_reports")]

QUICK = ["--trainer.accelerator", "cpu", "--trainer.max_steps", "1", "--samples.count", "0", "--resume"]


@pytest.mark.parametrize(("data", "given"), [("a: b.jsonl",) * 2, ("#1.jsonl",) * 2, ("rows.jsonl", "*.jsonl")])
def test_odd_names_start_and_resume_from_elsewhere(data, given, base_folder, chats_file, tmp_path, monkeypatch):
    (project := tmp_path / "proj [v2]").mkdir()
    shutil.copy(chats_file, project / data)
    shutil.copytree(base_folder, project / "2e5")
    monkeypatch.chdir(project)
    main(["fit", "--model.base", "2e5", f"--data.train={given}", "--out", "1e3", "--export.dirpath", "no", *QUICK])
    assert yaml.safe_load((project / "1e3/config.yaml").read_text())["data"]["train"] == str(project / given)
    monkeypatch.chdir(tmp_path)
    main(["fit", "--out", str(project / "1e3"), "--resume", "--trainer.max_steps", "2"])
    assert json.loads((project / "no/lightning_lora.json").read_text())["step"] == 2


def test_a_config_may_name_the_folder_and_appended_files_count_once(base_folder, chats_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/model.yaml").write_text(f"base: {base_folder}\n")
    (tmp_path / "configs/run.yaml").write_text("out: 1e3\nmodel: model.yaml\n")
    command = ["fit", "--config", "configs/run.yaml", "--data.train+", os.path.relpath(chats_file), *QUICK]
    main(command)
    main([*command, "--trainer.max_steps", "2"])
    assert json.loads((tmp_path / "1e3/summary.json").read_text())["data"]["rows"] == 27


def test_a_run_resumes_on_its_commit_after_the_branch_has_moved(hub, base_folder, chats_file, tmp_path):
    commit = hub.publish("org/base", base_folder)
    command = [
        "fit",
        "--model.base",
        "org/base",
        "--data.train",
        str(chats_file),
        "--out",
        str(tmp_path / "run"),
        *QUICK,
    ]
    main(command)
    hub.publish("org/base", tiny.save_base(tmp_path / "newer", seed=1))
    main([*command, "--trainer.max_steps", "2"])
    assert json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())["revision"] == commit


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_read_as_editors_save_it(encoding, tmp_path, capsys):
    (tmp_path / "run.yaml").write_bytes("model:\r\n  base: Grüße  # 東京\r\nout: 1e3\r\ntrainer:\r\n".encode(encoding))
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--config", str(tmp_path / "run.yaml"), "--print_config"])
    printed = yaml.safe_load(capsys.readouterr().out)
    assert (printed["model"]["base"], printed["out"]) == ("Grüße", "1e3")
    assert printed["trainer"]["gradient_clip_val"] == 1


def test_a_temperature_near_zero_is_greedy():
    cold, greedy = (generate(trained().adapter, "Hi", max_new_tokens=4, temperature=t) for t in (1e-40, None))
    assert cold == greedy


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
            patch.setenv(f"AWS_{name}", "test")
        boto3.client("s3", region_name="us-east-1").create_bucket(Bucket="bucket")
        yield "s3://bucket"
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


def test_a_run_on_s3_is_stopped_resumed_and_used_with_no_local_file(s3, flags, unbroken_run, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    command = [*long_run(flags, run := f"{s3}/my run"), "--resume", "--export.every_n_train_steps", "5"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setenv("TEST_SIGNAL", "15 5")
        main(command)
    main(command)
    main(["validate", "--config", f"{run}/config.yaml", "--model.adapter", f"{run}/adapter"])
    merge(run, f"{s3}/merged")
    assert verify(run)["passed"] and verify(f"{s3}/merged")["passed"] and verify(f"{run}/adapter/step-5")["passed"]
    assert generate(run, "Hi", max_new_tokens=2) and str(report(run)) == f"{run}/report.html"
    assert LoRAModule.load_from_checkpoint(f"{run}/checkpoints/last.ckpt").summary()["rank"] == 16
    assert not list((tmp_path / "here").iterdir())
    fsspec.filesystem("s3").get(run, str(tmp_path / "copy"), recursive=True)
    assert_same_run(tmp_path / "copy", unbroken_run)
    assert not list((tmp_path / "copy").rglob(".*"))


def test_a_missing_bucket_or_backend_is_named_before_training(s3, flags, capsys):
    assert "Cannot write to s3://typo/run" in failure(capsys, "fit", *flags, "--out", "s3://typo/run")
    assert "gcsfs" in failure(capsys, "fit", *flags, "--out", "gs://bucket/run")
    with pytest.raises(UserError, match="lost a slash"):
        to_path(os.path.normpath("s3://bucket/run"))


@pytest.mark.parametrize("with_flags", [False, True])
def test_an_outage_is_not_taken_for_an_empty_folder(with_flags, s3, flags, monkeypatch, capsys):
    def unreachable(*_, **__):
        raise EndpointConnectionError(endpoint_url="the store")

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", unreachable)
    with pytest.raises(SystemExit, match="1"):
        main(["fit", *flags * with_flags, "--out", f"{s3}/unknown", "--resume"])
    assert "Could not connect" in capsys.readouterr().err


def write(folder, text, names="abc"):
    with atomic_folder(folder, owned=["c", "a"]) as scratch:
        for name in names:
            (scratch / name).write_text(text)


def contents(folder):
    return {file.name: file.read_text() for file in local_copy(folder).iterdir()}


@pytest.mark.parametrize("store", ["s3", "memory"])
@pytest.mark.parametrize(("method", "version"), [("put_file", "old"), ("cp_file", "new")])
def test_an_upload_that_is_cut_short_leaves_one_whole_version(store, method, version, s3, monkeypatch):
    folder = f"{s3 if store == 's3' else 'memory://root'}/{method}"
    write(folder, "old")
    write_text(f"{folder}/notes", "mine")
    system, calls = to_path(folder).fs, []
    real = getattr(system, method)

    def second_fails(source, target, **options):
        calls.extend([source] * ((".next/" in source) != (".next/" in target)))
        if len(calls) == 2:
            raise ConnectionError("lost")
        return real(source, target, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="lost"):
        patch.setattr(system, method, second_fails)
        write(folder, "new")
    assert contents(folder) == dict.fromkeys("abc", version) | {"notes": "mine"}
    write(folder, "last", "ab")
    assert contents(folder) == {"a": "last", "b": "last", "notes": "mine"}
