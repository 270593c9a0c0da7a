import subprocess
import sys

import pytest

from lightning_lora._files import whole_file, whole_folder

KILLED = """
import os, sys
from lightning_lora._files import whole_file, whole_folder
with whole_file(sys.argv[1] + "/file") as file, whole_folder(sys.argv[1] + "/folder") as folder:
    file.write_text("ha")
    (folder / "a").write_text("ha")
    os.kill(os.getpid(), 9)
"""


def write(root, text):
    with whole_file(root / "file") as file, whole_folder(root / "folder") as folder:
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
