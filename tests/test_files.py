import itertools
import shutil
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

KILLED_AT_A_CHANGE = """
import itertools, os, sys
from lightning_lora._system.files import atomic_folder
changes = itertools.count()
def kill(event, _):
    if event in ("os.rename", "os.link", "os.remove", "os.rmdir") and next(changes) == int(sys.argv[2]):
        os._exit(9)
sys.addaudithook(kill)
with atomic_folder(sys.argv[1]) as folder:
    (folder / "a").write_text("new")
    (folder / "b").write_text("new")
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


def test_a_folder_with_subfolders_is_replaced_whole_without_its_stale_files(tmp_path, monkeypatch):
    write(tmp_path, "old")
    (tmp_path / "folder/step-1").mkdir()
    (tmp_path / "folder/step-1/a").write_text("kept")
    monkeypatch.setattr(_files, "_move_into", None)  # never file by file
    with atomic_folder(tmp_path / "folder", owned=["a", "b"]) as folder:
        (folder / "a").write_text("new")
    assert contents(tmp_path) == {"file": "old", "folder/a": "new", "folder/step-1/a": "kept"}


@pytest.mark.slow
def test_a_kill_at_any_point_of_a_replacement_leaves_one_whole_version(tmp_path):
    whole = [{"a": text, "b": text, "notes": "mine"} for text in ("old", "new")]
    survivors = []
    for change in itertools.count():
        folder = tmp_path / str(change) / "folder"
        write(folder.parent, "old")
        (folder / "notes").write_text("mine")
        status = subprocess.run([sys.executable, "-c", KILLED_AT_A_CHANGE, folder, str(change)]).returncode
        if status == 0:
            break
        assert status == 9

        deleted = shutil.copytree(folder.parent, tmp_path / f"deleted-{change}") / "folder"
        shutil.rmtree(deleted, ignore_errors=True)  # as a user may, after the kill
        _files.recover_folder(deleted)
        assert contents(deleted) in (*whole, {})

        _files.recover_folder(folder)
        survivors.append(whole.index(contents(folder)))
        write(folder.parent, "next")
        assert sorted(path.name for path in folder.parent.iterdir()) == ["file", "folder"]
    assert survivors == sorted(survivors) and set(survivors) == {0, 1}
