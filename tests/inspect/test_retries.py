"""How long each kind of request waits for the hub. `inspect` makes all of them."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from lightning_lora.commands import inspect
from lightning_lora.errors import UserError

MODEL = "some/model"
# The list of files, a file's location, its content, and a safetensors header.
REQUESTS = ["GET /api/models", "HEAD .*config.json", "GET .*config.json", "GET /cdn/"]


@pytest.fixture(autouse=True)
def commit(hub, tmp_path):
    save_file({"w": np.zeros(3)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return hub.publish(MODEL, tmp_path)


@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=55'}, {"Retry-After": "55"}])
@pytest.mark.parametrize("request_", REQUESTS)
def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(hub, request_, headers):
    fault = hub.fail(request_, 429, times=2, headers=headers)
    assert inspect(MODEL)["parameters"] == 3
    assert not fault.times
    assert hub.waits and all(55 <= seconds < 60 for seconds in hub.waits)


@pytest.mark.parametrize("answer", ["drop", 503])
@pytest.mark.parametrize("request_", REQUESTS)
def test_a_lost_connection_or_an_overload_is_tried_again(hub, request_, answer):
    fault = hub.fail(request_, answer, times=3)
    assert inspect(MODEL)["parameters"] == 3
    assert not fault.times


@pytest.mark.parametrize("request_", REQUESTS)
def test_a_lasting_overload_is_given_up_after_15_seconds_or_more(hub, request_):
    hub.fail(request_, 503)
    with pytest.raises(UserError, match=r"the hub request failed.*503"):
        inspect(MODEL)
    assert 15 <= sum(hub.waits) < 30


def test_a_hub_that_refuses_connections_is_waited_for(hub):
    hub.stop()
    with pytest.raises(UserError, match=r"the hub request failed.*refused"):
        inspect(MODEL)
    assert sum(hub.waits) == 15


def test_a_cached_model_does_not_wait_for_a_connection(hub, commit, caplog):
    online = inspect(MODEL)
    hub.stop()
    assert inspect(MODEL) == online
    assert not hub.waits
    assert f"Using the cached commit {commit[:7]}" in caplog.text


def test_a_model_that_does_not_exist_is_asked_for_once(hub):
    with pytest.raises(UserError, match="neither a folder nor a model"):
        inspect("some/other")
    assert hub.requests == ["GET /api/models/some/other"]
