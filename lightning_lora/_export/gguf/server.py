"""A llama-server of our own on loopback, for as long as a block lasts."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import IO

import torch
import urllib3
from torch import Tensor

from lightning_lora._export.gguf import watchdog
from lightning_lora._export.gguf.programs import error_lines, find_server, last_words
from lightning_lora._system.types import Json

# By default its cache and its attention round to 16 bits, which would hide a small fault.
EXACT = ("--device", "none", "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
_HOST = "127.0.0.1"
_STARTS = 4
_CANDIDATES = 256  # the likeliest tokens that it is asked for


class ServerError(OSError):
    """llama-server did not start, went away, or refused a request."""


@contextmanager
def serving(flags: Sequence[str], *, context: int, slots: int = 1) -> Iterator["Server"]:
    """Each of the `slots` holds `context` tokens.

    A server that fails may exit before it has written its log. It is then started again, to learn the cause.
    """
    for _ in range(_STARTS):
        with _started(flags, context, slots) as (process, server):
            while not (is_ready := server.is_ready()) and process.poll() is None:
                time.sleep(0.02)
            if is_ready:
                yield server
                return
            log = server.log()
        if error_lines(log) or process.returncode != 1:
            break
    raise ServerError(f"llama-server cannot load it: {last_words(log)}")


@contextmanager
def _started(flags: Sequence[str], context: int, slots: int) -> Iterator[tuple[subprocess.Popen[bytes], "Server"]]:
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [
        find_server(),
        "--host",
        _HOST,
        "--port",
        str(port),
        "--offline",
        "--jinja",
    ]
    command += ["--ctx-size", str(context * slots), "--parallel", str(slots), "--no-warmup", *flags]
    key = secrets.token_hex()
    # The server drops idle connections, and a request that met such a drop would look like its end.
    headers = {"Authorization": f"Bearer {key}", "Connection": "close"}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}  # its flags
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(  # leaving the block closes its input, and waits
            [sys.executable, "-I", "-S", watchdog.__file__, *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment | {"LLAMA_API_KEY": key},
        ) as process,
        # urllib3 reads no proxy variables, and threads may share its pool.
        urllib3.HTTPConnectionPool(_HOST, port, maxsize=slots, headers=headers, retries=False) as pool,
    ):
        yield process, Server(pool, log)


class Server:
    def __init__(self, pool: urllib3.HTTPConnectionPool, log: IO[bytes]) -> None:
        self._pool = pool
        self._log = log

    def is_ready(self) -> bool:
        try:
            return self._pool.request("GET", "/health").status == HTTPStatus.OK
        except urllib3.exceptions.HTTPError:
            return False

    def log(self) -> bytes:
        self._log.seek(0)
        return self._log.read()

    def tokenize(self, text: str) -> list[int]:
        """As it does a prompt: with any BOS that the file asks for."""
        return self._post("/tokenize", {"content": text, "add_special": True, "parse_special": True})["tokens"]

    def render(self, messages: list[Json], arguments: Json | None = None) -> str:
        return self._post("/apply-template", {"messages": messages, "chat_template_kwargs": arguments or {}})["prompt"]

    def render_with_tools(self, messages: list[Json], tools: list[Json]) -> str:
        return self._post("/apply-template", {"messages": messages, "tools": tools})["prompt"]

    def chat(self, messages: list[Json], tools: list[Json]) -> None:
        """Raises ServerError if it cannot serve tools with this template. The answer is made to be one letter."""
        letter = [[self.tokenize("a")[-1], 1e4]]
        self._post(
            "/v1/chat/completions", {"messages": messages, "tools": tools, "max_tokens": 1, "logit_bias": letter}
        )

    def complete(self, ids: Sequence[int], tokens: int, **options: object) -> Json:
        """Greedily. The answer has `tokens`, and a `stop_type` that is "eos" after a stop token."""
        request = {"prompt": ids, "n_predict": tokens, "temperature": 0, "repeat_penalty": 1, "return_tokens": True}
        return self._post("/completion", request | options)

    def stops_at(self, token: int, after: Sequence[int]) -> bool:
        return self.complete(after, 2, logit_bias=[[token, 1e4]])["stop_type"] == "eos"

    def log_probs(self, ids: Sequence[int], choices: Sequence[Sequence[int]], plain_token: int) -> Tensor:
        """Of the `choices` after each of the `ids`. One too unlikely to be listed gets the lowest listed value.

        It is made to answer with a `plain_token`, because it lists nothing for half a UTF-8 character.
        """
        found = []
        for length, wanted in enumerate(choices, 1):
            answer = self.complete(ids[:length], 1, n_probs=_CANDIDATES, logit_bias=[[plain_token, 1e4]])
            listed = (answer.get("completion_probabilities") or [{"top_logprobs": []}])[0]["top_logprobs"]
            values = {entry["id"]: entry["logprob"] for entry in listed if entry["logprob"] is not None}
            lowest = min(values.values(), default=torch.nan)
            found.append([values.get(token, lowest) for token in wanted])
        return torch.tensor(found)

    def _post(self, path: str, body: Json) -> Json:
        try:
            response = self._pool.request("POST", path, json=body)
        except urllib3.exceptions.HTTPError as error:
            raise ServerError(f"llama-server has stopped: {last_words(self.log())}") from error
        if response.status != HTTPStatus.OK:
            reason = " ".join(response.data.decode(errors="replace").split())
            raise ServerError(f"llama-server refuses {path}: {reason[:300]}")
        return json.loads(response.data.decode(errors="replace"))  # an answer may end in half a character
