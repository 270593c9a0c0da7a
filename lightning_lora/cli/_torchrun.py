"""Letting the ranks find each other again after torchrun has restarted them."""

import os
import socket
import time
import uuid
from datetime import timedelta

from torch.distributed import PrefixStore, Store, TCPStore

_PATIENCE = timedelta(minutes=30)  # as Lightning waits for a process group


def use_a_fresh_store() -> None:
    """torchrun gives every attempt the same key-value store, so a restarted rank may read the address of a dead one
    and fail. The ranks use it only to agree on a port, where rank 0 then serves a store for this attempt alone."""
    env = os.environ
    may_restart = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and env.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if not may_restart or (ranks := int(env["WORLD_SIZE"])) == 1:
        return
    store = PrefixStore("lightning-lora", TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=_PATIENCE))
    env["MASTER_PORT"] = _offer_port(store, ranks) if env["RANK"] == "0" else _ask_for_port(store, env["RANK"])
    env["TORCHELASTIC_USE_AGENT_STORE"] = "False"


def _offer_port(store: Store, ranks: int) -> str:
    """Answers whatever question each rank has asked last, until all have taken this attempt's answer."""
    attempt, deadline = uuid.uuid4().hex, time.monotonic() + _PATIENCE.total_seconds()
    with socket.socket() as reserved:
        reserved.bind(("", 0))
        port = str(reserved.getsockname()[1])
        while store.add(f"taken/{attempt}", 0) < ranks - 1:
            if time.monotonic() > deadline:
                raise TimeoutError(f"Not all of the {ranks} ranks have started.")
            for rank in range(1, ranks):
                if store.check([f"question/{rank}"]):
                    store.set(f"answer/{store.get(f'question/{rank}').decode()}", f"{attempt} {port}")
            time.sleep(0.05)
    return port


def _ask_for_port(store: Store, rank: str) -> str:
    question = uuid.uuid4().hex  # no earlier attempt can have answered it
    store.set(f"question/{rank}", question)
    attempt, port = store.get(f"answer/{question}").decode().split()
    store.add(f"taken/{attempt}", 1)
    return port
