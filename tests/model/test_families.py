"""Models that need more than plain attention to be packed: mixers, sinks, chunks, shared keys and dynamic RoPE."""

import pytest
import torch

from lightning_lora import LoRAModule
from lightning_lora._forward import select_path
from lightning_lora._forward.kernels.norm import FusedNorm
from lightning_lora._forward.kernels.positions import TemperaturePatch
from lightning_lora.errors import UserError
from tests import judge, runs, tiny
from tests.model.test_parity import check_one_step

FAMILIES = ["qwen3_5", "qwen3_next", "lfm2", "gpt_oss", "llama4", "gemma4"]


@pytest.mark.parametrize("name", FAMILIES)
def test_it_is_packed_and_equals_peft_with_shared_prefixes_several_passes_and_checkpointing(name):
    rows = [*tiny.rows((23, 5, 21, 31, 1), prefix=12), *tiny.rows([2, 9], seed=5)]
    module = LoRAModule(tiny.model(name), activation_checkpointing=True, micro_batch_tokens=110)
    check_one_step(module, tiny.model(name), rows)
    assert module.execution_path()["layout"] == "packed"


@pytest.mark.parametrize(("name", "prefix"), [("gpt_oss", 0), ("gpt_oss", 530), ("llama4", 20)])
def test_rows_longer_than_a_block_of_queries(name, prefix):
    module = LoRAModule(tiny.model(name), micro_batch_tokens=4000)
    check_one_step(module, tiny.model(name), tiny.rows([520, 515], prefix=prefix))


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2"])
def test_nf4_equals_peft_on_the_dequantized_weights(name):
    module = LoRAModule(tiny.model(name), quantize="nf4")
    check_one_step(module, judge.round_to_nf4(tiny.model(name)), tiny.rows(prefix=12))


@pytest.mark.parametrize("name", ["qwen3_5", "gpt_oss", "llama4", "gemma4"])
def test_it_is_packed_in_bf16(name):
    module, rows = LoRAModule(tiny.model(name), dtype="bfloat16"), tiny.rows(prefix=12)
    assert module.execution_path()["layout"] == "packed"
    expected = judge.mean_loss(tiny.model(name), rows).item()
    assert module.training_step(tiny.padded(rows)).item() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("name", ["qwen3_5", "gpt_oss", "llama4", "gemma4"])
def test_it_can_still_be_called_and_generate(name):
    module = LoRAModule(tiny.model(name)).eval()
    judge.stir(module.model)
    twin = judge.peft_twin(tiny.model(name), module.model)
    last = {"input_ids": tiny.rows([5])[0][0][None], "logits_to_keep": 3}
    torch.testing.assert_close(module(**last).logits, twin(**last).logits, atol=1e-4, rtol=1e-4)
    batch = tiny.padded(tiny.rows(), side="left") | {"labels": None}
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(module.model.generate(**batch, **options), twin.generate(**batch, **options))


def test_a_mixer_projects_a_shared_prefix_once_and_no_padding(monkeypatch):
    module, tokens = LoRAModule(tiny.model("lfm2")), []
    module.training_step(tiny.padded(tiny.rows()))
    layer = module.model.model.layers[0].conv.in_proj
    stock = type(layer).forward

    def counting(self, x, **options):
        tokens.extend([x.shape[:-1].numel()] if self is layer else [])
        return stock(self, x, **options)

    monkeypatch.setattr(type(layer), "forward", counting)
    module.training_step(tiny.padded(tiny.rows([10, 11, 30], prefix=40)))
    assert tokens == [40 + 9 + 10 + 29]  # a row's last token predicts nothing


def test_a_hybrid_loaded_by_name_stays_exact_and_fused_as_transformers_renews_its_kernels(tmp_path):
    module = LoRAModule(tiny.save_base(tmp_path, "qwen3_5"), dtype="float32")
    assert module.model.use_kernels
    check_one_step(module, tiny.model("qwen3_5"), tiny.rows())
    assert isinstance(module.model.model.layers[0].input_layernorm.forward, FusedNorm)


def test_a_forward_that_is_wrapped_around_a_mixer_still_runs_and_keeps_the_rows_apart():
    module, calls = LoRAModule(tiny.model("lfm2")), []
    mixer = module.model.model.layers[0].conv
    inner = mixer.forward
    mixer.forward = lambda **inputs: calls.append(1) or inner(**inputs)
    expected = judge.mean_loss(tiny.model("lfm2"), tiny.rows()).item()
    assert module.training_step(tiny.padded(tiny.rows())).item() == pytest.approx(expected, rel=1e-5)
    assert calls


def test_another_attention_implementation_is_refused_in_a_packed_pass():
    module = LoRAModule(tiny.model("gpt_oss"))
    module.model.set_attn_implementation("eager")
    with pytest.raises(UserError, match="set_attn_implementation"):
        module.training_step(tiny.padded(tiny.rows()))


def test_a_mixer_that_is_not_found_sends_the_model_to_padded_batches(monkeypatch):
    monkeypatch.setattr(select_path, "find_mixers", lambda _: [])
    module = LoRAModule(tiny.model("lfm2"))
    check_one_step(module, tiny.model("lfm2"), tiny.rows())
    path = module.execution_path()
    assert (path["layout"], path["chunked_loss"]) == ("padded", True) and "qkv" in path["fused"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_trial_sees_a_temperature_that_would_go_wrong_only_in_long_passes(dtype, monkeypatch):
    monkeypatch.setattr(TemperaturePatch, "patched", lambda self, _, *args, **kwargs: self.stock(*args, **kwargs))
    module = LoRAModule(tiny.model("llama4", floor_scale=8192, attn_scale=0.1), dtype=dtype)
    assert module.execution_path()["layout"] == "padded"
    assert module.model.model.layers[1].self_attn.floor_scale == 8192


@pytest.mark.parametrize("checkpointing", [False, True])
def test_attention_matching_leaves_the_sinks_their_share(checkpointing):
    rows, watch = tiny.rows(prefix=12), runs.Watch()
    options = {"attention_weight": 1.0, "activation_checkpointing": checkpointing}
    module = LoRAModule(tiny.model("gpt_oss"), teacher=tiny.model("gpt_oss", seed=3), **options)
    runs.trainer(watch).fit(module, runs.loader(tiny.padded(rows)))
    student, teacher, distances = tiny.model("gpt_oss"), tiny.model("gpt_oss", seed=3), []
    for ids, labels in rows:
        ours, theirs = (torch.cat(m(ids[None], output_attentions=True).attentions).mean(1) for m in (student, teacher))
        distances.append((ours - theirs).square().sum(-1).mean(0)[:-1][labels[1:] != -100])
    assert watch.series("train/attention") == [pytest.approx(torch.cat(distances).mean().item(), rel=1e-4)]


def test_dynamic_rope_scales_each_row_by_its_own_length_whatever_came_before():
    def base():
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
        return tiny.model(max_position_embeddings=20, rope_parameters=rope)

    module, rows = LoRAModule(base()), tiny.rows([40, 30, 20, 9])
    judge.stir(module.model)
    module.training_step(tiny.padded(tiny.rows([60])))
    module.training_step(tiny.padded(rows)).backward()

    counts = [int((labels[1:] != -100).sum()) for _, labels in rows]
    twin = judge.peft_twin(base(), module.model)
    for row, count in reversed(list(zip(rows, counts, strict=True))):  # as rows grow, stock scales for each anew
        (judge.mean_loss(twin, [row]) * count / sum(counts)).backward()
    judge.assert_same(judge.gradients(module.model), judge.gradients(twin))
