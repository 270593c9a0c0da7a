"""GRPO's gradient against TRL's, what it computes, and what it keeps."""

import signal

import datasets
import pytest
import torch
import transformers
import trl
from lightning.pytorch.callbacks import LambdaCallback

from lightning_lora import LoRAModule
from lightning_lora._forward.runner import Runner
from lightning_lora.callbacks import GracefulCheckpoint
from lightning_lora.errors import RewardError, UserError
from tests import judge, runs, tiny
from tests.rewards import common
from tests.rewards.common import Recorder, fit, prompts, sometimes, spread


def trl_gradient(ours, rows, samples, folder, **settings):
    """Of GRPOTrainer's first step, where it is handed our samples. `ours` is moved before the step, as in a run."""
    tokenizer, found = tiny.tokenizer(), {}

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            left = {prompt: list(answers) for prompt, answers in samples.items()}
            return [left[tokenizer.decode(ids, skip_special_tokens=True)].pop(0) for ids in prompt_ids], None, None

    class Step(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            for name, parameter in judge.adapter_parameters(model).items():
                if ".ref." not in name:
                    parameter.data.copy_(ours[f"model.{name}"])

        def on_pre_optimizer_step(self, *_, model, **__):
            named = judge.adapter_parameters(model).items()
            found.update({name: parameter.grad.clone() for name, parameter in named if ".ref." not in name})

    start = LoRAModule(common.model())
    judge.stir(start.model)
    config = trl.GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        num_generations=4,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=len(rows) // 2,
        max_steps=1,
        max_grad_norm=0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    twin = judge.peft_twin(common.model(), start.model)
    for name, parameter in judge.adapter_parameters(twin).items():
        parameter.data.copy_(ours["start"][f"model.{name}"])
    data = datasets.Dataset.from_list(rows)
    Replaying(twin, [spread, sometimes], config, data, processing_class=tokenizer, callbacks=[Step()]).train()
    return found


def first_step(base, rows, **arguments):
    """Its gradient and samples, and the weights that it had, which have moved away from those at the start."""
    recorder, weights = Recorder(), {}

    def move(_, module):
        weights["start"] = runs.weights(module)
        judge.stir(module.model, seed=2)
        weights.update(runs.weights(module))

    moving = LambdaCallback(on_train_start=move)
    _, watch = fit(base, rows, moving, rewards=[spread, sometimes, recorder], **arguments)
    return watch, recorder.samples, weights


@pytest.mark.parametrize("settings", [{}, {"beta": 0.5, "temperature": 0.7}], ids=["defaults", "beta and temperature"])
def test_the_gradient_is_trls_whatever_the_passes_and_the_accumulation(settings, base, tmp_path):
    rows = prompts(6)
    watch, samples, weights = first_step(base, rows, **settings)
    endings = {ids[-1] == common.STOP for answers in samples.values() for ids in answers}
    assert endings == {True, False} and 1 / 3 <= watch.logged[0]["train/equal_groups"] + 1e-6 < 1
    expected = trl_gradient(weights, rows, samples, tmp_path, **settings)
    judge.assert_same(watch.gradients[0], expected)

    split = {"batch_size": 1, "trainer": {"accumulate_grad_batches": 6}, "micro_batch_tokens": 24}
    other, same_samples, _ = first_step(base, rows, **settings, **split)
    assert same_samples == samples
    judge.assert_same(other.gradients[0], expected)
    assert other.logged[0]["train/reward"] == pytest.approx(watch.logged[0]["train/reward"])


def test_a_prompt_is_computed_once_and_an_equal_group_never(base, monkeypatch):
    passes, recorder = [], Recorder()
    states = Runner._packed_states

    def noting(self, model, packing, *others):
        passes.append(packing)
        return states(self, model, packing, *others)

    start = runs.at_train_start(lambda: monkeypatch.setattr(Runner, "_packed_states", noting))
    _, watch = fit(base, prompts(3), start, rewards=[spread, recorder])
    computed = tiny.tokenizer().decode([token for packing in passes for token in packing.ids.tolist()])
    assert [computed.count(text) for text in ("0.", "1. Go.", "2. Go. Go.")] == [0, 1, 1]
    lengths = [len(ids) for answers in recorder.samples.values() for ids in answers]
    assert watch.logged[0]["train/length"] == pytest.approx(sum(lengths) / 12)


def test_samples_come_from_the_current_adapter_and_not_from_the_generation_config(tmp_path):
    """At a low temperature they are the greedy answers of stock PEFT, on the weights of the step before."""
    model, recorder, before = tiny.model(), Recorder(), {}
    model.generation_config.update(do_sample=True, repetition_penalty=0.02, no_repeat_ngram_size=1)
    module = LoRAModule(
        model, tokenizer=tiny.tokenizer(), quantize="nf4", rewards=recorder, **common.SETTINGS, temperature=0.001
    )
    ids = tiny.tokenizer().encode("<|user|>Count<|end|><|assistant|>")
    batch = {"input_ids": torch.tensor([ids]), "prompt": [[{"role": "user", "content": "Count"}]]}
    for seed in (1, 2):
        judge.stir(module.model, seed)
        module.training_step(batch)
        twin = judge.peft_twin(judge.round_to_nf4(tiny.model()), module.model)
        before[seed] = twin.generate(torch.tensor([ids]), max_new_tokens=6)[0, len(ids) :].tolist()
        assert recorder.samples["Count"] == [before[seed]] * 4
    assert before[1] != before[2]


def test_a_resume_is_exact_after_a_signal_or_a_failed_reward_and_checkpoints_do_not_grow(base, tmp_path):
    is_broken = []

    def score(completion_ids, weight_, trainer_state):
        if is_broken and trainer_state.global_step == 3 and weight_[0] == 1:  # in the step's second batch
            raise KeyError("broken")
        return spread(completion_ids, weight_)

    def run(*callbacks, **options):
        trainer = {"max_steps": 4, "accumulate_grad_batches": 2}
        return fit(base, prompts(8), *callbacks, batch_size=1, trainer=trainer, rewards=score, beta=0.1, **options)

    unbroken, _ = run()
    stop = LambdaCallback(on_train_batch_start=lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        run(GracefulCheckpoint(tmp_path), stop)
    saved = tmp_path / "last.ckpt"
    size = saved.stat().st_size
    is_broken.append(True)
    with pytest.raises(RewardError, match=r"score failed on the answer .* to train\[7\]: KeyError"):
        run(GracefulCheckpoint(tmp_path), ckpt_path=saved)
    assert torch.load(saved)["global_step"] == 3 and saved.stat().st_size == pytest.approx(size, abs=512)
    is_broken.clear()
    resumed, _ = run(ckpt_path=saved)
    judge.assert_identical(runs.weights(resumed), runs.weights(unbroken))
    with pytest.raises(UserError, match="num_generations was 4 and is now 2"):
        run(ckpt_path=saved, num_generations=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rewards": "final_numbr"}, "Unknown reward 'final_numbr'"),
        ({"rewards": torch.nn.Linear(1, 1)}, "To use a reward model, call it in a function"),
        ({"num_generations": 1}, "num_generations must be a whole number at least 2"),
        ({"temperature": 0}, "temperature must be"),
        ({"objective": "sft", "rewards": "stopped"}, "rewards is for grpo"),
        ({"on_policy": True}, "not for grpo"),
        ({"objective": "sft", "on_policy": True}, "on_policy needs teacher"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(arguments, message, base):
    with pytest.raises(UserError, match=message):
        LoRAModule(base, **common.SETTINGS | arguments)
