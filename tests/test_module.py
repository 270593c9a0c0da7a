import json
import math

import pytest
import torch
from lightning import Callback
from lightning.pytorch.plugins import MixedPrecision

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora.callbacks import LossScaling
from lightning_lora.errors import UserError
from tests import judge, runs, tiny


def test_accumulating_uneven_batches_equals_plain_torch_on_whole_windows():
    batches = [tiny.rows(lengths, seed) for seed, lengths in enumerate([(40, 33), (4,), (9, 3, 5), (25,), (6, 30)])]
    module, watch = LoRAModule(tiny.model(), lr=1e-2, weight_decay=0.1), runs.Watch()
    judge.stir(module.model)
    twin = judge.peft_twin(tiny.model(), module.model)
    trainer = runs.trainer(watch, accumulate_grad_batches=3, gradient_clip_val=0.5)
    trainer.fit(module, runs.loader(*map(tiny.padded, batches)))

    trained = judge.adapter_parameters(twin)
    optimizer = torch.optim.AdamW(trained.values(), lr=1e-2, weight_decay=0.1)
    for step, window in enumerate([batches[:3], batches[3:]]):
        optimizer.zero_grad()
        loss = judge.mean_loss(twin, [row for batch in window for row in batch])
        loss.backward()
        # Adam's first update magnifies the rounding in gradients that are near zero.
        judge.assert_same(watch.gradients[step], judge.gradients(twin), 5e-3 if step else 1e-4)
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 0.5)
        optimizer.step()
        assert watch.logged[step]["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert watch.logged[step]["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
    judge.assert_same(judge.adapter_parameters(module.model), trained, 5e-3)
    assert module.tokens_trained == sum(len(ids) for batch in batches for ids, _ in batch)


def test_validation_is_over_tokens_and_can_be_limited():
    batches = [tiny.rows((30, 7), 0), tiny.rows((4,), 1), tiny.rows((12,), 2)]
    model, rows = tiny.model(), batches[0] + batches[1]
    for ids, labels in rows:  # so that some predictions are right
        labels[-2] = model(ids[None]).logits[0, -3].argmax()
    right = sum(int((model(ids[None]).logits[0, :-1].argmax(-1) == labels[1:]).sum()) for ids, labels in rows)
    loss = judge.mean_loss(model, rows).item()
    found = runs.trainer(limit_val_batches=2).validate(LoRAModule(model), runs.loader(*map(tiny.padded, batches)))
    accuracy = right / sum(int((labels[1:] != -100).sum()) for _, labels in rows)
    assert found == [
        pytest.approx({"val/loss": loss, "val/perplexity": math.exp(loss), "val/accuracy": accuracy}, rel=1e-5)
    ]


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_known_by_position_so_a_stop_token_with_its_id_gets_loss(side):
    rows = tiny.rows()
    for ids, labels in rows:
        ids[-1] = labels[-1] = 256
    found = LoRAModule(tiny.model()).training_step(tiny.padded(rows, side, pad_id=256))
    assert found.item() == pytest.approx(judge.mean_loss(tiny.model(), rows).item(), rel=1e-5)


def test_packed_rows_cannot_see_each_other():
    rows = tiny.rows()
    flat = {key: torch.cat([row[i] for row in rows]) for i, key in enumerate(["input_ids", "labels"])}
    positions = torch.cat([torch.arange(len(ids)) for ids, _ in rows])
    expected = judge.mean_loss(tiny.model(), rows).item()
    module = LoRAModule(tiny.model())
    assert module.training_step(flat | {"lengths": [len(ids) for ids, _ in rows]}).item() == pytest.approx(expected)
    flattened = {key: value[None] for key, value in (flat | {"position_ids": positions}).items()}
    assert module.training_step(flattened).item() == pytest.approx(expected)
    assert module.training_step(flat).item() != pytest.approx(expected, abs=1e-3)


def test_a_window_with_nothing_to_learn_changes_nothing():
    empty = tiny.padded(tiny.rows())
    empty["labels"].fill_(-100)
    ends = []
    for batches in ([tiny.padded(tiny.rows())], [tiny.padded(tiny.rows()), empty]):
        torch.manual_seed(0)
        module = LoRAModule(tiny.model(), weight_decay=0.1)
        runs.trainer().fit(module, runs.loader(*batches))
        ends.append(runs.weights(module))
    judge.assert_identical(*ends)


def seen_by(layer):
    shapes = []
    layer.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape[:-1])))
    return shapes


def test_no_padding_a_shared_prefix_once_and_no_full_logits():
    module = LoRAModule(tiny.model())
    tokens, logits = seen_by(module.model.model.layers[0].mlp), []
    module.model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output.shape[1]))
    module.training_step(tiny.padded(tiny.rows((23, 5, 14), prefix=40)))
    assert tokens == [(1, 40 + 22 + 4 + 13)]
    assert logits == [1]


def test_a_large_batch_runs_in_passes_within_the_budget():
    module = LoRAModule(tiny.model(), micro_batch_tokens=40)
    tokens = seen_by(module.model.model.layers[0].mlp)
    runs.trainer(runs.at_train_start(tokens.clear)).fit(
        module, runs.loader(tiny.padded(tiny.rows((20, 20, 20, 20, 60))))
    )
    assert sorted(tokens)[-1] == (1, 59) and len(tokens) <= 4 and all(n <= 40 for _, n in sorted(tokens)[:-1])


def test_a_model_in_eval_mode_trains_with_dropout_and_checkpointing():
    batch, losses = tiny.padded(tiny.rows()), {}
    for dropout, checkpointing in [(0.0, False), (0.5, False), (0.5, True)]:
        torch.manual_seed(0)
        module = LoRAModule(tiny.model(), dropout=dropout, activation_checkpointing=checkpointing).eval()
        judge.stir(module.model)
        calls, watch = seen_by(module.model.model.layers[0].self_attn.q_proj), runs.Watch()
        runs.trainer(watch, runs.at_train_start(calls.clear)).fit(module, runs.loader(batch))
        assert len(calls) == 1 + checkpointing
        losses[dropout, checkpointing] = watch.series("train/loss"), watch.gradients[0]
    assert losses[0.0, False][0] != losses[0.5, False][0]
    judge.assert_identical(losses[0.5, True], losses[0.5, False])


@pytest.mark.parametrize("optimizer", ["adamw_8bit", "paged_adamw_8bit"])
def test_8bit_optimizers_follow_adamw(optimizer):
    losses = {}
    for name in ("adamw", optimizer):
        torch.manual_seed(0)
        module, watch = LoRAModule(tiny.model(), rank=128, alpha=128, optimizer=name, lr=1e-3), runs.Watch()
        trainer = runs.trainer(watch, max_epochs=4)
        trainer.fit(module, runs.loader(tiny.padded(tiny.rows())))
        losses[name] = watch.series("train/loss")
    assert losses[optimizer] == pytest.approx(losses["adamw"], abs=0.03)
    assert losses[optimizer][-1] < losses[optimizer][0] - 0.5
    assert {state["state1"].dtype for state in trainer.optimizers[0].state.values()} == {torch.uint8}


class Dtypes(Callback):
    def on_train_end(self, trainer, module):
        self.base = module.model.lm_head.weight.dtype
        states = [tensor for state in trainer.optimizers[0].state.values() for tensor in state.values()]
        self.trained = {tensor.dtype for tensor in (*module.state_dict().values(), *states)}


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        ("bfloat16", dict, torch.bfloat16),
        ("float16", dict, torch.float16),
        ("auto", lambda: {"precision": "bf16-mixed"}, torch.bfloat16),
        ("auto", lambda: {"plugins": [MixedPrecision("16-mixed", "cpu")]}, torch.float16),
    ],
)
def test_the_base_takes_the_dtype_and_all_that_is_trained_stays_fp32(dtype, options, expected, loaded, base_folder):
    module, seen = LoRAModule(tiny.model() if loaded else base_folder, dtype=dtype, quantize="nf4"), Dtypes()
    runs.trainer(seen, LossScaling(init_scale=8), **options()).fit(module, runs.loader(tiny.padded(tiny.rows())))
    assert (seen.base, seen.trained) == (expected, {torch.float32})
    assert all(tensor.any() for tensor in module.state_dict().values())


@pytest.mark.parametrize(
    ("dtype", "precision", "message"),
    [
        ("float32", "bf16-mixed", "clashes"),
        ("auto", "bf16-true", "bf16-mixed"),
        ("auto", "16-true", "16-mixed"),
        ("auto", "64-true", "fp32"),
    ],
)
def test_a_precision_that_cannot_be_honoured_is_refused(dtype, precision, message):
    with pytest.raises(UserError, match=message):
        runs.trainer(precision=precision).fit(
            LoRAModule(tiny.model(), dtype=dtype), runs.loader(tiny.padded(tiny.rows()))
        )


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2"])
def test_summary_is_exact_before_any_weights_load(name, quantize, tmp_path):
    module = LoRAModule(tiny.save_base(tmp_path, name), rank=4, alpha=6, quantize=quantize, dtype="float32")
    before = module.summary()
    assert not list(module.parameters())
    trainable, total = judge.peft_twin(tiny.model(name), module.model, rank=4).get_nb_trainable_parameters()
    assert before == module.summary() == json.loads(json.dumps(before))
    assert (before["trainable_parameters"], before["total_parameters"]) == (trainable, total)
    assert before["memory_bytes"] == sum(p.nbytes for p in module.parameters())
    assert (before["rank"], before["alpha"], before["nf4"]) == (4, 6, bool(quantize))
    assert (before["adapted_layers"], module.num_trainable_parameters) == (8 if name == "gpt2" else 14, trainable)


def test_it_knows_its_device():
    module = LoRAModule(tiny.model())
    assert (module.is_cuda, module.gpu_name, module.gpu_total_memory) == (False, None, None)


def test_tokenize_never_truncates_and_falls_back_to_bytes(base_folder, tmp_path):
    module, text = LoRAModule(base_folder), "Grüße " * 2000
    module.tokenizer.model_max_length = 8
    assert module.has_tokenizer and module.tokenizer.decode(module.tokenize(text)) == text
    tiny.model("gpt2").save_pretrained(tmp_path)
    for bare in (LoRAModule(tmp_path), LoRAModule(tiny.model())):
        assert (bare.has_tokenizer, bare.tokenizer, bare.tokenize("é!")) == (False, None, [195, 169, 33])


def test_training_on_bytes_is_opt_in(chats_file):
    with pytest.raises(UserError, match="train_on_bytes"):
        runs.trainer().fit(LoRAModule(tiny.model()), InstructionDataModule(chats_file))
    watch = runs.Watch()
    runs.trainer(watch).fit(LoRAModule(tiny.model(), train_on_bytes=True, lr=1e-2), InstructionDataModule(chats_file))
    assert watch.series("train/loss")[-1] < watch.series("train/loss")[0]


def test_the_module_adds_loss_scaling_only_where_it_is_missing():
    own = LossScaling(init_scale=4)
    for given in ([], [own]):
        trainer = runs.trainer(*given)
        trainer.fit(LoRAModule(tiny.model()), runs.loader(tiny.padded(tiny.rows())))
        assert [type(callback) for callback in trainer.callbacks[1:]] == [LossScaling]
    assert trainer.callbacks[1:] == [own]
