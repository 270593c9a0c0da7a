"""The report, in a real browser."""

import csv
import json
import shutil

import pytest

from lightning_lora.cli import main
from lightning_lora.commands import evaluate, report, verify
from lightning_lora.errors import UserError
from tests.exports import cli, edit_json

pytestmark = [pytest.mark.slow, pytest.mark.charts]

MARKUP = '</pre><script>document.title = "run"</script><img src=x> $a_b$ &amp;'


@pytest.fixture(scope="module")
def run(base_folder, chats_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "first"
    flags = ["--model.base", base_folder, "--data.train", chats_file, "--trainer.accelerator", "cpu", "--out", out]
    flags += ["--trainer.max_epochs", 1]
    main(["fit", *map(str, flags), "--samples.prompts", json.dumps([MARKUP]), "--samples.max_new_tokens", "4"])
    return out


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield (launched := playwright.chromium.launch(executable_path=program))
        launched.close()


def opened(browser, file, unfolded=True):
    page, requests, complaints = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(file.as_uri())
    assert len(requests) == 1 and not complaints
    if unfolded:
        page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    return page


def test_fit_leaves_a_report_that_shows_the_run_offline(run, browser):
    page, summary = opened(browser, run / "report.html"), json.loads((run / "summary.json").read_text())
    assert f"{summary['val_loss_before']:.4f} → {summary['val_loss']:.4f}" in page.inner_text("#results")
    for name in ("loss", "lr", "grad_norm", "profile"):
        assert page.locator(f"#chart-{name} svg").bounding_box()["width"] > 250
    assert not page.locator("#chart-loss_scale, #chart-metric-exact_match").count()  # they would be flat
    assert "Before\tStep 3\nexact_match\t0.0%\t0.0%" in page.inner_text("#task")
    tops = [page.locator(f"#{name}").bounding_box()["y"] for name in ("task", "answers", "charts", "results")]
    assert tops == sorted(tops)
    assert page.locator("#validation-0 use").count() == summary["steps"] + 1
    assert page.locator("article h3").all_inner_texts()[1].startswith("Before training")
    assert "27" in page.inner_text("#data") and "backward" in page.inner_text("#profile")
    assert "model.rank\t16" in page.inner_text("#settings")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert verify(run)["passed"]


def test_the_profile_and_the_settings_are_folded_and_several_runs_are_one_ranked_table(run, browser, tmp_path):
    page = opened(browser, run / "report.html", unfolded=False)
    assert [page.is_visible(f"#{name}") for name in ("task", "profile", "settings")] == [True, False, False]
    better = shutil.copytree(run, tmp_path / "better")
    with (better / "metrics.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    rows[-1]["val/exact_match"] = rows[-1]["val/rouge_l"] = "0.5"
    with (better / "metrics.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[-1], *(row.values() for row in rows)])
    page = opened(browser, report(run, better, out=tmp_path / "both.html"), unfolded=False)
    ranked = [line.split("\t")[:3] for line in page.inner_text("#ranking").splitlines()[1:]]
    assert [row[:2] for row in ranked] == [["1", "better"], ["2", "first"]] and ranked[0][2] == "50.0%"
    assert not page.is_visible("#task")


def test_users_text_stays_text(run, browser, tmp_path):
    copy = shutil.copytree(run, tmp_path / "<b>run & co")
    evaluate(copy, data=[{"prompt": MARKUP, "completion": json.dumps({MARKUP: 1})}], max_new_tokens=2)
    page = opened(browser, report(copy, run, out=tmp_path / "both.html"))
    assert page.locator("article pre").first.inner_text() == MARKUP
    assert page.locator(".wrong pre").first.inner_text() == MARKUP and f"field/{MARKUP}" in page.inner_text("#task")
    assert page.title() == "<b>run & co, first - lightning-lora" and not page.locator("script, img, b").count()


def test_runs_are_overlaid_with_their_skips_and_differences(run, browser, tmp_path, capsys):
    other = tmp_path / "going"
    other.mkdir()
    config = (run / "config.yaml").read_text().replace("rank: 16", "rank: 4") + "logger:\n  api_key: hunter2\n"
    (other / "config.yaml").write_text(config)
    rows = ["step,train/loss,loss_scale,skipped_steps", "1,3,1024,0", "2,nan,512,1", "3,2,512,1", "4,inf,256,2"]
    (other / "metrics.csv").write_text("\n".join(rows))
    assert cli(capsys, "report", run, other, "--out", tmp_path / "both.html").out == f"{tmp_path / 'both.html'}\n"
    page = opened(browser, tmp_path / "both.html")
    assert [page.locator(f"#{name}").count() for name in ("loss-0", "loss-1", "skips-0")] == [1, 1, 0]
    assert page.locator("#skips-1 use").count() == 2
    assert "4, 2 skipped; not finished" in page.inner_text("#results")
    assert "model.rank\t16\t4" in page.inner_text("#differences") and "hunter2" not in page.content()


def test_any_metric_of_an_objective_is_shown(run, browser, tmp_path):
    shutil.copy(run / "config.yaml", tmp_path)
    names = "step,val/loss,val/perplexity,val/accuracy,val/reward_margin,train/reward_margin,train/<b>"
    (tmp_path / "metrics.csv").write_text(f"{names}\n0,2,7,0.25,-1,,\n1,1.5,4,0.5,0,0.1,3\n2,1,3,0.75,0.5,0.2,4\n")
    page = opened(browser, report(tmp_path))
    assert page.inner_text("#results").splitlines()[1:] == [
        "Validation loss\t2.0000 → 1.0000",
        "Validation token accuracy\t25.0% → 75.0%",
        "Validation reward margin\t-1.0000 → 0.5000",
    ]
    assert page.locator("figcaption").all_inner_texts()[1:] == [
        "Reward margin: training (line) and validation (dots)",
        "<b>: training (line)",
    ]
    assert page.locator("#metric-reward_margin-validation-0 use").count() == 3


def test_a_run_that_has_only_begun_has_a_report(run, tmp_path):
    shutil.copy(run / "config.yaml", tmp_path)
    page = report(tmp_path).read_text()
    assert "No step has been logged yet" in page and "No answers have been scored" in page


def test_damaged_records_are_named_and_the_old_report_stays(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    edit_json(copy / "samples.json", samples=[{}])
    with pytest.raises(UserError, match="not as fit wrote them"):
        report(copy)
    with pytest.raises(UserError, match=r"must end in \.html"):
        report(run, out=copy / "config.yaml")
    assert (copy / "report.html").read_bytes() == (run / "report.html").read_bytes()
