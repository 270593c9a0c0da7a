"""Reading headers from the hub."""

import pytest
import torch
from safetensors.torch import save_file

from lightning_lora.commands import inspect
from lightning_lora.errors import UserError
from tests import tiny


@pytest.mark.parametrize("ranges", [True, False])
def test_a_hub_id_equals_its_folder_and_fetches_no_weights(hub, tmp_path, ranges):
    tiny.model().save_pretrained(tmp_path, max_shard_size="200KB")
    for name in ("a", "b"):  # far more than a socket's buffers hold
        save_file({name: torch.zeros(2**23)}, tmp_path / f"extra-{name}.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    extra = '"weight_map": {"a": "extra-a.safetensors", "b": "extra-b.safetensors",'
    index.write_text(index.read_text().replace('"weight_map": {', extra))
    hub.publish("some/model", tmp_path)
    hub.ranges = ranges
    found = inspect("some/model")
    assert found == inspect(tmp_path) | {"source": "some/model"}
    assert len(found["files"]) > 3 and 0 < hub.large_bytes_sent < found["stored_bytes"] / 3


@pytest.mark.parametrize("ranges", [True, False])
def test_a_truncated_upload_is_found_out(hub, tmp_path, ranges):
    save_file({"w": torch.zeros(9)}, file := tmp_path / "model.safetensors")
    file.write_bytes(file.read_bytes()[:-4])
    hub.publish("some/model", tmp_path)
    hub.ranges = ranges
    with pytest.raises(UserError, match=r"some/model/model\.safetensors is truncated"):
        inspect("some/model")


def test_a_header_that_is_cut_on_the_way_is_not_blamed_on_the_file_or_kept(hub, tmp_path):
    save_file({"w": torch.zeros(1)}, tmp_path / "model.safetensors")
    hub.publish("some/model", tmp_path)
    hub.fail("GET /cdn/", "cut", times=1)
    with pytest.raises(UserError, match=r"model\.safetensors of some/model .* try again"):
        inspect("some/model")
    assert inspect("some/model")["parameters"] == 1


@pytest.mark.parametrize("header", [b"[]", b'{"a": ["F32", [1], [0, 4]]}', b'{"\xff": 1}', b"{"])
def test_a_damaged_header_on_the_hub_is_named(hub, tmp_path, header):
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    hub.publish("some/model", tmp_path)
    with pytest.raises(UserError, match=r"some/model/model\.safetensors is truncated, damaged"):
        inspect("some/model")
