import json

import pytest
from torch.optim import optimizer

from benchmarks.grpo import __main__ as benchmark
from benchmarks.grpo import contender


@pytest.mark.bench
def test_both_tools_take_the_same_steps(base_folder, tmp_path, monkeypatch, capsys):
    jobs = []

    def in_this_process(job, _):
        handles = []
        register = optimizer.register_optimizer_step_post_hook
        monkeypatch.setattr(contender, "register_optimizer_step_post_hook", lambda hook: handles.append(register(hook)))
        contender.run(job)
        handles.pop().remove()
        with open(job.result_file, "rb") as file:
            jobs.append(contender.Measurement(**json.load(file)))
        return jobs[-1]

    monkeypatch.setattr(benchmark, "measure", in_this_process)
    data = tmp_path / "questions.jsonl"
    data.write_text("".join(json.dumps({"question": f"What is {number}?"}) + "\n" for number in range(3)))
    benchmark.main(f"{data} --model {base_folder} --prompts 1 --new-tokens 2 --steps 2 --rounds 1".split())
    assert [len(job.step_seconds) for job in jobs] == [2, 2] and all(15 <= job.answer_tokens <= 16 for job in jobs)
    assert "times the speed" in capsys.readouterr().out
