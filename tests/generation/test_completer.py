"""A model in this process and llama.cpp's server give the same kind of completion."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from lightning_lora import commands
from lightning_lora._export.gguf.locate import locate
from lightning_lora._export.saved import SavedModel
from lightning_lora._generation.request import Sampling
from lightning_lora._inference.model import InferenceModel, Loading
from lightning_lora._inference.served import ServedCompleter
from tests.gguf_export import models

NEEDS_SERVER = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")


@pytest.mark.parametrize("where", ["local", pytest.param("served", marks=[NEEDS_SERVER, pytest.mark.slow])])
def test_tokens_and_log_probabilities_are_those_of_stock_transformers(where, tmp_path):
    base = models.train(tmp_path).with_name("base")
    saved = SavedModel(base, None, None, False)
    model = InferenceModel(saved, Loading(dtype="float32", device="cpu"), compare=False)
    completer = model.tuned
    if where == "served":
        file = commands.export(base, tmp_path / "gguf", format="gguf", quantize="f32")["file"]
        completer = ServedCompleter(locate(file, base, None), saved, model, "cpu")
    stock = AutoModelForCausalLM.from_pretrained(base)
    prompts = [list(range(first, first + 3 + first % 4)) for first in range(40, 80)]
    next_tokens = [int(stock(input_ids=torch.tensor([prompt])).logits[0, -1].argmax()) for prompt in prompts]
    # llama-server refuses an answer that is half a character.
    prompts = [one for one, token in zip(prompts, next_tokens, strict=True) if model.prompter.decode([token]).isalnum()]
    assert len(prompts) > 1
    for prompt, found in zip(prompts, completer.complete(prompts, Sampling(1), with_log_probs=True), strict=True):
        best = stock(input_ids=torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max(0)
        assert (list(found.tokens), found.finished) == ([int(best.indices)], False)
        assert found.log_probs == pytest.approx([best.values.item()], abs=0.02)
