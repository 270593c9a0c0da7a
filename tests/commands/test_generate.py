import json
import shutil

import peft
import pytest
import torch

from lightning_lora import InstructionDataModule, LoRAModule
from lightning_lora.callbacks import AdapterExport
from lightning_lora.commands import generate, merge
from lightning_lora.errors import UserError
from tests import judge, runs, tiny
from tests.exports import CAPITALS, by_peft, load, stock_answer, trained

HELLO = [{"role": "user", "content": "Hello"}]


def learned():
    return trained(steps=60, chat_template="plain")


def answers(*args, **options):
    return [row["answer"] for row in generate(*args, **{"max_new_tokens": 12} | options)]


def test_every_way_to_ask_uses_the_trained_template_and_stops_where_it_learned_to(tmp_path):
    run, expected = learned(), list(CAPITALS.values())
    merge(run.adapter, tmp_path)
    for source in (run.adapter, tmp_path):
        rows = generate(source, prompts=list(CAPITALS))
        assert rows == [{"prompt": prompt, "answer": text, "finished": True} for prompt, text in CAPITALS.items()]
    for module in (run.module, LoRAModule(run.base, adapter=run.adapter)):
        assert [module.generate(prompt) for prompt in CAPITALS] == expected


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_greedy_answers_are_pefts_and_compare_gives_the_bases(quantize):
    run = trained(quantize=quantize) if quantize else trained()
    base = judge.round_to_nf4(tiny.model()) if quantize else tiny.model()
    plain = stock_answer(base, tiny.tokenizer(), HELLO, 12)
    tuned = stock_answer(peft.PeftModel.from_pretrained(base, run.adapter), tiny.tokenizer(), HELLO, 12)
    (row,) = generate(run.adapter, "Hello", compare=True, max_new_tokens=12)
    assert (row["answer"], row["base_answer"]) == (tuned, plain) and tuned != plain
    assert run.module.generate(HELLO, max_new_tokens=12) == tuned


def test_a_merged_model_is_compared_with_its_base(tmp_path):
    merge(trained().adapter, tmp_path)
    (row,) = generate(tmp_path, "Hello", compare=True, max_new_tokens=12)
    assert row["base_answer"] == stock_answer(tiny.model(), tiny.tokenizer(), HELLO, 12) != row["answer"]


@pytest.mark.parametrize("options", [{"temperature": 0.7}, {"top_k": 5}, {"top_p": 0.3}], ids=str)
def test_a_seed_repeats_a_sample_and_leaves_the_random_state(options, base_folder):
    module = LoRAModule(base_folder, dtype="float32")
    module.model  # noqa: B018
    state = torch.get_rng_state()
    expected = module.generate("Hello", seed=3, max_new_tokens=12, **options)
    assert torch.equal(state, torch.get_rng_state()) and module.model.training
    assert answers(base_folder, "Hello", seed=3, dtype="float32", **options) == [expected]
    assert answers(base_folder, "Hello", seed=4, dtype="float32", **options) != [expected]


def test_a_batch_gives_each_prompt_its_own_answer():
    prompts = ["Hi", "A much longer prompt than its neighbours", "Three"]
    assert answers(trained().adapter, prompts=prompts) == answers(trained().adapter, prompts=prompts, batch_size=1)


@pytest.mark.parametrize("dora", [False, True])
def test_many_prompts_get_pefts_answers_in_order_and_the_bases_with_compare(dora, base_folder, tmp_path):
    stored = (base_folder / "model.safetensors").read_bytes()
    tuned, plain = by_peft(tmp_path, base_folder, use_dora=dora, target_modules="all-linear"), load(base_folder)
    system = {"role": "system", "content": "One long system prompt, which all rows share."}
    chats = [[system, {"role": "user", "content": "?" * (1 + index * 7 % 10)}] for index in range(10)]
    expected = [tuple(stock_answer(model, tiny.tokenizer(), chat, 4) for model in (tuned, plain)) for chat in chats]
    assert answers(tmp_path, prompts=chats, batch_size=3, max_new_tokens=4) == [one for one, _ in expected]
    rows = []
    generate(tmp_path, prompts=chats, compare=True, batch_size=1, max_new_tokens=4, on_row=lambda r, _: rows.append(r))
    assert [(row["answer"], row["base_answer"]) for row in rows] == expected
    assert (base_folder / "model.safetensors").read_bytes() == stored


def test_streamed_pieces_are_whole_characters():
    pieces = []
    generate(learned().adapter, "Japan?", on_text=pieces.append)
    assert pieces == ["東", "京"]


def test_the_templates_arguments_and_date_are_those_of_training(base_folder, chats_file, tmp_path, monkeypatch):
    template = "{{ mood }} {{ strftime_now('%Y') }}" + tiny.tokenizer().chat_template
    data = InstructionDataModule(chats_file, chat_template=template, chat_template_kwargs={"mood": "glad"})
    runs.trainer(AdapterExport(tmp_path), max_steps=1).fit(module := LoRAModule(base_folder), data)
    record = json.loads((tmp_path / "lightning_lora.json").read_text())
    year, record["prompt"]["template_date"] = record["prompt"]["template_date"][:4], "1999-01-01"
    (tmp_path / "lightning_lora.json").write_text(json.dumps(record))
    seen = []

    def spy(_, input_ids, **options):
        seen.append(tiny.tokenizer().decode(input_ids[0]))
        return input_ids

    monkeypatch.setattr(type(module.model), "generate", spy)
    module.generate("Hi")
    generate(tmp_path, "Hi", system="Be brief.")
    generate(tmp_path, "Hi", raw=True)
    assert seen == [
        f"glad {year}<|user|>Hi<|end|><|assistant|>",
        "glad 1999<|system|>Be brief.<|end|><|user|>Hi<|end|><|assistant|>",
        "Hi",
    ]


def test_a_file_of_prompts_becomes_jsonl(tmp_path):
    (file := tmp_path / "prompts.csv").write_text("id,question,answer\n7,France?,Paris\n8,Japan?,\n")
    generate(learned().adapter, prompts=file, out=tmp_path / "answers.jsonl")
    assert [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()] == [
        {"prompt": "France?", "answer": "Paris", "finished": True, "id": "7", "reference": "Paris"},
        {"prompt": "Japan?", "answer": "東京", "finished": True, "id": "8"},
    ]


def test_mistakes_are_named_before_any_weights_load(tmp_path, chats_file):
    bare = shutil.copytree(trained().base, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    mute = shutil.copytree(bare, tmp_path / "mute", ignore=shutil.ignore_patterns("tokenizer*"))
    for options, message in [
        ({"prompt": " "}, "The prompt is empty"),
        ({"prompts": ["Hi", "x" * 3000]}, r"prompts\[1\]: The prompt has 3,003 tokens"),
        ({"prompt": "Hi", "temperature": -1}, "temperature must be"),
        ({"prompt": "Hi", "top_p": 1.5}, "top_p must be"),
        ({"prompt": "Hi", "max_new_tokens": 0}, "max_new_tokens must be"),
        ({"prompt": "Hi", "device": "cuda:99"}, "cannot be used here"),
        ({"prompt": "Hi", "compare": True}, "does not name its base"),
        ({"prompt": "Hi", "raw": True, "system": "x"}, "Raw text has no turns"),
        ({"prompt": "Hi", "model": mute}, "has no tokenizer"),
        ({"prompt": "Hi", "model": tmp_path}, "neither an adapter nor a model"),
        ({"prompts": chats_file, "out": chats_file}, "would replace the prompts"),
        ({}, "either one prompt"),
    ]:
        with pytest.raises(UserError, match=message):
            generate(**{"model": bare} | options)
    with pytest.raises(UserError, match="Unknown option 'temprature'"):
        trained().module.generate("Hi", temprature=1)
