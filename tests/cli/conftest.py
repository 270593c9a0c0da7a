import pytest

from lightning_lora.cli import main
from tests.cli.test_fit import long_run


@pytest.fixture(scope="session")
def flags(base_folder, chats_file):
    return ["--model.base", str(base_folder), "--data.train", str(chats_file), "--trainer.accelerator", "cpu"]


@pytest.fixture(scope="session")
def unbroken_run(flags, tmp_path_factory):
    """The folder of a `long_run` that nothing stopped."""
    folder = tmp_path_factory.mktemp("unbroken")
    main(long_run(flags, folder))
    return folder


@pytest.fixture
def quick_reports(monkeypatch):
    """Drawing the charts takes longer than the run."""
    monkeypatch.setattr("lightning_lora._runs.report.write.charts", lambda *_: [])
