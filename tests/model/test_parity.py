import logging

import pytest
import torch

from lightning_lora import LoRAModule
from tests import judge, runs, tiny

PLAIN = ["bloom", "falcon"]
NAMED = ["llama", "qwen2", "qwen3", "mistral", "gemma2", "phi3", "gpt2", "gemma3_vision"]


def check_one_step(module, base, rows, **twin_options):
    """A validation pass, then one step through the Trainer."""
    judge.stir(module.model)
    twin = judge.peft_twin(base, module.model, **twin_options)
    expected = judge.mean_loss(twin, rows)
    expected.backward()
    watch, batch = runs.Watch(), runs.loader(tiny.padded(rows))
    trainer = runs.trainer(watch)
    assert trainer.validate(module, batch, verbose=False)[0]["val/loss"] == pytest.approx(expected.item(), rel=1e-5)
    trainer.fit(module, batch, batch)
    assert watch.series("train/loss") == [pytest.approx(expected.item(), rel=1e-5)]
    judge.assert_same(watch.gradients[0], judge.gradients(twin))


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_loss_and_gradients_equal_peft_row_by_row(name, caplog):
    with caplog.at_level(logging.WARNING, "lightning_lora"):
        check_one_step(LoRAModule(tiny.model(name)), tiny.model(name), tiny.rows())
    assert caplog.text.count("fallback path") == (name in PLAIN)


@pytest.mark.parametrize("name", [*NAMED, "bloom"])
def test_nf4_equals_peft_on_the_dequantized_weights(name, tmp_path):
    module = LoRAModule(tiny.save_base(tmp_path, name), quantize="nf4", dtype="float32")
    check_one_step(module, judge.round_to_nf4(tiny.model(name)), tiny.rows())


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_nf4_of_a_loaded_model_passes_gradients_through_layers_without_adapters(name):
    module = LoRAModule(tiny.model(name), quantize="nf4", targets="qv", rank=4, alpha=6, rslora=True)
    check_one_step(module, judge.round_to_nf4(tiny.model(name)), tiny.rows(), rank=4, alpha=6, use_rslora=True)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt2", "gemma3_vision", "phi3_longrope", "bloom"])
@pytest.mark.parametrize(("checkpointing", "tokens"), [(False, 1000), (True, 1000), (False, 50), (True, 1)])
def test_shared_prefixes_several_passes_and_checkpointing_change_nothing(name, checkpointing, tokens):
    rows = tiny.rows(prefix=12)
    rows += [tuple(part[:30] for part in rows[0]), rows[1], *tiny.rows([9], seed=5)]  # an earlier turn, a repeat
    module = LoRAModule(tiny.model(name), activation_checkpointing=checkpointing, micro_batch_tokens=tokens)
    check_one_step(module, tiny.model(name), rows)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize("prefix", [20, 700])
def test_rows_longer_than_a_block_of_queries(name, prefix):
    module = LoRAModule(tiny.model(name), micro_batch_tokens=4000)
    check_one_step(module, tiny.model(name), tiny.rows([600, 560, 30], prefix=prefix))


def test_an_adapter_on_the_head_is_trained():
    module = LoRAModule(tiny.model(), targets=["lm_head", "o_proj"])
    check_one_step(module, tiny.model(), tiny.rows())


def test_a_head_that_the_config_does_not_explain_is_left_to_the_model(caplog):
    def odd():
        model = tiny.model()
        model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 1.01))
        return model

    module, twin_base = LoRAModule(odd()), tiny.model()
    twin_base.lm_head.weight.data *= 1.01
    check_one_step(module, twin_base, tiny.rows())
    assert "fallback path" in caplog.text


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", [*NAMED, "qwen3_moe", "lfm2"])
def test_the_choice_of_path_does_not_depend_on_the_dtype(name, dtype, caplog):
    module, batch = LoRAModule(tiny.model(name), dtype=dtype), tiny.padded(tiny.rows())
    assert ("fallback path" in caplog.text) == (name in PLAIN)
    assert module.training_step(batch).item() == pytest.approx(
        judge.mean_loss(tiny.model(name), tiny.rows()).item(), abs=0.02
    )


@pytest.mark.parametrize("name", NAMED)
def test_the_model_can_still_be_called_and_generate(name):
    module = LoRAModule(tiny.model(name)).eval()
    judge.stir(module.model)
    twin = judge.peft_twin(tiny.model(name), module.model)
    batch = tiny.padded(tiny.rows(), side="left")
    del batch["labels"]
    real = batch["attention_mask"].bool()
    torch.testing.assert_close(module(**batch).logits[real], twin(**batch).logits[real], atol=1e-4, rtol=1e-4)
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(module.model.generate(**batch, **options), twin.generate(**batch, **options))
