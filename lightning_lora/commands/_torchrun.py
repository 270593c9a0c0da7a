"""Letting the ranks find each other again after torchrun has restarted them."""

import os
import socket
import time
import uuid
from datetime import timedelta

from torch.distributed import PrefixStore, Store, TCPStore

_TIMEOUT = timedelta(minutes=30)  # as long as Lightning waits for a process group


def use_fresh_store() -> None:
    """torchrun gives every attempt the same key-value store, so a restarted rank may read a dead rank's address.

    The ranks use that store only to agree on a port, where rank 0 then serves a new one.
    """
    env = os.environ
    shares_store = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    may_restart = env.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if not (shares_store and may_restart and int(env["WORLD_SIZE"]) > 1):
        return
    store = PrefixStore("lightning-lora", TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=_TIMEOUT))
    rank, ranks = env["RANK"], int(env["WORLD_SIZE"])
    env["MASTER_PORT"] = _offer_port(store, ranks) if rank == "0" else _request_port(store, rank)
    env["TORCHELASTIC_USE_AGENT_STORE"] = "False"


def _offer_port(store: Store, ranks: int) -> str:
    """Answer each rank's latest request, until all have taken this attempt's answer."""
    attempt = uuid.uuid4().hex
    deadline = time.monotonic() + _TIMEOUT.total_seconds()
    with socket.socket() as reserved:
        reserved.bind(("", 0))
        port = str(reserved.getsockname()[1])
        while store.add(f"taken/{attempt}", 0) < ranks - 1:
            if time.monotonic() > deadline:
                raise TimeoutError(f"Not all of the {ranks} ranks have started.")
            for rank in range(1, ranks):
                if store.check([f"request/{rank}"]):
                    store.set(f"answer/{store.get(f'request/{rank}').decode()}", f"{attempt} {port}")
            time.sleep(0.05)
    return port


def _request_port(store: Store, rank: str) -> str:
    request = uuid.uuid4().hex  # no earlier attempt can have answered it
    store.set(f"request/{rank}", request)
    attempt, port = store.get(f"answer/{request}").decode().split()
    store.add(f"taken/{attempt}", 1)
    return port
