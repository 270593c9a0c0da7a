"""The hub's real client, against a hub that lives in the test."""

import importlib
import shutil

import huggingface_hub as hub
import pytest
import torch
from safetensors.torch import save_file

from lightning_lora.commands import inspect
from lightning_lora.errors import UserError
from tests import tiny

COMMIT = "c" * 40
http = importlib.import_module(type(hub.get_session()).__module__.partition(".")[0])


class Hub:
    def __init__(self, folder):
        self.folder, self.ranges, self.refusal, self.sent = folder, True, None, 0

    def answer(self, request):
        if self.refusal == "down":
            raise http.ConnectError("no route")
        if self.refusal:
            return http.Response(404, headers={"X-Error-Code": self.refusal})
        if request.url.path.startswith("/api/"):
            files = [{"rfilename": file.name} for file in self.folder.iterdir()]
            return http.Response(200, json={"id": "some/model", "sha": COMMIT, "siblings": files})
        content = (self.folder / request.url.path.removeprefix(f"/some/model/resolve/{COMMIT}/")).read_bytes()
        if not self.ranges:
            return http.Response(200, headers={"Content-Length": str(len(content))}, content=self.stream(content))
        part = content[: int(request.headers["Range"].removeprefix("bytes=0-")) + 1]
        headers = {"Content-Range": f"bytes 0-{len(part) - 1}/{len(content)}"}
        return http.Response(206, headers=headers, content=self.stream(part))

    def stream(self, content):
        for start in range(0, len(content), 512):
            self.sent += 512
            yield content[start : start + 512]


@pytest.fixture
def served(tmp_path, monkeypatch):
    tiny.model().save_pretrained(tmp_path / "hub", max_shard_size="200KB")
    server = Hub(tmp_path / "hub")
    client = http.Client(transport=http.MockTransport(server.answer))
    for module in (hub, hub.hf_api):
        monkeypatch.setattr(module, "get_session", lambda: client)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return server


@pytest.mark.parametrize("ranges", [True, False])
def test_a_hub_id_equals_its_folder_and_fetches_no_weights(served, ranges):
    served.ranges = ranges
    found = inspect("some/model")
    assert found == inspect(served.folder) | {"source": "some/model"}
    assert len(found["files"]) > 1 and 0 < served.sent < found["stored_bytes"] / 20


def test_cached_files_are_not_fetched_and_serve_without_the_hub(served, tmp_path):
    cache = tmp_path / "cache" / "models--some--model"
    shutil.copytree(served.folder, cache / "snapshots" / COMMIT)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(COMMIT)
    found = inspect("some/model")
    assert served.sent == 0 and found["parameters"] == tiny.model().num_parameters()
    served.refusal = "down"
    assert inspect("some/model") == found


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ("GatedRepo", "is gated"),
        ("RepoNotFound", "no file, folder or model"),
        ("RevisionNotFound", "no revision 'v2'"),
        ("down", "connection.*no route"),
    ],
)
def test_a_refusal_is_explained(served, refusal, message):
    served.refusal = refusal
    with pytest.raises(UserError, match=message):
        inspect("some/model", revision="v2")


@pytest.mark.parametrize("ranges", [True, False])
def test_a_truncated_upload_is_found_out(served, ranges):
    served.ranges, file = ranges, served.folder / "model.safetensors"
    save_file({"w": torch.zeros(9)}, file)
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(UserError, match=r"some/model/model\.safetensors is truncated"):
        inspect("some/model")
