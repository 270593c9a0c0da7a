"""The Modelfile, judged by Ollama."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import closing, suppress

import pytest

from lightning_lora import commands
from lightning_lora._chat.conversation import Conversation
from lightning_lora._chat.prompter import Prompter
from lightning_lora._export.saved import SavedModel
from tests import exports, tiny
from tests.gguf_export import models
from tests.gguf_export.models import train

pytestmark = pytest.mark.slow

CHAT = [
    {"role": role, "content": f"Turn {n} {{{{ .X }}}}."} for n, role in enumerate(["user", "assistant"] * 2 + ["user"])
]


class Ollama:
    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        own = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{self.port}", "OLLAMA_NO_CLOUD": "1"}
        self.environment = {"PATH": os.environ["PATH"]} | own

    def create(self, adapter, out):
        modelfile = commands.export(adapter, out, format="gguf", quantize="f32")["modelfile"]
        subprocess.run(
            ["ollama", "create", "m", "-f", modelfile], env=self.environment, check=True, capture_output=True
        )

    def post(self, path, **body):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", path, json.dumps({"model": "m", "stream": False} | body))
            reply = json.loads(connection.getresponse().read())
        assert path == "/api/show" or "error" not in reply, reply
        return reply


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("Ollama is not on the PATH")
    served = Ollama(tmp_path_factory.mktemp("ollama"))
    with subprocess.Popen(["ollama", "serve"], env=served.environment, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    served.post("/api/show")
                    break
                time.sleep(0.05)
            yield served
        finally:
            process.terminate()


@pytest.mark.parametrize(
    ("name", "config", "kind", "system"),
    [
        ("llama", {}, "llama3", 'Say "hello" {{ .Prompt }}\nand stop.'),
        ("mistral", {"sliding_window": None}, "mistral", 'Tabs\t, \u00a0 and """\nquotes"'),
        ("qwen3", {}, "qwen2_5", None),
        ("gemma3_vision", {"layer_types": ["sliding_attention"] * 2, "sliding_window": 512}, "gemma3", "Be brief."),
    ],
)
def test_ollama_gets_the_prompts_of_training(name, config, kind, system, ollama, tmp_path):
    adapter = train(tmp_path, name, config, models.tokenizer(kind), {"system": system})
    ollama.create(adapter, tmp_path / "out")
    saved = SavedModel(adapter, None, None, False)
    prompter = Prompter(saved.tokenizer, saved.record.prompt)
    for messages in (CHAT[:1], CHAT, [{"role": "system", "content": "Another."}, *CHAT[:3]]):
        expected = prompter.encode(Conversation(messages))
        text = ollama.post("/api/chat", messages=messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert saved.tokenizer.encode(text) == expected
        assert ollama.post("/api/chat", messages=messages, options={"num_predict": 1})["prompt_eval_count"] == len(
            expected
        )


def test_ollama_gives_the_trained_answers_and_stops(ollama, tmp_path):
    ollama.create(exports.trained(steps=60).adapter, tmp_path / "out")
    for question, answer in exports.CAPITALS.items():
        reply = ollama.post("/api/chat", messages=[{"role": "user", "content": question}])
        assert (reply["message"]["content"], reply["done_reason"]) == (answer, "stop")


def test_a_template_that_ollama_cannot_follow_gets_no_modelfile(tmp_path, caplog):
    tokens = tiny.tokenizer()
    tokens.chat_template = tokens.chat_template.replace("{{ m.content }}", "{{ loop.index }}. {{ m.content }}")
    result = commands.export(train(tmp_path, tokens=tokens), tmp_path / "out", format="gguf")
    assert result["modelfile"] is None and len(result["serve"]) == 1 and not (tmp_path / "out" / "Modelfile").exists()
    assert "No Modelfile is written" in caplog.text
