import json
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from lightning_lora.cli import main
from lightning_lora.commands import inspect
from tests import tiny


def test_json_is_all_that_is_printed(base_folder, capsys):
    main(["inspect", str(base_folder), "--json"])
    assert json.loads(capsys.readouterr().out) == inspect(base_folder)


def test_text_folds_layers_unless_asked_for_all(base_folder, capsys):
    main(["inspect", str(base_folder)])
    out = capsys.readouterr().out
    assert re.search(r"model\.layers\.\*\.mlp\.up_proj\.weight \(x2\) +F32 +\[96, 64\]", out)
    assert re.search(rf"Parameters +{tiny.model().num_parameters():,}\n", out)
    main(["inspect", str(base_folder), "--all"])
    assert set(tiny.model().state_dict()) <= set(capsys.readouterr().out.split())


def test_names_stay_text_and_the_unknown_is_called_so(tmp_path, capsys):
    save_file({"[red]a[/b]:smile:\x1b[2J\nLayers 9": torch.zeros(1)}, tmp_path / "w.safetensors")
    main(["inspect", str(tmp_path)])
    out = capsys.readouterr().out
    assert r"[red]a[/b]:smile:\x1b[2J\nLayers 9" in out
    assert re.search(r"Layers +unknown\nHidden size +unknown", out)


def test_an_adapter_shows_its_base_rank_and_targets(tmp_path, capsys):
    save_file({"h.0.q_proj.lora_A.weight": torch.zeros(3, 8)}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"r": 3, "base_model_name_or_path": "some/base"}')
    main(["inspect", str(tmp_path)])
    assert re.search(r"Base +some/base\nRank +3\n.*LoRA targets +q_proj\n", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(("args", "message"), [([], "required"), (["./absent", "--json"], "no file or folder")])
def test_a_mistake_ends_with_status_2(capsys, args, message):
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", *args])
    out, err = capsys.readouterr()
    assert out == "" and message in err


def test_no_slow_library_is_imported(base_folder):
    code = "import sys; from lightning_lora.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    out = subprocess.check_output([sys.executable, "-c", code, "inspect", base_folder, "--json"], text=True)
    assert {"torch", "transformers", "rich"} & set(out.splitlines()[-1].split()) == {"rich"}
