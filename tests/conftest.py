import gc
import os
from functools import partial

import pytest
import torch

from lightning_lora._system import activity
from tests import stand_in_graphs, tiny
from tests.hub import serving

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    """The garbage collector would spend a twentieth of the suite's time walking through the imported modules."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIGHTNING_LORA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _same_output_on_a_slow_machine():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(activity, "_SECONDS_UNNAMED", 3600)
        patch.setattr(activity, "_SECONDS_TO_FIRST_LINE", 3600)
        yield


@pytest.fixture(scope="module", autouse=True)
def _quick_files(request):
    """Rendering a report's charts and waiting for the disk are a seventh of a tiny run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        if not request.node.get_closest_marker("charts"):
            patch.setattr("lightning_lora._runs.report.charts._svg", lambda *_: "<svg></svg>")
        yield


@pytest.fixture(autouse=True)
def _same_adapters_in_any_order():
    torch.manual_seed(0)


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """An empty hub on 127.0.0.1, in place of the real one."""
    with serving(tmp_path_factory.mktemp("hf_home"), monkeypatch) as served:
        yield served


@pytest.fixture
def graphs(monkeypatch):
    """Call it to let the CPU stand in for a GPU with CUDA graphs. It returns the counts of recordings and replays."""
    return partial(stand_in_graphs.turn_on, monkeypatch)


@pytest.fixture(scope="session")
def base_folder(tmp_path_factory):
    """A tiny Llama with a tokenizer and a chat template."""
    return tiny.save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def chats_file(tmp_path_factory):
    return tiny.write_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl", 27)
