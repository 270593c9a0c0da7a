"""From rows with images to a served model, against the stock processor, the stock model and PEFT."""

import json
import shutil
import sys
from importlib import import_module
from importlib.util import find_spec

import peft
import pytest
import torch
import transformers
from PIL import Image

import lightning_lora
from lightning_lora import InstructionDataModule, LoRAModule, commands
from lightning_lora._forward import image_inputs
from lightning_lora.callbacks import AdapterExport, GracefulCheckpoint
from lightning_lora.cli import main
from lightning_lora.errors import UserError
from tests import judge, runs
from tests.images import bases, models

SIZES = {"smolvlm": 32, "idefics3": None, "qwen2_5_vl": 24, "qwen3_vl": None, "qwen3_5": 24, "mistral3": 24}
COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220)}


def stock(base, adapter):
    model = transformers.AutoModelForImageTextToText.from_pretrained(base)
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True), bases.processor(adapter, model)


def lend_pixtral(monkeypatch):
    """Its processor imports torchvision for one function on sizes, which its Pillow form has too."""
    folder = "transformers.models.pixtral"
    monkeypatch.setitem(
        sys.modules, f"{folder}.image_processing_pixtral", import_module(f"{folder}.image_processing_pil_pixtral")
    )
    own = import_module(f"{folder}.processing_pixtral").PixtralProcessor
    monkeypatch.setitem(transformers.PROCESSOR_MAPPING._extra_content, transformers.Mistral3Config, own)


@pytest.mark.parametrize("name", bases.FAMILIES)
def test_training_and_answers_equal_those_of_the_exported_processor(name, vision_base, tmp_path, monkeypatch):
    if name == "mistral3" and find_spec("torchvision") is None:
        with pytest.raises(UserError, match="pip install torchvision"):
            commands.preview(vision_base(name), bases.rows(tmp_path))
        lend_pixtral(monkeypatch)
    rows, adapter = bases.rows(tmp_path), tmp_path / "adapter"
    module = LoRAModule(vision_base(name), lr=1e-2, targets="vision" if name == "qwen3_vl" else "all-linear")
    data = InstructionDataModule(rows, val_fraction=0, image_size=SIZES.get(name))
    runs.trainer(AdapterExport(adapter), max_steps=2).fit(module, data)

    twin, processor = stock(vision_base(name), adapter)
    found = module.training_step(next(iter(data.train_dataloader())))
    expected = bases.mean_loss(twin, processor, rows)
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)
    module.zero_grad()
    (found + expected).backward()
    judge.assert_same(judge.gradients(module.model), judge.gradients(twin), 1e-3)
    answers = commands.generate(adapter, prompts=rows, max_new_tokens=5)
    assert [row["answer"] for row in answers] == [bases.answer(twin, processor, row, 5) for row in rows]
    if name in ("qwen3_vl", "qwen3_5", "gemma3", "mistral3"):
        commands.merge(adapter, tmp_path / "merged")
        assert commands.verify(adapter)["passed"] and commands.verify(tmp_path / "merged")["passed"]
        again = commands.generate(tmp_path / "merged", rows[3]["prompt"], image=rows[3]["images"], max_new_tokens=5)
        assert again[0]["answer"] == answers[3]["answer"]


def test_qwen3_5_keeps_its_tower_through_a_checkpoint(vision_base, tmp_path):
    rows = bases.rows(tmp_path)
    module, trainer = LoRAModule(vision_base("qwen3_5"), lr=1e-2), runs.trainer(max_steps=1)
    trainer.fit(module, InstructionDataModule(rows, val_fraction=0))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    chat = [{"role": "user", "content": [{"type": "image", "image": rows[0]["images"][0]}]}]
    expected = module.generate(chat, max_new_tokens=4)
    assert LoRAModule.load_from_checkpoint(tmp_path / "last.ckpt").generate(chat, max_new_tokens=4) == expected
    assert commands.generate(tmp_path / "last.ckpt", chat, max_new_tokens=4)[0]["answer"] == expected


def test_a_resume_is_exact_and_refuses_another_image(vision_base, tmp_path):
    rows = bases.rows(tmp_path)

    def fit(*callbacks, steps=4, **options):
        torch.manual_seed(0)
        module = LoRAModule(vision_base(), lr=1e-2)
        data = InstructionDataModule(rows, val_fraction=0, batch_size=2)
        runs.trainer(*callbacks, max_steps=steps).fit(module, data, **options)
        return runs.weights(module)

    fit(GracefulCheckpoint(tmp_path / "saved"), steps=2)
    judge.assert_same(fit(ckpt_path=tmp_path / "saved/last.ckpt"), fit(), 0)
    models.photo(6).save(rows[0]["images"][0])
    with pytest.raises(UserError, match="an image"):
        fit(ckpt_path=tmp_path / "saved/last.ckpt")


def test_preferences_are_ranked_with_their_images(vision_base, tmp_path):
    rows = [row | {"chosen": row.pop("completion"), "rejected": "answer x"} for row in bases.rows(tmp_path)]
    rows = [{key: value for key, value in row.items() if key != "completion"} for row in rows]
    module = LoRAModule(vision_base(), objective="dpo", lr=1e-2)
    data = InstructionDataModule(rows, val_fraction=0)
    runs.trainer(AdapterExport(tmp_path / "adapter"), max_steps=3).fit(module, data)
    twin, processor = stock(vision_base(), tmp_path / "adapter")

    def is_ranked(row):
        chosen, rejected = (
            bases.mean_loss(twin, processor, [row | {"completion": row[side]}]) for side in ("chosen", "rejected")
        )
        return chosen < rejected

    found = commands.evaluate(
        tmp_path / "adapter", data=rows, out=tmp_path / "a.jsonl", include_seen=True, general=False, max_new_tokens=2
    )
    assert found["tuned"]["preference_accuracy"] == sum(map(is_ranked, rows)) / len(rows)


@pytest.fixture(scope="module")
def colours(vision_base, tmp_path_factory):
    """A run on folders of red and of blue pictures. One of those in `red` is blue."""
    folder = tmp_path_factory.mktemp("colours")
    for split, shades in {"train": range(24), "test": range(24, 34)}.items():
        for name, colour in COLOURS.items():
            (folder / "data" / split / name).mkdir(parents=True)
            for shade in shades:
                shown = COLOURS["blue"] if shade in (5, 30) else colour
                picture = Image.new("RGB", (20, 16 + (name == "red")), tuple(part + shade for part in shown))
                picture.save(folder / "data" / split / name / f"{shade}.png")
    with pytest.MonkeyPatch.context() as patch:
        calls, encode = [], image_inputs._encode
        patch.setattr(image_inputs, "_encode", lambda *args: calls.append(args[1].key) or encode(*args))
        run = lightning_lora.fit(vision_base(), folder / "data", out=folder / "run", lr=1e-2, trainer={"max_epochs": 8})
    return run, folder, calls


def test_a_fit_encodes_each_image_once(colours):
    assert len(colours[2]) == len(set(colours[2])) >= 48


def test_evaluate_shows_that_the_model_looks_and_the_report_shows_the_images(colours):
    run, folder, _ = colours
    found = run.evaluate(general=False)
    assert found["tuned"]["exact_match"] == found["constrained"]["scores"]["exact_match"] == 0.95
    assert found["shuffled"]["scores"]["exact_match"] < 0.7 and "So it uses the images." in str(found)
    assert found["prompted"]["examples"] == 0
    [wrong] = found["wrong_answers"]
    assert wrong["prompt"][0]["content"] == [{"type": "image", "image": str(folder / "data/test/red/30.png")}]
    page = (folder / "run/report.html").read_text()
    assert f'src="data:image/jpeg;base64,{wrong["thumbnails"][0]}"' in page and page.count("<img") == 3


def test_audit_finds_the_picture_in_the_wrong_folder(colours):
    run, folder, _ = colours
    assert run.audit(top=1)["suspects"][0]["place"] == str(folder / "data/train/red/5.png")


def test_generate_takes_an_image_or_a_folder(colours, capsys):
    run, folder, _ = colours
    main(["generate", str(folder / "run"), "--image", str(folder / "data/test/red/24.png")])
    assert capsys.readouterr().out == "red\n"
    assert run.generate(image=Image.open(folder / "data/test/blue/24.png"), constrain=True) == "blue"
    assert run.generate(folder / "data/test/blue") == ["blue"] * 10
    (folder / "data/test/ask.csv").write_text("file_name\nred/25.png\nblue/25.png\n")
    assert run.generate(folder / "data/test/ask.csv") == ["red", "blue"]
    (folder / "data/test/ask.csv").unlink()


def test_verify_notices_a_processor_that_resizes_otherwise(colours, vision_base, tmp_path):
    adapter = shutil.copytree(colours[1] / "run/adapter", tmp_path / "adapter")
    assert json.loads((adapter / "preprocessor_config.json").read_text())["do_image_splitting"] is False
    shutil.copy(vision_base() / "preprocessor_config.json", adapter)
    assert [check["name"] for check in commands.verify(adapter)["checks"] if not check["passed"]] == ["processor"]


def test_a_base_answers_about_an_image_and_a_text_model_refuses_it(vision_base, base_folder, tmp_path):
    row = bases.rows(tmp_path)[0]
    base = transformers.AutoModelForImageTextToText.from_pretrained(vision_base("qwen3_5"))
    found = commands.generate(vision_base("qwen3_5"), row["prompt"], image=row["images"], max_new_tokens=4)
    assert found[0]["answer"] == bases.answer(base, bases.processor(vision_base("qwen3_5"), base), row, 4)
    with pytest.raises(UserError, match="takes only text"):
        commands.generate(base_folder, "What is it?", image=row["images"][0])


def test_plan_counts_the_tower_and_its_cache(vision_base, tmp_path):
    frozen, trained = (
        commands.plan(vision_base(), bases.rows(tmp_path), val_fraction=0, targets=targets)["parts"]
        for targets in ("all-linear", "vision")
    )
    assert frozen["image cache"] == 5 * 4 * 64 * 4 and trained["image cache"] == 0
    assert trained["activations"] > frozen["activations"]


def test_a_text_model_still_leaves_out_an_image_beside_named_columns(base_folder, tmp_path):
    rows = [{"q": "Hi", "a": "Hello", "image": "gone.png"}]
    columns = {"prompt": "q", "response": "a"}
    assert (
        commands.evaluate(base_folder, data=rows, columns=columns, out=tmp_path / "a.jsonl", max_new_tokens=1)["rows"]
        == 1
    )
    assert commands.generate(base_folder, prompts=rows, column="q", max_new_tokens=1)[0]["prompt"] == "Hi"


def test_the_image_size_and_the_columns_of_training_are_kept(vision_base, chats_file, tmp_path):
    rows = [{"scan": row["images"], "q": row["prompt"], "a": row["completion"]} for row in bases.rows(tmp_path)]
    data = InstructionDataModule(rows, columns={"images": "scan", "prompt": "q", "response": "a"}, image_size=32)
    module = LoRAModule(vision_base())
    runs.trainer(AdapterExport(tmp_path / "first"), max_steps=1).fit(module, data)
    [asked] = commands.generate(tmp_path / "first", prompts=rows[:1], column="q", max_new_tokens=1)
    assert asked["prompt"][0]["content"][0] == {"type": "image", "image": rows[0]["scan"][0]}
    with pytest.raises(UserError, match="would not read the image"):
        runs.trainer().predict(module, runs.loader({"prompt": "Hi", "scan": rows[0]["scan"]}))

    later = LoRAModule(adapter=tmp_path / "first")
    runs.trainer(AdapterExport(tmp_path / "second"), max_steps=1).fit(later, InstructionDataModule(chats_file))
    commands.merge(tmp_path / "second", tmp_path / "merged")
    assert json.loads((tmp_path / "merged/preprocessor_config.json").read_text())["size"] == {"longest_edge": 32}
    assert commands.preview(str(tmp_path / "merged"), bases.rows(tmp_path))[0].images[0].tokens == 20


def test_generate_places_several_images_and_refuses_a_name_as_the_question(colours, capsys):
    run, folder, _ = colours
    red, blue = (str(folder / f"data/test/{name}/24.png") for name in COLOURS)
    main(["generate", str(folder / "run"), "--image", red, "--image", blue, "--prompt", "<image>or<image>", "--json"])
    parts = json.loads(capsys.readouterr().out)["prompt"][0]["content"]
    assert [part.get("image") or part["text"] for part in parts] == [red, "or", blue]
    assert run.generate([{"shot": red, "store": "x", "day": 1}], column="shot") == ["red"]
    with pytest.raises(UserError, match="not the image"):
        run.generate(red)


def test_gguf_is_refused_with_the_way_that_works(colours, vision_base, tmp_path):
    with pytest.raises(UserError, match=r"would lack the vision tower.*merge"):
        colours[0].export(tmp_path / "gguf", format="gguf")
    ways = commands.plan(vision_base("gemma3"), bases.rows(tmp_path))["serving"]
    assert ways["merged"] is None and "vision tower" in ways["gguf"]


def test_the_code_of_the_card_names_a_photo(colours, tmp_path, monkeypatch, capsys):
    adapter = shutil.copytree(colours[1] / "run/adapter", tmp_path / "adapter")
    shutil.copy(colours[1] / "data/test/red/24.png", adapter / "photo.jpg")
    processor = adapter / "processor_config.json"
    processor.write_text(json.dumps(json.loads(processor.read_text()) | {"processor_class": "Idefics3Processor"}))
    monkeypatch.chdir(adapter)
    exec((adapter / "README.md").read_text().partition("```python")[2].partition("```")[0], {})
    assert capsys.readouterr().out == "red\n"
