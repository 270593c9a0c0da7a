"""A run that was trained with tools is served where tools work."""

import pytest

from lightning_lora import commands
from tests.data.samples import TOOLS, call, turns
from tests.gguf_export import models

pytestmark = [pytest.mark.slow, models.needs_llama_cpp]


@pytest.mark.parametrize("template", [None, "chatml"])
def test_it_gets_no_modelfile_and_verify_sends_a_request_with_tools(template, tmp_path):
    rows = [{"messages": [*turns("High water?"), call({"port": "Leith"})], "tools": TOOLS}]
    adapter = models.train(tmp_path, tokens=models.tokenizer("qwen2_5"), rows=rows, data={"chat_template": template})
    result = commands.export(adapter, tmp_path / "out", format="gguf", quantize="f32")
    assert result["modelfile"] is None and not any("ollama" in command for command in result["serve"])
    [check] = [check for check in commands.verify(tmp_path / "out")["checks"] if check["name"] == "tools"]
    assert check["passed"], check
