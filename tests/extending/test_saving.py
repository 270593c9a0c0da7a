"""`save_adapter`, `adapter_disabled`, `modules_to_save`, and checkpoints in the place of adapters."""

import shutil

import peft
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file

from lightning_lora import InstructionDataModule, LoRAModule, PeftAdapterBundle, commands
from lightning_lora.callbacks import AdapterExport
from lightning_lora.errors import UserError
from tests import exports, judge, runs, tiny
from tests.exports import logits

WHOLE = {"modules_to_save": ("embed_tokens", "norm")}


def same_files(folder, other):
    names = {file.name for file in other.iterdir()}
    assert {file.name for file in folder.iterdir()} == names
    judge.assert_identical(load_file(folder / exports.WEIGHTS), load_file(other / exports.WEIGHTS))
    for name in names - {"tokenizer_config.json", exports.WEIGHTS}:
        assert (folder / name).read_bytes() == (other / name).read_bytes(), name


@pytest.fixture(scope="module", params=[{}, {"quantize": "nf4", "rslora": True, **WHOLE}], ids=["plain", "nf4"])
def run(request, tmp_path_factory):
    """The checkpoint that `save_top_k` kept, and the export of the same step. Its template is not the base's."""
    folder = tmp_path_factory.mktemp("run")
    module = LoRAModule(tiny.save_base(folder / "base", "qwen2"), lr=1e-2, dtype="float32", **request.param)
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in exports.CAPITALS.items()]
    keep, export = ModelCheckpoint(folder, monitor="val/loss"), AdapterExport(folder / "adapter", monitor="val/loss")
    runs.trainer(keep, export, max_epochs=3).fit(module, InstructionDataModule(rows, val=rows, chat_template="plain"))
    return folder, keep.best_model_path, module


def test_a_checkpoint_exports_to_the_folder_that_the_callback_wrote(run, tmp_path, capsys):
    folder, checkpoint, module = run
    assert "of step 3" in exports.cli(capsys, "export", checkpoint, "--format", "peft", "--out", tmp_path / "a").out
    module.save_adapter(tmp_path / "b")
    LoRAModule.load_from_checkpoint(checkpoint).save_adapter(tmp_path / "c")
    for name in "abc":
        same_files(tmp_path / name, folder / "adapter")
    assert "not empty" in exports.cli(capsys, "export", checkpoint, "--out", tmp_path / "a", status=2).err


def test_a_checkpoint_works_wherever_an_adapter_does(run, tmp_path):
    folder, checkpoint, module = run
    adapter = folder / "adapter"
    found, expected = (commands.generate(given, "Peru?", max_new_tokens=6) for given in (checkpoint, adapter))
    assert found == expected
    assert commands.verify(checkpoint)["passed"]
    assert commands.inspect(checkpoint)["parameters"] == module.num_trainable_parameters
    judge.assert_identical(*(PeftAdapterBundle.load(given).peft_state_dict() for given in (checkpoint, adapter)))
    commands.merge(checkpoint, tmp_path / "merged")
    torch.testing.assert_close(logits(exports.load(tmp_path / "merged")), logits(module.eval()), atol=1e-4, rtol=0)
    assert commands.verify(tmp_path / "merged")["drift"] < 1e-4

    again = LoRAModule(folder / "base", adapter=checkpoint, quantize=module.hparams.quantize, dtype="float32")
    torch.testing.assert_close(logits(again.eval()), logits(module))
    assert again.generate("Peru?", max_new_tokens=6) == expected[0]["answer"]
    with pytest.raises(UserError, match="trained on other weights"):
        commands.export(checkpoint, tmp_path / "out", base=tiny.save_base(tmp_path / "other", "qwen2", seed=1))


def test_inside_adapter_disabled_the_module_is_its_base(run, tmp_path):
    folder, _, module = run
    base = exports.load(folder / "base")
    base = judge.round_to_nf4(base) if module.hparams.quantize else base
    tuned = logits(module.eval())
    with pytest.raises(UserError, match="inside adapter_disabled"), module.adapter_disabled():
        torch.testing.assert_close(logits(module), logits(base), atol=1e-4, rtol=0)
        module.save_adapter(tmp_path)
    judge.assert_identical(logits(module), tuned)
    assert (tuned - logits(base)).abs().max() > 0.1


def test_save_adapter_works_before_and_during_training(base_folder, chats_file, tmp_path):
    class Saving(LoRAModule):
        def on_train_batch_end(self, *_):
            self.save_adapter(tmp_path / str(self.global_step))

    module = Saving(base_folder, lr=1e-2, dtype="float32", dropout=0.1)
    module.save_adapter(tmp_path / "0")
    torch.testing.assert_close(logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "0")), logits(module))
    runs.trainer(AdapterExport(tmp_path / "end"), max_steps=2).fit(module, InstructionDataModule(chats_file))
    same_files(tmp_path / "2", tmp_path / "end")


@pytest.mark.parametrize("names", [["lm_head"], ["embed_tokens", "lm_head"], ["layers.1", "norm"]])
def test_whole_modules_have_the_gradients_of_pefts(names):
    rows, module = tiny.rows(), LoRAModule(tiny.model("qwen2"), modules_to_save=names, lr=0, micro_batch_tokens=40)
    judge.stir(module.model)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", modules_to_save=names)
    twin = peft.get_peft_model(tiny.model("qwen2"), config)
    peft.set_peft_model_state_dict(twin, PeftAdapterBundle.from_model(module.model).peft_state_dict())
    judge.mean_loss(twin, rows).backward()
    module.training_step(tiny.padded(rows)).backward()
    trained = {name: p.grad for name, p in twin.base_model.model.named_parameters() if p.requires_grad}
    expected = {name.replace(".modules_to_save", "").replace(".default", ""): grad for name, grad in trained.items()}
    judge.assert_same({name: p.grad for name, p in module.model.named_parameters() if p.requires_grad}, expected)
    assert module.summary()["total_parameters"] == twin.get_nb_trainable_parameters()[1]


def test_whole_modules_train_in_fp32_over_a_bf16_base_and_verify_checks_them(tmp_path):
    _, adapter, module = exports.trained("qwen2", dtype="bfloat16", **WHOLE)
    assert {tensor.dtype for tensor in module.state_dict().values()} == {torch.float32}
    assert module.summary()["dtype"] == "bfloat16" and commands.verify(adapter)["passed"]
    copy = shutil.copytree(adapter, tmp_path / "copy")
    exports.edit_tensors(copy / exports.WEIGHTS, lambda t: t["base_model.model.model.embed_tokens.weight"][270].add_(1))
    assert [check["name"] for check in commands.verify(copy)["checks"] if check["passed"] is False] == ["modules"]


def test_whole_modules_resume_bit_for_bit_and_come_from_pefts_adapters(base_folder, chats_file, tmp_path):
    def fit(steps, ckpt_path=None, **options):
        torch.manual_seed(0)
        module, trainer = LoRAModule(base_folder, dtype="float32", **WHOLE | options), runs.trainer(max_steps=steps)
        trainer.fit(module, InstructionDataModule(chats_file), ckpt_path=ckpt_path)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return runs.weights(module)

    fit(1)
    judge.assert_identical(fit(3, tmp_path / "1.ckpt"), fit(3))
    with pytest.raises(UserError, match="modules_to_save was"):
        fit(3, tmp_path / "1.ckpt", modules_to_save=None)

    stock = exports.by_peft(tmp_path / "peft", base_folder, modules_to_save=["lm_head"])
    stock.base_model.model.lm_head.modules_to_save["default"].weight.data.mul_(1.5)
    stock.save_pretrained(tmp_path / "peft")
    ours = LoRAModule(base_folder, adapter=tmp_path / "peft", dtype="float32")
    torch.testing.assert_close(logits(ours), logits(stock), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modules_to_save": "haed"}, "matches no module"),
        ({"modules_to_save": "mlp", "quantize": "nf4"}, "NF4 cannot be trained"),
        ({"modules_to_save": "layers"}, "no layer would get LoRA"),
    ],
)
def test_wrong_modules_to_save_are_refused_before_any_weights_load(options, message, base_folder):
    with pytest.raises(UserError, match=message):
        LoRAModule(base_folder, **options).summary()


def test_an_adapter_with_patterns_loads_beside_the_arguments_that_made_it(base_folder, tmp_path):
    options = {"rank": 4, "rank_pattern": {"[qkvo]_proj": 2}, "dtype": "float32"}
    module = LoRAModule(base_folder, **options)
    judge.stir(module.model)
    module.save_adapter(tmp_path)
    judge.assert_identical(
        LoRAModule(base_folder, adapter=tmp_path, **options).model.state_dict(), module.model.state_dict()
    )
