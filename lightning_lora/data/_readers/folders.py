"""The data files of a folder or a glob."""

import glob
import os
import re
from pathlib import Path

from lightning_lora._system.files import read_json
from lightning_lora.data._readers.class_folders import class_roots, is_image
from lightning_lora.data._readers.file import DATA_SUFFIXES, TEXT_SUFFIXES
from lightning_lora.errors import UserError

_NOT_DATA = re.compile(r"[._]|~\$|(readme|licen[sc]e|dataset_infos?)(\.|$)", re.IGNORECASE)
_IMAGES_TO_TEXTS = 10  # from which the images are no illustrations


def folder_files(folder: Path, left_out: list[str]) -> list[Path]:
    """Where it has only images, the folders that hold their classes."""
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    files = [path for path in files if not any(map(_NOT_DATA.match, path.relative_to(folder).parts))]
    files = _without_dataset_state(files)
    found = [path for path in files if path.suffix.lower() in DATA_SUFFIXES]
    images = [path for path in files if is_image(path)]
    left_out += [str(path) for path in files if not (path.suffix.lower() in DATA_SUFFIXES or is_image(path))]
    if images and not found:
        return class_roots(folder, images)
    if not found:
        raise UserError(f"The folder {folder} holds no data file ({' '.join(sorted(DATA_SUFFIXES))}).")
    if all(path.suffix.lower() in TEXT_SUFFIXES for path in found):
        _refuse_images_beside_text(folder, images, found)
        left_out += map(str, images)
    return found


def _refuse_images_beside_text(folder: Path, images: list[Path], texts: list[Path]) -> None:
    """Unless they seem to be only its illustrations."""
    captions = {path.with_suffix("") for path in texts} & {path.with_suffix("") for path in images}
    if len(images) > _IMAGES_TO_TEXTS * len(texts) or 2 * len(captions) > len(texts):
        raise UserError(
            f"The folder {folder} holds {len(images):,} images, and plain text such as {texts[0]}. To train on the "
            "images, give a metadata.csv with the columns file_name and text, or a folder for each class and no text. "
            f"To train on the text alone, give its files, as in {folder / f'*{texts[0].suffix}'}."
        )


def matching(pattern: str) -> list[Path]:
    """The files of a glob."""
    folder = literal_folder(pattern)
    found = glob.glob(str(Path(pattern).relative_to(folder)), root_dir=folder, recursive=True)
    return [folder / match for match in sorted(found) if os.path.isfile(folder / match)]


def literal_folder(pattern: str) -> Path:
    """A glob's leading folder that exists. It is taken literally, even with brackets."""
    return next((parent for parent in Path(pattern).parents if os.path.isdir(parent)), Path())


def _without_dataset_state(files: list[Path]) -> list[Path]:
    """A folder from `save_to_disk` lists its data files. The others are its state and its caches."""
    listed: dict[Path, set[str]] = {}
    for state in (path for path in files if path.name == "state.json" and any(path.parent.glob("*.arrow"))):
        if isinstance(entries := read_json(state).get("_data_files"), list):
            listed[state.parent] = {str(entry.get("filename")) for entry in entries if isinstance(entry, dict)}
    files = [path for path in files if not (listed and path.name == "dataset_dict.json")]
    return [path for path in files if path.parent not in listed or path.name in listed[path.parent]]
