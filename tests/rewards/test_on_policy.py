"""On-policy distillation against plain torch."""

import shutil

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora._models.base import Base
from lightning_lora._objectives.online import sampling
from lightning_lora.callbacks import AdapterExport
from lightning_lora.errors import UserError
from tests import judge, runs, tiny
from tests.rewards import common


def reverse_kl(student, teacher, prompt, answer, temperature=1.0):
    ids = torch.tensor([[*prompt, *answer.tokens[:-1]]])
    log_q, log_p = ((one(ids).logits[0, len(prompt) - 1 :] / temperature).log_softmax(-1) for one in (student, teacher))
    return (log_q.exp() * (log_q - log_p.detach())).sum(-1)


@pytest.mark.parametrize("teacher_seed", [0, 1], ids=["the base", "another model"])
def test_the_gradient_is_that_of_the_reverse_kl_on_the_students_samples(teacher_seed, base, tmp_path, monkeypatch):
    teacher = common.save_base(tmp_path, teacher_seed) if teacher_seed else base
    samples, loads, start = [], [], LoRAModule(base)
    complete, load = sampling.complete, Base.load

    def noting(model, prompter, prompts, *others, **options):
        answers = complete(model, prompter, prompts, *others, **options)
        samples.extend(zip(prompts, answers, strict=True))
        return answers

    assert start.model is not None
    monkeypatch.setattr(sampling, "complete", noting)
    monkeypatch.setattr(Base, "load", lambda *given, **named: loads.append(1) or load(*given, **named))
    keep = LambdaCallback(on_train_start=lambda _, module: start.load_state_dict(module.state_dict()))
    settings = {"objective": "sft", "teacher": teacher, "on_policy": True, "temperature": 0.8, "sanity_check": False}
    _, watch = common.fit(base, common.prompts(3), keep, **settings, micro_batch_tokens=40)
    assert len(samples) == 12 and len(loads) == 1 + teacher_seed

    twin, judging = judge.peft_twin(common.model(), start.model), common.model(teacher_seed)
    loss = torch.cat([reverse_kl(twin, judging, *sample, temperature=0.8) for sample in samples]).mean()
    loss.backward()
    judge.assert_same(watch.gradients[0], judge.gradients(twin))
    assert watch.logged[0]["train/loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_a_new_adapter_has_nothing_to_learn_from_its_base(base):
    with pytest.raises(UserError, match=r"nothing to learn. Give the adapter to repair"):
        runs.trainer().fit(LoRAModule(base, teacher=base, on_policy=True), InstructionDataModule(common.prompts(2)))


def test_a_repair_has_the_starting_adapter_as_the_teacher_of_its_own_task(base, tmp_path, monkeypatch):
    task = tiny.write_chats(tmp_path / "task.jsonl", 4)
    general = common.write(tmp_path / "general.jsonl", [{"prompt": "Why?"}, {"prompt": "How?"}])
    first = LoRAModule(base, lr=0.02)
    runs.trainer(AdapterExport(tmp_path / "first")).fit(first, InstructionDataModule(task, max_rows=2, val_fraction=0))
    samples, complete = [], sampling.complete

    def noting(model, prompter, prompts, *others, **options):
        answers = complete(model, prompter, prompts, *others, **options)
        samples.extend(zip(prompts, answers, strict=True))
        return answers

    def repair(*files, teacher=base, **data):
        settings = {"teacher": teacher, "on_policy": True, "max_new_tokens": 6, "lr": 0}
        module, watch = LoRAModule(adapter=tmp_path / "first", **settings), runs.Watch()
        move = runs.at_train_start(lambda: judge.stir(module.model))
        runs.trainer(watch, move).fit(module, InstructionDataModule(list(files), val_fraction=0, **data))
        return module, watch

    monkeypatch.setattr(sampling, "complete", noting)
    module, watch = repair(task, general)
    twin = judge.peft_twin(common.model(), module.model)
    teachers = {True: judge.peft_twin(common.model(), first.model), False: common.model()}
    terms = [reverse_kl(twin, teachers["Count" in tiny.tokenizer().decode(ids)], ids, one) for ids, one in samples]
    torch.cat(terms).mean().backward()
    assert len(samples) == 6
    judge.assert_same(watch.gradients[0], judge.gradients(twin))
    with pytest.raises(UserError, match="Add a file of general prompts"):
        repair(task)
    with pytest.raises(UserError, match=r"would forget its task. Add the file that it was trained on"):
        repair(general)
    with pytest.raises(UserError, match="cannot tell whether the rows of a validation file"):
        repair(task, general, val=common.write(tmp_path / "val.jsonl", [{"prompt": "When?"}]))
    for copy in (shutil.copytree(base, tmp_path / "copy"), common.model()):
        with pytest.raises(UserError, match="The teacher is a copy of the base"):
            repair(task, general, teacher=copy)


def test_a_repair_does_not_ask_general_questions_under_the_tasks_system_prompt(base, tmp_path):
    task = tiny.write_chats(tmp_path / "task.jsonl", 2)
    general = common.write(tmp_path / "general.jsonl", [{"prompt": "Why?"}])
    data = InstructionDataModule(task, system="Classify.", val_fraction=0)
    runs.trainer(AdapterExport(tmp_path / "first")).fit(LoRAModule(base, lr=0.02), data)

    def repair(entry):
        module = LoRAModule(adapter=tmp_path / "first", teacher=base, on_policy=True, max_new_tokens=2)
        trainer = runs.trainer()
        trainer.fit(module, InstructionDataModule([task, entry], val_fraction=0))
        return trainer.global_step

    with pytest.raises(UserError, match=r"general.jsonl would have the task's system prompt"):
        repair(general)
    assert repair({"path": general, "system": ""}) == 1
