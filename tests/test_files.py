import subprocess
import sys

import pytest

from lightning_lora._system import files as _files
from lightning_lora._system.files import atomic_file, atomic_folder

KILLED = """
import os, sys
from lightning_lora._system.files import atomic_file, atomic_folder
with atomic_file(sys.argv[1] + "/file") as file, atomic_folder(sys.argv[1] + "/folder") as folder:
    file.write_text("ha")
    (folder / "a").write_text("ha")
    os.kill(os.getpid(), 9)
"""


def write(root, text):
    with atomic_file(root / "file") as file, atomic_folder(root / "folder") as folder:
        for path in (file, folder / "a", folder / "b"):
            path.write_text(text)


def contents(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


def test_a_killed_writer_leaves_the_previous_files_and_the_next_one_clears_up(tmp_path):
    write(tmp_path, "old")
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == -9
    assert contents(tmp_path).items() > {"file": "old", "folder/a": "old", "folder/b": "old"}.items()
    write(tmp_path, "new")
    assert contents(tmp_path) == {"file": "new", "folder/a": "new", "folder/b": "new"}


@pytest.mark.parametrize("other", ["notes.txt", "sub/notes.txt"])
def test_other_files_in_a_folder_are_kept(other, tmp_path):
    write(tmp_path, "old")
    (tmp_path / "folder" / other).parent.mkdir(exist_ok=True)
    (tmp_path / "folder" / other).write_text("mine")
    write(tmp_path, "new")
    assert contents(tmp_path / "folder") == {"a": "new", "b": "new", other: "mine"}


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_with_subfolders_is_replaced_in_one_step_without_its_stale_files(can_exchange, tmp_path, monkeypatch):
    write(tmp_path, "old")
    (tmp_path / "folder/step-1").mkdir()
    (tmp_path / "folder/step-1/a").write_text("kept")
    monkeypatch.setattr(_files, "_move_into", None)  # never file by file
    if not can_exchange:
        monkeypatch.setattr(_files, "_exchange", lambda *_: False)
    with atomic_folder(tmp_path / "folder", owned=["a", "b"]) as folder:
        (folder / "a").write_text("new")
    assert contents(tmp_path) == {"file": "old", "folder/a": "new", "folder/step-1/a": "kept"}


def test_a_folder_that_a_kill_left_between_two_renames_comes_back(tmp_path):
    write(tmp_path, "old")
    (tmp_path / "folder").rename(tmp_path / ".folder.previous")
    _files.recover_folder(tmp_path / "folder")
    assert contents(tmp_path / "folder") == {"a": "old", "b": "old"}
