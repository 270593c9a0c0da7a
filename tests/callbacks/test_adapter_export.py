import json

import peft
import pytest
import torch
import transformers
from lightning import Callback, LightningModule
from safetensors import safe_open
from safetensors.torch import load_file

from lightning_lora import InstructionDataModule, LoRAModule, PeftAdapterBundle, apply_lora
from lightning_lora.callbacks import AdapterExport
from lightning_lora.errors import UserError
from tests import judge, runs, tiny

IDS = tiny.rows()[0][0][None]


def batches(count=3):
    return runs.loader(*(tiny.padded(tiny.rows(seed=seed)) for seed in range(count)))


def assert_peft_gives_our_logits(folder, base, model):
    loaded = peft.PeftModel.from_pretrained(base, folder)
    stored = load_file(folder / "adapter_model.safetensors")
    assert stored.keys() == peft.get_peft_model_state_dict(loaded).keys()
    ours = model.eval()(input_ids=IDS).logits
    torch.testing.assert_close(loaded(input_ids=IDS).logits, ours, atol=1e-4, rtol=1e-4)
    with loaded.disable_adapter():
        assert (loaded(input_ids=IDS).logits - ours).abs().max() > 1e-2


@pytest.mark.filterwarnings("error::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("llama", "phi3", "gpt2", "gemma3_vision", "qwen3_moe", "bloom")),
        ("llama", {"quantize": "nf4", "rslora": True, "dropout": 0.1}),
        ("gpt2", {"quantize": "nf4", "targets": "attention"}),
        ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 5}}),
    ],
)
def test_stock_peft_loads_the_export_and_gives_our_logits(name, options, tmp_path):
    module = LoRAModule(tiny.model(name), lr=1e-2, **options)
    runs.trainer(AdapterExport(tmp_path)).fit(module, batches())
    base = judge.round_to_nf4(tiny.model(name)) if "quantize" in options else tiny.model(name)
    assert_peft_gives_our_logits(tmp_path, base, module)


def test_the_folder_names_its_base_and_holds_fp32_the_tokenizer_and_the_template(base_folder, chats_file, tmp_path):
    module = LoRAModule(base_folder, rank=4, alpha=12, dtype="bfloat16")
    runs.trainer(AdapterExport(tmp_path)).fit(module, InstructionDataModule(chats_file))
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["base_model_name_or_path"]) == (4, 12, str(base_folder))
    with safe_open(tmp_path / "adapter_model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
        b = file.get_tensor("base_model.model.model.layers.0.mlp.up_proj.lora_B.weight")
    judge.assert_identical(b, module.model.model.layers[0].mlp.up_proj.lora_B.weight.data)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == tiny.tokenizer().chat_template
    assert isinstance(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path), peft.PeftModel)


def test_an_objects_path_and_revision_can_be_set(tmp_path):
    trainer = runs.trainer(AdapterExport(tmp_path / "adapter"))
    trainer.fit(LoRAModule(tiny.model(), base_path="some/base", revision="abc"), batches(1))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    bundle, record = PeftAdapterBundle.load(tmp_path / "adapter"), torch.load(tmp_path / "last.ckpt")["lightning_lora"]
    assert (bundle.base_model, bundle.revision) == (record["base"], record["revision"]) == ("some/base", "abc")


@pytest.mark.parametrize("part", ["module", "model", "block"])
def test_torch_compile_leaves_no_trace_in_any_save(part, tmp_path):
    module = LoRAModule(tiny.model(), lr=1e-2)
    keys = module.state_dict().keys()
    if part == "model":
        module.model = torch.compile(module.model, backend="eager")
    elif part == "block":
        module.model.model.layers[0] = torch.compile(module.model.model.layers[0], backend="eager")
    trainer = runs.trainer(AdapterExport(tmp_path, every_n_train_steps=2))
    with torch.compiler.set_stance("force_eager"):
        trainer.fit(torch.compile(module, backend="eager") if part == "module" else module, batches(2))
        assert_peft_gives_our_logits(tmp_path / "step-2", tiny.model(), module)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert torch.load(tmp_path / "last.ckpt")["state_dict"].keys() == keys
    assert module.load_state_dict(torch.load(tmp_path / "last.ckpt")["state_dict"]).missing_keys == []


def test_one_every_n_steps_counts_steps_not_batches(tmp_path):
    trainer = runs.trainer(AdapterExport(tmp_path, every_n_train_steps=2), accumulate_grad_batches=2)
    trainer.fit(module := LoRAModule(tiny.model(), lr=1e-2), batches(10))
    assert sorted(path.name for path in tmp_path.glob("step-*")) == ["step-2", "step-4"]
    assert_peft_gives_our_logits(tmp_path, tiny.model(), module)


@pytest.mark.parametrize(("mode", "best"), [("min", 3), ("max", 4)])
def test_it_keeps_the_best_by_a_metric(mode, best, tmp_path):
    class Score(Callback):
        def on_validation_epoch_end(self, trainer, module):
            module.log("score", [0.0, float("nan"), 5.0, 2.0, 9.0, 3.0][trainer.global_step])

    export = AdapterExport(tmp_path, monitor="score", mode=mode, every_n_train_steps=1)
    runs.trainer(export, Score(), val_check_interval=1).fit(LoRAModule(tiny.model()), batches(5), batches(1))
    judge.assert_identical(*(load_file(f / "adapter_model.safetensors") for f in (tmp_path, tmp_path / f"step-{best}")))
    assert export.best_step == best


class Foreign(LightningModule):
    def __init__(self, **models):
        super().__init__()
        self.parts = torch.nn.ModuleDict(models)

    def training_step(self, batch):
        return self.parts["student"](**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=1e-2)


@pytest.mark.parametrize("kind", ["ours", "peft", "dora", "compiled"])
def test_it_works_on_a_foreign_module(kind, tmp_path):
    config = peft.LoraConfig(r=4, target_modules="all-linear", use_dora=kind == "dora")
    model = apply_lora(tiny.model()) if kind == "ours" else peft.get_peft_model(tiny.model(), config)
    module = Foreign(other=tiny.model(), student=torch.compile(model) if kind == "compiled" else model)
    with torch.compiler.set_stance("force_eager"):
        runs.trainer(AdapterExport(tmp_path)).fit(module.train(), batches())
    assert_peft_gives_our_logits(tmp_path, tiny.model(), model)


def test_mistakes_are_named(tmp_path):
    two = Foreign(other=apply_lora(tiny.model()), student=apply_lora(tiny.model())).train()
    (tmp_path / "file").touch()
    for module, export, message in [
        (two, AdapterExport(tmp_path), "found 2 models.*model_attr"),
        (Foreign(student=tiny.model()), AdapterExport(tmp_path), "found no models"),
        (two, AdapterExport(tmp_path / "file" / "adapter"), "is a file"),
        (LoRAModule(tiny.model()), AdapterExport(tmp_path, monitor="val_loss"), "'val_loss'.*val/loss"),
        (LoRAModule(tiny.model()).requires_grad_(True), AdapterExport(tmp_path), "would lose it"),
    ]:
        with pytest.raises(UserError, match=message):
            runs.trainer(export).fit(module, batches(1), batches(1) if isinstance(module, LoRAModule) else None)
    runs.trainer(AdapterExport(tmp_path, model_attr="parts.student")).fit(two, batches())
    assert_peft_gives_our_logits(tmp_path, tiny.model(), two.parts["student"])
