"""The report command: one HTML page for a run, or for several together."""

import os
from pathlib import Path

from lightning_lora._system.activity import IMPORTING, activity
from lightning_lora.commands._options import Name
from lightning_lora.errors import UserError


def report(*runs: Name, out: Name | None = None) -> os.PathLike[str]:
    """Write the report and return its path.

    Args:
        runs: The folders of fits, finished or not.
        out: The HTML file. Default: report.html in the run's folder; for several, comparison.html here.
    """
    if not runs:
        raise UserError("report needs the folder of a run.")

    with activity(IMPORTING):
        from lightning_lora._runs.folder import RunFolder
        from lightning_lora._runs.report.write import write_report
        from lightning_lora._system.files import check_writable, to_path

    folders = [RunFolder(os.fspath(run) if isinstance(run, os.PathLike) else run) for run in runs]
    default = folders[0].report if len(folders) == 1 else Path("comparison.html")
    file = default if out is None else to_path(out)
    if file.is_dir() or file.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report is one HTML file, so its name must end in .html, which {file} does not.")
    check_writable(file.parent)
    write_report(folders, file)
    return file  # type: ignore[return-value]
