import io
import json
import pickle

import pytest
import torch
from safetensors.torch import save, save_file

from lightning_lora._inspect.checkpoint import read_checkpoint
from lightning_lora.errors import UserError

WHOLE = save({"w": torch.zeros(100)})
ENTRY = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
MISFIT = "damaged.*(invalid JSON|invalid shape|overflow)"
INDEX = "model.safetensors.index.json"


def framed(header, data=b"1234"):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def torch_pickle():
    torch.save({"w": torch.zeros(1)}, buffer := io.BytesIO())
    return buffer.getvalue()


BROKEN = [
    (b"", "is empty"),
    (WHOLE[:5], "is truncated"),
    (WHOLE[:20], "is truncated.*invalid header length"),
    (WHOLE[:-1], "is truncated.*file not fully covered"),
    (WHOLE + b"x", "damaged.*file not fully covered"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
    (torch_pickle(), "is a pickle"),
    (pickle.dumps({"w": 1}, 2), "is a pickle"),
    (b"GGUF\3\0\0\0" + bytes(30), "GGUF"),
    (b"<!DOCTYPE html><p>", "web page"),
    (bytes(100), "not a safetensors file"),
    (b"\xff" * 8 + b"{}", "header too large"),
    (framed(b'{"a":' + b"[" * 100_000), "invalid JSON"),
    (framed(b'{"\xff": 1}'), "invalid UTF-8"),
    (framed({"a": list(ENTRY.values())}), "damaged"),
    (framed(json.dumps({"a": ENTRY}).encode().ljust(640))[:-1], "is truncated"),  # its length starts as a pickle does
    (framed({}, b""), "holds no tensors"),
    (framed({"a": ENTRY, "b": ENTRY}), "invalid offset"),
    (framed({"a": None}), MISFIT),
    *((framed({"a": ENTRY | {"shape": shape}}), MISFIT) for shape in ([2], [-1, -1], [1.0], "1", [9] * 9999)),
    *((framed({"a": ENTRY | {"dtype": dtype}}), MISFIT) for dtype in ("F16", "float", 7)),
]


@pytest.mark.parametrize(("content", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_a_broken_file_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(UserError, match=rf"model\.safetensors .*{message}"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.float64])
def test_a_header_gives_each_tensors_shape_and_bytes(tmp_path, dtype):
    tensor = torch.zeros(3, 5, dtype=dtype)
    save_file({"w": tensor}, tmp_path / "model.safetensors", {"format": "pt"})
    found = read_checkpoint(tmp_path).tensors["w"]
    assert (found.shape, found.size) == ((3, 5), tensor.nbytes)


@pytest.mark.parametrize("first_bytes", [b"<\0", b"\x80\x02"])
def test_a_header_whose_length_looks_like_another_format_is_read(tmp_path, first_bytes):
    text = json.dumps({"a": ENTRY}, separators=",:").encode().ljust(int.from_bytes(first_bytes, "little"))
    (tmp_path / "model.safetensors").write_bytes(framed(text))
    assert list(read_checkpoint(tmp_path).tensors) == ["a"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no model.safetensors"),
        ({"pytorch_model.bin": b""}, "pytorch_model.bin is a pickle"),
        ({"a.safetensors": WHOLE, "b.safetensors": WHOLE}, "several checkpoints"),
        ({"m-00002-of-00002.safetensors": WHOLE}, "missing 1 of its 2 shards: m-00001"),
        ({f"m-0000{n}-of-00002.safetensors": WHOLE for n in (1, 2)}, "holds 'w' twice"),
        ({INDEX: {"weight_map": {"w": "a", "v": "b"}}, "a": WHOLE}, "missing 1 of its 2 shards: b"),
        ({INDEX: {"weight_map": {"v": "a"}}, "a": WHOLE}, "puts 'v' in a, which does not hold it"),
        ({INDEX: {"weight_map": {"w": 1}}}, "weight_map"),
        *(
            ({INDEX: {"weight_map": {"w": to}}}, "not a file inside")
            for to in ("../a", "/a", r"..\a", "C:a", "a\0", "")
        ),
        ({"model.safetensors": WHOLE, "config.json": b"{"}, "config.json is not valid JSON"),
        ({"model.safetensors": WHOLE, "config.json": b"[]"}, "must hold a JSON object"),
        ({"model.safetensors": WHOLE, "config.json": b'{"dim": 1, "dim": 2}'}, "'dim' has two values"),
    ],
)
def test_a_broken_folder_is_named_for_what_it_is(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(UserError, match=message):
        read_checkpoint(tmp_path)


def test_missing_paths_and_dead_links_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        read_checkpoint(str(tmp_path / "absent"))
    (tmp_path / "model.safetensors").symlink_to(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="a link to a file that is missing"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_with_a_byte_order_mark_is_read(tmp_path, encoding):
    save_file({"w": torch.zeros(1)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"n_layer": 3}', encoding=encoding)
    assert read_checkpoint(tmp_path).config == {"n_layer": 3}
