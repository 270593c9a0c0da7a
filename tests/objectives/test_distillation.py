import copy
import json

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file

from lightning_lora import InstructionDataModule, LoRAModule, SafeTensorsTeacher
from lightning_lora._objectives import chunked
from lightning_lora._objectives.distillation.matching import pair_layers
from lightning_lora.callbacks import AdapterExport, LossScaling, PhaseProfiler
from lightning_lora.cli import main
from lightning_lora.errors import UserError
from tests import judge, runs, tiny

WIDER = {"seed": 3, "hidden_size": 96, "num_hidden_layers": 4, "num_attention_heads": 6}


def inner_states(model, ids):
    """The logits, each block's output and each block's attention, from stock transformers."""
    outputs = []
    blocks = [m for m in model.modules() if type(m).__name__.endswith(("DecoderLayer", "Block"))]
    hooks = [b.register_forward_hook(lambda _, __, y: outputs.append(y[0] if type(y) is tuple else y)) for b in blocks]
    result = model(input_ids=ids[None], use_cache=False, output_attentions=True)
    for hook in hooks:
        hook.remove()
    return result.logits[0], [states[0] for states in outputs], [weights[0].mean(0) for weights in result.attentions]


def plain_terms(student, teacher, rows, heat, projection=None, pairs=()):
    teacher.set_attn_implementation("eager")
    terms = dict.fromkeys(["cross_entropy", "kl", "hidden", "attention"], 0)
    for ids, labels in rows:
        at = (labels[1:] != -100).nonzero()[:, 0]
        with torch.no_grad():
            shown, shown_states, shown_weights = inner_states(teacher, ids)
        logits, states, weights = inner_states(student, ids)
        terms["cross_entropy"] += F.cross_entropy(logits[at], labels[at + 1], reduction="sum")
        q, p = (x[at, : min(logits.shape[1], shown.shape[1])].double() / heat for x in (logits, shown))
        terms["kl"] += F.kl_div(q.log_softmax(-1), p.softmax(-1), reduction="sum")
        for s, t in pairs:
            ours, theirs = (
                x[at] / x[at].square().mean(-1, keepdim=True).add(1e-6).sqrt() for x in (states[s], shown_states[t])
            )
            terms["hidden"] += F.mse_loss(ours @ projection.T, theirs) * len(at) / len(pairs)
            terms["attention"] += F.mse_loss(weights[s][at], shown_weights[t][at], reduction="sum") / len(pairs)
    count = sum(int((labels[1:] != -100).sum()) for _, labels in rows)
    return {name: total / count for name, total in terms.items()}


def check(module, base, teacher, rows, weight=0.7, heat=1.0, pairs=()):
    judge.stir(module.model)
    twin = judge.peft_twin(base, module.model)
    projection = module.projection.detach().clone().requires_grad_() if pairs else None
    terms = plain_terms(twin, teacher, rows, heat, projection, pairs)
    loss = weight * heat**2 * terms["kl"] + (1 - weight) * terms["cross_entropy"]
    loss = loss + 2 * terms["hidden"] + 30 * terms["attention"]
    loss.backward()

    watch, batch = runs.Watch(), runs.loader(tiny.padded(rows))
    trainer = runs.trainer(watch, LossScaling(64))
    (found,) = trainer.validate(module, batch, verbose=False)
    assert found["val/loss"] == pytest.approx(terms["cross_entropy"].item(), rel=1e-5)
    assert found["val/kl"] == pytest.approx(terms["kl"].item(), rel=1e-3)
    trainer.fit(module, batch)
    for name, expected in (terms | {"loss": loss}).items():
        if torch.is_tensor(expected):
            assert watch.series(f"train/{name}") == [pytest.approx(expected.item(), rel=1e-3 if name == "kl" else 1e-4)]
    judge.assert_same(watch.gradients[0], judge.gradients(twin))
    if pairs:
        judge.assert_same({"projection": module.projection.grad}, {"projection": projection.grad})


@pytest.mark.parametrize(
    ("student", "teacher", "changes"),
    [
        ("llama", "llama", WIDER),
        ("gemma2", "cohere", {"seed": 3}),
        ("cohere", "gemma2", {"seed": 3}),
        ("llama", "qwen2", {"vocab_size": 320}),
        ("llama", "qwen2", {"vocab_size": 264}),
        ("gpt2", "bloom", {}),
        ("bloom", "phi3_longrope", {}),
    ],
)
def test_loss_and_gradients_equal_plain_torch(student, teacher, changes, monkeypatch):
    monkeypatch.setattr(chunked, "chunk_positions", lambda *_: 7)
    module = LoRAModule(tiny.model(student), teacher=tiny.model(teacher, **changes), micro_batch_tokens=70)
    check(module, tiny.model(student), tiny.model(teacher, **changes), tiny.rows(prefix=6))


@pytest.mark.parametrize(("weight", "heat"), [(0, 1), (1, 0.5), (0.7, 4)])
def test_the_weight_and_the_temperature(weight, heat):
    module = LoRAModule(tiny.model(), teacher=tiny.model(seed=3), distill_weight=weight, temperature=heat)
    check(module, tiny.model(), tiny.model(seed=3), tiny.rows(), weight, heat)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("student", "teacher"), [("llama", "mistral"), ("gemma2", "llama")])
def test_matching_hidden_states_and_attention_equals_plain_torch(student, teacher, checkpointing):
    options = {"hidden_weight": 2, "attention_weight": 30, "activation_checkpointing": checkpointing}
    module = LoRAModule(tiny.model(student), teacher=tiny.model(teacher, **WIDER), **options)
    check(module, tiny.model(student), tiny.model(teacher, **WIDER), tiny.rows(prefix=12), pairs=[(0, 1), (1, 3)])


def test_an_unquantized_base_teaches_its_own_nf4_student(base_folder):
    module = LoRAModule(base_folder, teacher=base_folder, quantize="nf4", dtype="float32")
    check(module, judge.round_to_nf4(tiny.model()), tiny.model(), tiny.rows())


def test_a_teacher_in_nf4(base_folder):
    module = LoRAModule(tiny.model(seed=3), teacher=SafeTensorsTeacher(base_folder, quantize="nf4"))
    check(module, tiny.model(seed=3), judge.round_to_nf4(tiny.model()), tiny.rows())


@pytest.mark.parametrize(
    ("depths", "pairs"),
    [((2, 2), [(0, 0), (1, 1)]), ((3, 6), [(0, 1), (1, 3), (2, 5)]), ((5, 2), [(2, 0), (4, 1)])],
)
def test_layers_are_paired_evenly(depths, pairs):
    assert pair_layers(*depths) == pairs


def test_neither_model_makes_its_full_logits():
    student, teacher, seen = tiny.model(), tiny.model(seed=3), []
    module = LoRAModule(student, teacher=teacher)
    module.training_step(tiny.padded(tiny.rows()))
    for model in (student, teacher):
        model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits.shape[1]))
    module.training_step(tiny.padded(tiny.rows()))
    assert seen == [1, 1]


def test_a_teacher_with_another_tokenizer_is_refused_before_loading(base_folder, tmp_path):
    tiny.model().config.save_pretrained(tmp_path)  # and no weights
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(tmp_path)
    assert LoRAModule(base_folder, teacher=tmp_path).summary()["rank"] == 16
    tokenizer.add_tokens(["word"])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"another tokenizer.*261.*'word'"):
        LoRAModule(base_folder, teacher=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distill_weight": 1.5}, "at most 1"),
        ({"temperature": 0}, "temperature"),
        ({"teacher": None, "hidden_weight": 1}, "need a teacher"),
        ({"teacher": "./nowhere"}, "There is no folder"),
        ({"teacher": tiny.model("bloom"), "attention_weight": 1}, "cannot be used with this teacher"),
        ({"teacher": tiny.model(vocab_size=100, eos_token_id=0)}, "the teacher has 100 tokens"),
        ({"teacher": tiny.model(max_position_embeddings=20)}, "takes at most 20"),
    ],
)
def test_what_cannot_be_distilled_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        LoRAModule(tiny.model(), **{"teacher": tiny.model()} | options).training_step(tiny.padded(tiny.rows()))


def test_a_model_cannot_be_its_own_teacher():
    model = tiny.model()
    with pytest.raises(UserError, match="very model"):
        LoRAModule(model, teacher=model)


def test_a_run_resumes_bit_for_bit_and_only_the_projection_is_added_to_its_checkpoint(
    base_folder, chats_file, tmp_path
):
    teacher = tiny.save_base(tmp_path / "teacher", **WIDER)
    settings = {"teacher": teacher, "hidden_weight": 1.0, "attention_weight": 1.0, "dropout": 0.1, "dtype": "float32"}

    def fit(*callbacks, ckpt_path=None, **changes):
        torch.manual_seed(0)
        module = LoRAModule(base_folder, **settings | changes)
        count = module.num_trainable_parameters
        trainer = runs.trainer(*callbacks, max_steps=4, accumulate_grad_batches=2)
        trainer.fit(module, InstructionDataModule(chats_file, batch_size=2), ckpt_path=ckpt_path)
        assert count == sum(p.numel() for p in trainer.optimizers[0].param_groups[0]["params"])
        return copy.deepcopy(module.state_dict())

    profiler = PhaseProfiler(report_interval=0)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    unbroken, saved = fit(saver, profiler, AdapterExport(tmp_path / "adapter")), tmp_path / "step=2.ckpt"
    judge.assert_identical(fit(ckpt_path=saved), unbroken)
    assert profiler.report()["phases"]["teacher"]["total_seconds"] > 0

    stored = torch.load(saved, weights_only=True)["state_dict"]
    assert [key for key in stored if ".lora_" not in key] == ["projection"]
    assert not torch.equal(stored["projection"], unbroken["projection"])
    assert len(load_file(tmp_path / "adapter/adapter_model.safetensors")) == len(stored) - 1
    judge.assert_identical(LoRAModule.load_from_checkpoint(saved).state_dict(), stored)
    alone = LoRAModule.load_from_checkpoint(saved, teacher=None, hidden_weight=0, attention_weight=0)
    assert alone.state_dict().keys() == stored.keys() - {"projection"}

    with pytest.raises(UserError, match=r"temperature was 1\.0 and is now 2"):
        fit(ckpt_path=saved, temperature=2)
    warm = fit(ModelCheckpoint(tmp_path / "warm", "{step}", every_n_train_steps=2, save_top_k=-1), temperature=4)
    judge.assert_identical(fit(ckpt_path=tmp_path / "warm/step=2.ckpt"), warm)
    with pytest.raises(UserError, match="teacher was"):
        fit(ckpt_path=saved, teacher=tiny.save_base(tmp_path / "other", **WIDER | {"seed": 4}))


def test_the_command_line_distils(base_folder, chats_file, tmp_path, capsys):
    teacher, out = tiny.save_base(tmp_path / "teacher", seed=3), tmp_path / "run"
    flags = f"--model.base {base_folder} --model.teacher {teacher} --data.train {chats_file} --model.lr 0.003"
    divergences = []
    main(["fit", *flags.split(), "--trainer.max_epochs", "1", "--out", str(out)])
    assert {"train/kl", "train/cross_entropy", "val/kl"} <= set(
        (out / "metrics.csv").read_text().split("\n")[0].split(",")
    )
    for adapter in ([], ["--model.adapter", str(out / "adapter")]):
        capsys.readouterr()
        main(["validate", *flags.split(), *adapter, "--json"])
        divergences.append(json.loads(capsys.readouterr().out)["val/kl"])
    assert divergences[1] < divergences[0]
