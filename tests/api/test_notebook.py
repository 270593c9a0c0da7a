"""examples/colab.ipynb, in a real kernel and on a tiny model."""

import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.gguf_export import models

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")
@pytest.mark.extra
def test_the_notebook_runs_from_a_csv_file_to_a_scored_gguf_file(tmp_path):
    base = models.train(tmp_path).with_name("base")
    shutil.copytree(EXAMPLES / "data", tmp_path / "lightning-lora" / "examples" / "data")
    notebook = nbformat.read(EXAMPLES / "colab.ipynb", as_version=4)
    notebook.cells = [cell for cell in notebook.cells if "install" not in cell.metadata.get("tags", ())]
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += f"\nmodel = {str(base)!r}"
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    tables = [output.data["text/html"] for output in outputs if "text/html" in output.get("data", ())]
    _, scores, answers, checks, served = tables
    assert "exact_match" in scores and "charged twice" in answers
    assert "is verified" in checks and ".gguf" in served and "exact_match" in served
    printed = "".join(output.get("text", "") for output in outputs)
    assert "Validation loss" in printed and "llama-server" in printed
    assert "━" not in printed  # a terminal's progress bar
    assert not re.findall(".*(?:Tip|trust_remote_code|kernels|Warning).*", printed)
