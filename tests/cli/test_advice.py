import pytest

from lightning_lora._runs.advice import advice, next_command
from lightning_lora._runs.folder import RunFolder
from lightning_lora._system.spelling import spelled_as
from lightning_lora.cli._spelling import Flags


@pytest.fixture(autouse=True)
def _as_flags():
    with spelled_as(Flags("fit")):
        yield


def run(folder, losses, *, column="val/loss", every=5, max_steps=-1, best_step=None, data=None):
    rows = "".join(f"{index * every},{loss}\n" for index, loss in enumerate(losses))
    (folder / "metrics.csv").write_text(f"step,{column}\n{rows}")
    (folder / "config.yaml").write_text(f"trainer:\n  max_steps: {max_steps}\n")
    summary = {
        "steps": every * (len(losses) - 1),
        "skipped_steps": 0,
        "best_step": best_step,
        "data": data or {"val_examples": 5},
    }
    return RunFolder(folder), summary | {"adapter": str(folder / "adapter")}


@pytest.mark.parametrize(
    ("losses", "options", "expected"),
    [
        ([4, 2, 1, 0.6, 0.5], {}, "still falling after only 20 updates. Raise --trainer.max_epochs."),
        ([6, 5.9], {"max_steps": 5}, "still falling after only 5 updates. Raise --trainer.max_steps."),
        ([5, 4, 4, 3, 2, 2], {"column": "train/loss"}, "still falling"),
        ([4, 2, 1, 0.6, 0.5], {"every": 100}, None),
        ([4, 1.1, 1, 0.99, 0.99], {}, None),
        ([4, 1, 1.01, 1.01, 1.01], {}, None),
        ([4, 1, 1.2, 1.3], {}, "since step 5, from 1.0000 to 1.3000. Lower --trainer.max_epochs."),
        ([4, 1, 1.2, 1.3], {"best_step": 5}, "to 1.3000. That step's adapter was exported. Lower"),
        ([1, 3, 2], {}, "risen since the start, from 1.0000 to 2.0000. Lower --model.lr."),
        ([1, 3, 2], {"data": {"val_examples": 1}}, None),
        ([4, 0.022, 0.03, 0.036], {}, None),
        (["nan"], {}, None),
    ],
)
def test_advice_is_given_only_where_the_figures_show_it(losses, options, expected, tmp_path):
    folder, summary = run(tmp_path, losses, **options)
    lines = list(advice(folder, summary, folder.logged_metrics()))
    assert [expected in line for line in lines] == [True] if expected else not lines


def test_the_next_command_suits_the_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "my run").mkdir()
    without_rows = next_command(*run(folder, [1], data={"format": "messages", "val_examples": 0}))
    assert without_rows.endswith("lightning-lora evaluate 'my run' --data HELD_OUT_FILE")
    assert "generate 'my run'" in next_command(*run(folder, [1], data={"format": "text", "val_examples": 3}))
