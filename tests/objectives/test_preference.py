"""The preference objectives, judged by TRL's trainers and by plain torch."""

import copy
import math

import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
import trl
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora._adapters import lora_matmul
from lightning_lora._forward.runner import Runner
from lightning_lora._training import auto_settings
from lightning_lora.callbacks import PhaseProfiler
from lightning_lora.errors import UserError
from tests import judge, runs, tiny

PAIRS = tiny.preferences(6)
LABELLED = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if at % 3 else "rejected"], "label": bool(at % 3)}
    for at, pair in enumerate(PAIRS)
]


class Move(Callback):
    """Takes the model away from its reference, once the run has begun."""

    def on_train_start(self, trainer, module):
        judge.stir(module.model, seed=2)
        self.model = copy.deepcopy(module.model)


def new_module(name="llama", **options):
    return LoRAModule(tiny.model(name), tokenizer=tiny.tokenizer(), **options)


def data(rows=PAIRS, **options):
    return InstructionDataModule(rows, **{"val_fraction": 0, "shuffle": False, "batch_size": len(rows)} | options)


def first_step(module, rows=PAIRS, batches=1):
    move, watch = Move(), runs.Watch()
    runs.trainer(move, watch, accumulate_grad_batches=batches).fit(module, data(rows, batch_size=-(-6 // batches)))
    return watch.logged[0], watch.gradients[0], move.model


def as_chats(row):
    """TRL would put the loss on the line break after a turn too, but the tiny template has none."""
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant", "completion": "assistant"}
    return {key: [{"role": roles[key], "content": text}] if key in roles else text for key, text in row.items()}


def trl_step(kinds, twin, rows, folder, **settings):
    """Its reference is the base."""
    trainer_kind, config_kind = kinds
    config = config_kind(folder, use_cpu=True, bf16=False, per_device_train_batch_size=6, report_to="none", **settings)
    config.remove_unused_columns = False
    dataset = datasets.Dataset.from_list([as_chats(row) for row in rows])
    trainer = trainer_kind(
        twin, args=config, train_dataset=dataset, eval_dataset=dataset, processing_class=tiny.tokenizer()
    )
    for name in [name for name, _ in twin.named_parameters() if "lora_B.ref" in name]:  # TRL's copy of the adapter
        twin.get_parameter(name).data.zero_()
    loss = trainer.compute_loss(twin.train(), trainer.data_collator(list(trainer.eval_dataset)))
    loss.backward()
    if "ref" in twin.peft_config:
        twin.delete_adapter("ref")
    return loss.item()


def log_probs(model, rows, side):
    """Each answer's summed log-probability and its length."""
    tokenizer, found = tiny.tokenizer(), []
    for row in map(as_chats, rows):
        start = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(tokenizer.apply_chat_template(row["prompt"] + row[side])["input_ids"])
        logits = model(input_ids=ids[None], use_cache=False).logits[0, start - 1 : -1]
        found.append(torch.stack([-F.cross_entropy(logits, ids[start:], reduction="sum"), torch.tensor(len(logits))]))
    return torch.stack(found).T


def plain_dpo(twin, reference, beta=0.1):
    with torch.no_grad():
        before = log_probs(reference, PAIRS, "chosen")[0] - log_probs(reference, PAIRS, "rejected")[0]
    return beta * (log_probs(twin, PAIRS, "chosen")[0] - log_probs(twin, PAIRS, "rejected")[0] - before)


DPO, KTO = (trl.DPOTrainer, trl.DPOConfig), (trl.KTOTrainer, trl.KTOConfig)
SIMPO = {"loss_type": "simpo", "cpo_alpha": 0.0}


@pytest.mark.parametrize(
    ("ours", "kinds", "theirs"),
    [
        ({"objective": "dpo"}, DPO, {}),
        ({"objective": "dpo", "beta": 0.5}, DPO, {"beta": 0.5}),
        ({"objective": "ipo"}, DPO, {"loss_type": ["ipo"]}),
        ({"objective": "simpo"}, (CPOTrainer, CPOConfig), SIMPO | {"beta": 2.0}),
        (
            {"objective": "simpo", "beta": 1, "simpo_gamma": 1.2, "label_smoothing": 0.2},
            (CPOTrainer, CPOConfig),
            SIMPO | {"beta": 1.0, "simpo_gamma": 1.2, "label_smoothing": 0.2},
        ),
        ({"objective": "kto"}, KTO, {}),
        ({"objective": "kto", "undesirable_weight": 2}, KTO, {"undesirable_weight": 2.0}),
    ],
)
def test_the_loss_and_the_gradients_equal_those_of_trl(ours, kinds, theirs, tmp_path):
    rows = LABELLED if kinds is KTO else PAIRS
    logged, gradients, moved = first_step(new_module(micro_batch_tokens=60, **ours), rows)
    twin = judge.peft_twin(tiny.model(), moved)
    assert logged["train/loss"] == pytest.approx(trl_step(kinds, twin, rows, tmp_path, **theirs), rel=1e-4)
    judge.assert_same(gradients, judge.gradients(twin))


def test_kto_measures_its_gains_from_the_kl_of_mismatched_answers(tmp_path):
    """A few steps of supervised training make any such answer likelier, so that the estimate is not clamped."""
    tuned = new_module(lr=1e-2)
    runs.trainer(max_epochs=4).fit(tuned, data([{"prompt": p["prompt"], "completion": p["chosen"]} for p in PAIRS]))

    class Tune(Callback):
        def on_train_start(self, trainer, module):
            module.load_state_dict(tuned.state_dict())

    watch = runs.Watch()
    runs.trainer(Tune(), watch).fit(new_module(objective="kto"), data(LABELLED))
    twin = judge.peft_twin(tiny.model(), tuned.model)
    assert watch.series("train/kl")[0] > 1
    assert watch.series("train/loss") == pytest.approx([trl_step(KTO, twin, LABELLED, tmp_path)], rel=1e-4)
    judge.assert_same(watch.gradients[0], judge.gradients(twin))
    with torch.no_grad():
        earned = 0.1 * (log_probs(twin, LABELLED, "completion") - log_probs(tiny.model(), LABELLED, "completion"))[0]
    good = torch.tensor([row["label"] for row in LABELLED])
    found = watch.series("train/chosen_reward") + watch.series("train/rejected_reward")
    assert found == pytest.approx([earned[good].mean().item(), earned[~good].mean().item()], rel=1e-4)


def test_orpo_is_the_odds_ratio_of_trl_and_the_loss_on_the_chosen_answer(tmp_path):
    """TRL's own supervised term covers the prompt too. It is all that is left of its loss at a beta of 0."""
    logged, gradients, moved = first_step(new_module(objective="orpo", beta=0.5))
    twins = [judge.peft_twin(tiny.model(), moved) for _ in range(3)]
    whole, without = (
        trl_step((ORPOTrainer, ORPOConfig), twin, PAIRS, tmp_path, beta=beta)
        for twin, beta in zip(twins, (0.5, 0.0), strict=False)
    )
    supervised = -torch.div(*log_probs(twins[2], PAIRS, "chosen")).mean()
    supervised.backward()
    assert logged["train/loss"] == pytest.approx(whole - without + supervised.item(), rel=1e-4)
    first, second, third = map(judge.gradients, twins)
    judge.assert_same(gradients, {name: first[name] - second[name] + third[name] for name in first})


@pytest.mark.parametrize(
    ("name", "options", "batches"),
    [
        ("llama", {"micro_batch_tokens": 1}, 2),
        ("llama", {"activation_checkpointing": True, "dropout": 0.3, "share_prefixes": False}, 1),
        ("gpt2", {}, 3),
        ("gemma2", {"micro_batch_tokens": 80}, 1),
        ("bloom", {}, 2),
        ("qwen3_moe", {}, 1),
        ("lfm2", {}, 1),
    ],
)
def test_smoothing_and_the_supervised_share_over_any_passes_and_batches(name, options, batches):
    module = new_module(name, objective="dpo", label_smoothing=0.1, sft_weight=0.2, **options)
    logged, gradients, moved = first_step(module, batches=batches)
    twin = judge.peft_twin(tiny.model(name), moved).eval()
    margins, (chosen, lengths) = plain_dpo(twin, tiny.model(name)), log_probs(twin, PAIRS, "chosen")
    loss = (-0.9 * F.logsigmoid(margins) - 0.1 * F.logsigmoid(-margins) - 0.2 * chosen / lengths).mean()
    loss.backward()
    expected = {
        "loss": loss,
        "reward_margin": margins.mean(),
        "reward_accuracy": (margins > 0).float().mean(),
        "chosen_log_prob": chosen.mean(),
    }
    for metric, value in expected.items():
        assert logged[f"train/{metric}"] == pytest.approx(value.item(), rel=1e-4, abs=1e-5)
    margin = logged["train/chosen_reward"] - logged["train/rejected_reward"]
    assert margin == pytest.approx(logged["train/reward_margin"], abs=1e-6)
    judge.assert_same(gradients, judge.gradients(twin), 2e-4)


def test_an_nf4_base_is_its_own_reference():
    logged, gradients, moved = first_step(new_module(objective="dpo", quantize="nf4"))
    twin = judge.peft_twin(judge.round_to_nf4(tiny.model()), moved)
    loss = -F.logsigmoid(plain_dpo(twin, judge.round_to_nf4(tiny.model()))).mean()
    loss.backward()
    assert logged["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
    judge.assert_same(gradients, judge.gradients(twin))


@pytest.mark.parametrize(
    "extras",
    [{}, {"dora": True}, {"modules_to_save": ["norm"], "new_tokens": ["Count"]}],
    ids=["lora", "dora", "whole"],
)
def test_the_reference_is_the_starting_adapter(extras, base_folder, chats_file, tmp_path):
    first = LoRAModule(base_folder, lr=1e-2, dtype="float32", **extras)
    runs.trainer(max_steps=2).fit(first, InstructionDataModule(chats_file, val_fraction=0))
    first.save_adapter(tmp_path / "sft")
    module = LoRAModule(base_folder, adapter=tmp_path / "sft", objective="dpo", lr=1e-2, dtype="float32")
    rows = [pair | {"prompt": pair["prompt"].lower()} for pair in PAIRS]
    watch, trainer = runs.Watch(), runs.trainer(num_sanity_val_steps=0)
    trainer.callbacks.append(watch)
    trainer.fit(module, data(rows, batch_size=3, val=rows[:3]))
    assert watch.series("train/loss")[0] == pytest.approx(math.log(2), abs=1e-7)
    module.save_adapter(tmp_path / "dpo")

    with torch.no_grad():
        tuned, reference = (
            log_probs(peft.PeftModel.from_pretrained(tiny.model(), tmp_path / name), rows, "chosen")[0]
            for name in ("dpo", "sft")
        )
    (found,) = runs.trainer().validate(module, data(rows, val=rows), verbose=False)
    assert found["val/chosen_reward"] == pytest.approx(0.1 * (tuned - reference).mean().item(), rel=1e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_first_loss_is_ln_2_in_16_bits_too_and_then_falls(dtype, base_folder):
    module, watch = LoRAModule(base_folder, objective="dpo", dtype=dtype, lr=1e-3), runs.Watch()
    runs.trainer(watch, max_epochs=8).fit(module, data())
    assert watch.series("train/loss")[0] == pytest.approx(math.log(2), abs=1e-7)
    assert watch.series("train/loss")[-1] < 0.6


def test_a_new_run_starts_from_the_weights_that_the_module_has_by_then():
    module = new_module(objective="dpo", lr=1e-2)
    runs.trainer(max_epochs=2).fit(module, data())
    runs.trainer(watch := runs.Watch(), max_epochs=2).fit(module, data())
    first, second = watch.series("train/loss")
    assert first == pytest.approx(math.log(2)) and second < 0.69


@pytest.fixture
def passes(monkeypatch):
    """The rows of each pass, and whether it took a gradient."""
    seen, run = [], Runner.run

    def record(self, model, rows, **options):
        if "router_losses" in options or model.training:  # not a trial
            seen.append((len(rows), torch.is_grad_enabled()))
        return run(self, model, rows, **options)

    monkeypatch.setattr(Runner, "run", record)
    return seen


@pytest.mark.parametrize("objective", ["dpo", "kto", "simpo"])
def test_a_resume_is_exact_and_no_reference_is_computed_twice(objective, base_folder, passes, tmp_path):
    def fit(epochs, *callbacks, ckpt_path=None):
        torch.manual_seed(0)
        module = LoRAModule(base_folder, objective=objective, lr=1e-2, dtype="float32")
        judge.stir(module.model, seed=3 if ckpt_path else 1)  # the checkpoint alone knows where the run began
        passes.clear()
        runs.trainer(*callbacks, max_epochs=epochs).fit(module, data(batch_size=2, shuffle=True), ckpt_path=ckpt_path)
        return runs.weights(module), sum(count for count, has_gradient in passes if not has_gradient)

    unbroken, scored = fit(3, ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1))
    resumed = {step: fit(3, ckpt_path=tmp_path / f"step={step}.ckpt") for step in (2, 4)}
    for weights, _ in resumed.values():
        judge.assert_identical(weights, unbroken)
    if objective != "kto":  # whose mismatched rows are new in each epoch
        # The first batch's own pass gives its reference.
        assert [scored, resumed[2][1], resumed[4][1]] == ([8, 4, 0] if objective == "dpo" else [0, 0, 0])


def test_a_checkpoint_keeps_its_reference_and_its_settings(base_folder, tmp_path):
    module = LoRAModule(base_folder, objective="dpo", beta=0.3, lr=1e-2)
    judge.stir(module.model)
    trainer = runs.trainer(max_epochs=2)
    trainer.fit(module, data(val=PAIRS))
    trainer.save_checkpoint(saved := tmp_path / "last.ckpt")
    (found,) = runs.trainer().validate(LoRAModule.load_from_checkpoint(saved), data(val=PAIRS), verbose=False)
    assert found["val/loss"] == pytest.approx(trainer.callback_metrics["val/loss"].item(), rel=1e-4)
    for changed, message in [({"objective": "ipo"}, "objective was 'dpo'"), ({"beta": 0.1}, r"beta was 0\.3")]:
        with pytest.raises(UserError, match=message):
            other = LoRAModule(base_folder, **{"objective": "dpo", "beta": 0.3} | changed)
            runs.trainer(max_epochs=3).fit(other, data(val=PAIRS), ckpt_path=saved)


def test_the_prompt_and_what_the_batch_shares_are_computed_once():
    module, system, tokens = new_module(objective="simpo"), "Be brief. " * 20, []
    module.model.get_input_embeddings().register_forward_hook(lambda _, args, __: tokens.append(args[0].numel()))
    runs.trainer().fit(module, data(system=system))
    assert sum(tokens) < len(system) + sum(len("".join(pair.values())) + 3 for pair in PAIRS)


def test_the_profiler_times_the_reference_apart():
    profiler = PhaseProfiler(report_interval=0)
    runs.trainer(profiler).fit(new_module(objective="dpo"), data(batch_size=1))
    assert profiler.report()["phases"]["reference"]["count"] > 0


def test_a_loader_of_the_users_own():
    rows = tiny.rows((9, 12, 14, 6), prefix=4)
    batch, watch = tiny.padded(rows), runs.Watch()
    runs.trainer(watch).fit(new_module(objective="dpo"), runs.loader(batch | {"row_groups": [0, 1, 0, 1]}))
    runs.trainer(watch).fit(new_module(objective="kto"), runs.loader(batch | {"desirable": torch.tensor([1, 0, 0, 1])}))
    assert watch.series("train/loss") == pytest.approx([math.log(2), 0.5])
    for objective, key in {"dpo": "row_groups", "kto": "desirable"}.items():
        with pytest.raises(UserError, match=key):
            runs.trainer().fit(new_module(objective=objective), runs.loader(batch))


def test_the_learning_rate_suits_the_objective_and_is_named(caplog):
    assert [new_module(objective=name).learning_rate for name in ("sft", "dpo", "orpo")] == [2e-4, 2e-5, 1e-4]
    assert new_module(objective="dpo", lr=2e-4).hparams.lr == 2e-4
    runs.trainer(watch := runs.Watch()).fit(new_module(objective="dpo"), data())
    assert watch.rates == [2e-5] and "2e-05, the default for dpo" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "ppo"}, "Use one of: sft, dpo"),
        ({"beta": 0.1}, "beta is for dpo, ipo, simpo, orpo, kto"),
        ({"objective": "dpo", "beta": 0}, "beta must be"),
        ({"objective": "dpo", "label_smoothing": 0.5}, "label_smoothing must be"),
        ({"objective": "dpo", "simpo_gamma": 1}, "is for simpo, and"),
        ({"objective": "kto", "sft_weight": -1}, "sft_weight must be"),
        ({"objective": "dpo", "teacher": "any"}, "cannot be used with a teacher"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        new_module(**options)


def test_kto_refuses_batches_of_one():
    with pytest.raises(UserError, match="at least 2"):
        runs.trainer().fit(new_module(objective="kto"), data(LABELLED, batch_size=1))


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_the_reference_of_a_new_adapter_takes_one_pass_and_none_of_the_adapters_products(quantize, passes, monkeypatch):
    module, with_gradient, apply = new_module(objective="dpo", quantize=quantize), [], lora_matmul._LoRAMatmul.apply

    def record(x, gate, products, *matrices):
        with_gradient.append(torch.is_grad_enabled())
        return apply(x, gate, products, *matrices)

    class Watch(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 1:
                passes.clear()
                monkeypatch.setattr(lora_matmul._LoRAMatmul, "apply", record)

    monkeypatch.setattr(auto_settings, "target_tokens", lambda *_, **__: 32)
    rows = [pair | {"prompt": f"{number}: {pair['prompt']}"} for number, pair in enumerate(PAIRS)]
    runs.trainer(Watch(), max_steps=2).fit(module, data(rows, batch_size=3))
    assert passes[0] == (6, False) and len(passes) > 2 and all(has_gradient for _, has_gradient in passes[1:])
    assert with_gradient and all(with_gradient)
