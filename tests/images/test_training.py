"""Rows with images have the loss and the gradients of the stock model with PEFT, one row at a time."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

from lightning_lora import LoRAModule
from lightning_lora._forward import image_inputs, runner
from lightning_lora._objectives.preference.kto import mismatched
from lightning_lora._training.engine import engine_of
from lightning_lora.callbacks import AdapterExport, GracefulCheckpoint
from lightning_lora.errors import UserError
from tests import judge, runs, tiny
from tests.images import models

# The second has the first's photo, and the third another of the same size. Then come several photos, and none.
ROWS = [((0,), 1, 1), ((0,), 1, 2), ((3,), 1, 3), ((1, 2), 4, 4), ((), 5, 5), ((1,), 6, 6)]


def module_and_twin(name, **options):
    module = LoRAModule(models.model(name), **options)
    judge.stir(module.model)
    return module, judge.peft_twin(models.model(name), module.model)


def check_step(name, rows=ROWS, **options):
    module, twin = module_and_twin(name, **options)
    expected, found = models.mean_loss(twin, name, rows), module.training_step(models.batch(name, rows))
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    (expected + found).backward()
    judge.assert_same(judge.gradients(module.model), judge.gradients(twin), 2e-4)
    return module


def count_encodings(monkeypatch):
    calls, encode = [], image_inputs._encode
    monkeypatch.setattr(image_inputs, "_encode", lambda *args: calls.append(args[1].key) or encode(*args))
    return calls


@pytest.mark.parametrize("options", [{}, {"targets": "vision"}, {"activation_checkpointing": True}], ids=str)
@pytest.mark.parametrize("name", models.CONFIGS)
def test_a_step_equals_the_stock_model(name, options):
    module = check_step(name, **options)
    path = module.execution_path()
    assert (path["layout"], path["chunked_loss"]) == ("packed", True) and "gated_mlp" in path["fused"]
    adapts_tower = any("vis" in key for key in judge.adapter_parameters(module.model))
    assert adapts_tower == ("targets" in options)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "mistral3"])
@pytest.mark.parametrize("options", [{"share_prefixes": False}, {"micro_batch_tokens": 40}], ids=str)
def test_the_passes_change_nothing(name, options):
    check_step(name, **options)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma3"])
def test_filler_rows_hold_no_image(name, monkeypatch):
    monkeypatch.setattr(runner, "compiles_each_shape", lambda *_: True)
    check_step(name)


def test_a_prefix_is_shared_only_with_the_same_image():
    module, lengths = LoRAModule(models.model("gemma3")), []
    module.model.get_input_embeddings().register_forward_hook(lambda _, args, __: lengths.append(args[0].shape[1]))
    for rows in (ROWS[:2], [ROWS[0], (*ROWS[2][:2], 2)]):
        module.training_step(models.batch("gemma3", rows))
    assert lengths[1] - lengths[0] == 9 + 1 + 5  # the image, its end and the question


def test_a_frozen_tower_sees_each_image_once_and_a_full_cache_changes_nothing(monkeypatch):
    def fit():
        torch.manual_seed(0)
        module, batches = LoRAModule(models.model("qwen3_vl")), runs.loader(models.batch("qwen3_vl", ROWS))
        calls.clear()
        runs.trainer(max_epochs=3).fit(module, batches, batches)
        return runs.weights(module)

    calls = count_encodings(monkeypatch)
    cached = fit()
    assert len(calls) == len(set(calls)) == 4
    monkeypatch.setattr(image_inputs, "CACHE_BYTES", 3 * 15 * 64 * 4)  # room for the largest
    judge.assert_identical(fit(), cached)
    assert min(map(calls.count, calls)) == 1 and len(calls) > 10  # those that came first stay


def test_nf4_equals_the_stock_model_with_rounded_weights():
    module, base = LoRAModule(models.model("smolvlm"), quantize="nf4"), models.model("smolvlm")
    judge.stir(module.model)
    judge.round_to_nf4(base.model.text_model)
    twin = judge.peft_twin(base, module.model)
    (models.mean_loss(twin, "smolvlm", ROWS) + module.training_step(models.batch("smolvlm", ROWS))).backward()
    judge.assert_same(judge.gradients(module.model), judge.gradients(twin), 1e-3)


@pytest.mark.parametrize("targets", ["all-linear", "vision"])
def test_dpo_tells_pairs_apart_that_differ_only_in_their_images(targets):
    module, twin = module_and_twin("qwen3_vl", objective="dpo", beta=0.5, targets=targets)
    for photo in (0, 3):
        pair = [((photo,), 1, 1), ((photo,), 1, 2)]
        with torch.no_grad():
            policy = [models.log_likelihood(twin, "qwen3_vl", row)[0] for row in pair]
            with twin.disable_adapter():
                reference = [models.log_likelihood(twin, "qwen3_vl", row)[0] for row in pair]
        expected = -F.logsigmoid(0.5 * (policy[0] - reference[0] - policy[1] + reference[1]))
        found = module.training_step(models.batch("qwen3_vl", pair) | {"row_groups": [0, 0]})
        assert found.item() == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl", "gemma4", "mistral3"])
def test_a_resumed_run_is_exact_and_peft_loads_its_export(name, tmp_path):
    models.model(name).save_pretrained(base := tmp_path / "base")
    batches = runs.loader(models.batch(name, ROWS))

    def fit(epochs, folder, resumed=None):
        torch.manual_seed(0)
        module = LoRAModule(base, targets="vision", lr=1e-2, dtype="float32")
        saving = GracefulCheckpoint(folder), AdapterExport(folder / "adapter")
        runs.trainer(*saving, max_epochs=epochs).fit(module, batches, ckpt_path=resumed)
        return module

    whole = fit(3, tmp_path / "whole")
    fit(1, tmp_path / "parts")
    judge.assert_identical(runs.weights(fit(3, tmp_path / "parts", tmp_path / "parts/last.ckpt")), runs.weights(whole))
    stock = transformers.AutoModelForImageTextToText.from_pretrained(base)
    loaded = peft.PeftModel.from_pretrained(stock, tmp_path / "whole/adapter")
    expected = whole.training_step(models.batch(name, ROWS)).item()
    assert models.mean_loss(loaded, name, ROWS).item() == pytest.approx(expected, rel=1e-4)


def test_without_labels_the_placeholders_have_no_loss():
    module, batch = LoRAModule(models.model("gemma3")), models.batch("gemma3", ROWS)
    masked = batch["input_ids"].masked_fill(batch["input_ids"] == models.IMAGE, -100)
    del batch["labels"]
    assert module.training_step(batch) == module.training_step(batch | {"labels": masked})


def test_an_image_after_the_last_loss_changes_nothing():
    module, batch = LoRAModule(models.model("qwen3_vl")), models.batch("qwen3_vl", ROWS[:1])
    batch["labels"] = batch["input_ids"].masked_fill(torch.arange(batch["input_ids"].shape[1]) > 2, -100)
    text = {key: batch[key][:, :3] for key in ("input_ids", "labels")}
    assert module.training_step(batch) == module.training_step(text)


def cut(batch, length):
    return batch | {key: batch[key][:, :length] for key in ("input_ids", "labels", "attention_mask")}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda batch: cut(batch, 8), "Row 0 of the batch has 4 image placeholders, but its images make 15"),
        (lambda batch: cut(batch, 3), "more images than"),
        (lambda batch: batch | {"pixel_values": None}, "no `pixel_values`"),
        (lambda batch: batch | {"image_grid_thw": None}, "without `image_grid_thw`"),
        (lambda batch: batch | {"pixel_values_videos": torch.ones(1)}, "text and images only"),
        (lambda batch: batch | {"pixel_values": None, "lengths": [1]}, "no `pixel_values`"),
        (lambda batch: batch | {"input_ids": batch["input_ids"].clamp_max(267)}, "video placeholders"),
    ],
)
def test_a_batch_whose_images_would_be_lost_is_refused(spoil, message):
    with pytest.raises(UserError, match=message):
        LoRAModule(models.model("qwen3_vl")).training_step(spoil(models.batch("qwen3_vl", ROWS)))


def test_what_takes_no_images_says_so():
    batch = models.batch("gemma3", ROWS)
    with pytest.raises(UserError, match="Images cannot be used with LlamaForCausalLM"):
        LoRAModule(tiny.model()).training_step(batch)
    with pytest.raises(UserError, match="Images cannot be used"):
        LoRAModule(tiny.model(), targets="vision")
    with pytest.raises(UserError, match="A teacher cannot take rows with images"):
        LoRAModule(models.model("gemma3"), teacher=models.model("gemma3")).training_step(batch)
    with pytest.raises(UserError, match="give predict messages with images"):
        LoRAModule(models.model("gemma3"), tokenizer=tiny.tokenizer()).predict_step(batch)


@pytest.mark.parametrize("name", models.CONFIGS)
def test_bfloat16_takes_the_processors_float32_pixels_as_the_stock_model_does(name):
    module = LoRAModule(models.model(name), dtype="bfloat16")
    expected = models.mean_loss(models.model(name).bfloat16(), name, ROWS[:1])
    assert module.training_step(models.batch(name, ROWS[:1])).item() == pytest.approx(expected.item(), rel=0.01)


def test_a_frozen_adapter_on_the_tower_can_still_be_turned_off():
    module, twin = module_and_twin("gemma3", targets="vision")
    module.freeze()
    with torch.no_grad():
        module.training_step(batch := models.batch("gemma3", ROWS))
        with module.adapter_disabled(), twin.disable_adapter():
            torch.testing.assert_close(module.training_step(batch), models.mean_loss(twin, "gemma3", ROWS))


def test_checkpointing_covers_an_adapted_tower(monkeypatch):
    calls = count_encodings(monkeypatch)
    check_step("gemma3", ROWS[:1], targets="vision", activation_checkpointing=True)
    assert len(calls) == 2


def test_ktos_mismatched_answers_bring_their_own_images():
    module, batch = LoRAModule(models.model("qwen3_vl")), models.batch("qwen3_vl", [((0, 1), 1, 1), ((2,), 2, 2)])
    second_image = (batch["input_ids"][0] == models.START).nonzero()[1]
    batch["labels"][0, second_image] = models.START  # so the first row's answer holds that image
    first, second = rows = engine_of(module).read(batch).rows
    made = mismatched(rows, None)
    assert [row.images for row in made] == [first.images[:1], (*second.images, first.images[1])]
    assert all((row.ids == models.IMAGE).sum() == sum(image.tokens for image in row.images) for row in made)
