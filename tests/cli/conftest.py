import pytest


@pytest.fixture
def flags(base_folder, chats_file):
    return ["--model.base", str(base_folder), "--data.train", str(chats_file), "--trainer.accelerator", "cpu"]
