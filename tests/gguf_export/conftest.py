import pytest


@pytest.fixture(autouse=True)
def _one_thread_for_llama_cpp(monkeypatch):
    """It ignores OMP_NUM_THREADS. On a tiny model and a busy machine, its threads mostly wait for each other."""
    monkeypatch.setenv("OMP_THREAD_LIMIT", "1")
