"""The auxiliary loss of a mixture of experts, against stock transformers and PEFT on the same batch."""

import pickle

import pytest
import torch

from lightning_lora import LoRAModule
from lightning_lora.errors import UserError
from tests import judge, runs, tiny

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def base(name="mixtral", **options):
    return tiny.model(name, **BALANCED | options)


def rows():
    """With a common prefix, a row whose end has no loss, and a row that has none at all."""
    made = tiny.rows((23, 5, 14, 9), prefix=12)
    made[0][1][-8:] = -100
    made[3][1][:] = -100
    return made


def supervised(pairs):
    return sum(int((labels[1:] != -100).sum()) for _, labels in pairs)


def fit(module, *batches, name="mixtral", **options):
    """What was logged for one step, its gradients, and PEFT's model as it was before that step."""
    judge.stir(module.model)
    twin, watch = judge.peft_twin(base(name), module.model), runs.Watch()
    runs.trainer(watch, **options).fit(module, runs.loader(*map(tiny.padded, batches)))
    return watch.logged[0], watch.gradients[0], twin


@pytest.mark.parametrize(
    ("name", "checkpointing"),
    [("mixtral", False), ("qwen3_moe", True), ("granitemoe", False), ("gpt_oss", True), ("qwen3_next", False)],
)
def test_a_batch_in_one_pass_equals_stock(name, checkpointing):
    logged, gradients, twin = fit(LoRAModule(base(name), activation_checkpointing=checkpointing), rows(), name=name)
    expected = twin(**tiny.padded(rows()), use_cache=False)
    expected.loss.backward()
    assert logged["train/loss"] == pytest.approx(expected.loss.item(), rel=1e-5)
    assert logged["train/router_aux_loss"] == pytest.approx(expected.aux_loss.item(), rel=1e-5)
    judge.assert_same(gradients, judge.gradients(twin))


def test_each_pass_is_balanced_alone_and_counts_by_its_tokens():
    logged, gradients, twin = fit(LoRAModule(base(), micro_batch_tokens=1), rows())
    tokens = sum(len(ids) for ids, _ in rows())
    auxiliary = sum(twin(input_ids=ids[None]).aux_loss * len(ids) / tokens for ids, _ in rows())
    (judge.mean_loss(twin, rows()) + 0.5 * auxiliary).backward()
    assert logged["train/router_aux_loss"] == pytest.approx(auxiliary.item(), rel=1e-5)
    judge.assert_same(gradients, judge.gradients(twin))


def test_accumulated_batches_count_by_their_supervised_tokens():
    batches, nothing_to_learn = [rows(), tiny.rows([7, 11], seed=2)], rows()[3:]
    logged, gradients, twin = fit(LoRAModule(base()), *batches, nothing_to_learn, accumulate_grad_batches=3)
    total = sum(twin(**tiny.padded(batch)).loss * supervised(batch) for batch in batches)
    expected = total / sum(map(supervised, batches))
    expected.backward()
    assert logged["train/loss"] == pytest.approx(expected.item(), rel=1e-5)
    judge.assert_same(gradients, judge.gradients(twin))


def test_it_is_added_to_the_loss_of_a_subclass():
    class Doubled(LoRAModule):
        def compute_loss(self, scores):
            return -2 * scores.log_probs

    _, gradients, twin = fit(Doubled(base()), rows())
    (twin(**tiny.padded(rows())).loss + judge.mean_loss(twin, rows())).backward()
    judge.assert_same(gradients, judge.gradients(twin))


def test_distillation_adds_the_students_and_not_the_teachers():
    logged, _, twin = fit(LoRAModule(base(), teacher=base(seed=3), distill_weight=1, temperature=1), rows())
    auxiliary = twin(**tiny.padded(rows())).aux_loss.item()
    assert logged["train/loss"] == pytest.approx(logged["train/kl"] + 0.5 * auxiliary, rel=1e-5)


def test_a_model_loaded_by_name_trains_with_it_and_validates_without(tmp_path):
    module, batch = LoRAModule(tiny.save_base(tmp_path, "mixtral", **BALANCED), dtype="float32"), tiny.padded(rows())
    assert module.training_step(batch).item() == pytest.approx(base()(**batch).loss.item(), rel=1e-5)
    (found,) = runs.trainer().validate(module, runs.loader(batch), verbose=False)
    expected = judge.mean_loss(base(), rows())
    assert (found["val/loss"], found["val/perplexity"]) == pytest.approx((expected.item(), expected.exp().item()), 1e-5)


def test_in_bf16_the_routers_see_the_rows_and_no_filler(monkeypatch):
    monkeypatch.setattr("lightning_lora._forward.runner.matmul_dtype", lambda _: torch.bfloat16)
    module, counts = LoRAModule(base(), dtype="bfloat16"), []
    module.model.get_input_embeddings().register_forward_hook(lambda _, args, __: counts.append(args[0].numel()))
    loss = module.training_step(tiny.padded(rows()))
    assert counts[-1] == sum(len(ids) for ids, _ in rows())
    assert loss.item() == pytest.approx(base()(**tiny.padded(rows())).loss.item(), abs=0.03)


def test_a_model_that_has_none_says_so(caplog):
    model, batch = tiny.model("deepseek_v3", output_router_logits=True), tiny.padded(rows())
    expected = model(**batch).loss.item()
    assert LoRAModule(model).training_step(batch).item() == pytest.approx(expected, rel=1e-5)
    assert "no auxiliary loss for DeepseekV3ForCausalLM" in caplog.text


def test_a_loss_that_the_coefficient_does_not_explain_is_refused():
    def add_a_term(_, __, output):
        if output.loss is not None:
            output.loss = output.loss + 0.1

    model = base()
    model.register_forward_hook(add_a_term)
    with pytest.raises(UserError, match="Set output_router_logits to false"):
        LoRAModule(model).training_step(tiny.padded(rows()))


def test_the_module_can_be_sent_to_a_spawned_process():
    batch, module = tiny.padded(rows()), pickle.loads(pickle.dumps(LoRAModule(base("qwen3_next"))))
    expected = base("qwen3_next")(**batch, use_cache=False).loss.item()
    assert module.training_step(batch).item() == pytest.approx(expected, rel=1e-5)
