"""safetensors, held to the reference library's reader and writer."""

import json

import pytest
import safetensors.torch
import torch

import tirx_cuda as tc
from tests.devices.support import assert_same, randn

TENSORS = {
    "odd": randn(3, dtype=torch.bfloat16),
    "fp8": randn(2, 4).to(torch.float8_e4m3fn),
    "flags": randn(5) > 0,
    "number": torch.tensor(7),
    "empty": randn(0, 2),
}


@pytest.fixture
def sharded(tmp_path):
    places = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(TENSORS)}
    for file in set(places.values()):
        safetensors.torch.save_file({n: x for n, x in TENSORS.items() if places[n] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return tmp_path


def test_shards_load_from_their_folder_or_index(sharded):
    index = sharded / "model.safetensors.index.json"
    index.write_bytes(index.read_text().encode("utf-8-sig"))
    (shouted := index.with_name("INDEX.JSON")).write_bytes(index.read_bytes())
    for path in (sharded, str(index), shouted):
        loaded = tc.load_safetensors(path, "interpreter")
        assert loaded.keys() == TENSORS.keys()
        for name, expected in TENSORS.items():
            assert_same(loaded[name], expected)


def test_a_tensor_and_its_file_never_change_each_other(tmp_path):
    path = tmp_path / "one.safetensors"
    safetensors.torch.save_file({"x": torch.ones(4096)}, path)
    x = tc.load_safetensors(path, "interpreter")["x"]
    assert tc.load_safetensors(path, "interpreter")["x"].set(2).sum().item() == 8192
    assert safetensors.torch.load_file(path)["x"].sum() == 4096
    path.write_bytes(bytes(path.stat().st_size))
    assert x.sum().item() == 4096


def test_saving_views_and_pending_tensors_over_their_own_file(tmp_path):
    path, data = tmp_path / "one.safetensors", randn(3, 4)
    safetensors.torch.save_file({"x": data}, path)
    x = tc.load_safetensors(path, "interpreter")["x"]
    tc.save_safetensors({"x": x, "same": x, "view": x.T, "pending": x + 1}, path, {"by": "test"})
    expected = {"x": data, "same": data, "view": data.T, "pending": data + 1}
    torch.testing.assert_close(safetensors.torch.load_file(path), expected)
    assert_same(x, data)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "index",
    ["", "[]", '{"weight_map": []}', '{"weight_map": {"odd": 3}}', '{"weight_map": {"odd": "../x"}}',
     '{"weight_map": {"odd": "gone.safetensors"}}', '{"weight_map": {"other": "model-0.safetensors"}}'],
)  # fmt: skip
def test_a_bad_index_is_refused(sharded, index):
    (sharded / "model.safetensors.index.json").write_text(index)
    with pytest.raises(tc.FileError, match=sharded.name):
        tc.load_safetensors(sharded)


def test_other_bad_files_are_refused(sharded):
    (sharded / "model.safetensors.index.json").unlink()
    shard = sharded / "model-0.safetensors"
    shard.write_bytes(shard.read_bytes()[:-3])
    for path in (sharded, shard, sharded / "missing"):
        with pytest.raises(tc.FileError):
            tc.load_safetensors(path)
    with pytest.raises(tc.FileError, match="cannot write"):
        tc.save_safetensors({"x": tc.Tensor([1])}, sharded / "missing" / "x.safetensors")


def test_saving_follows_a_link_and_the_umask(tmp_path):
    target, link = tmp_path / "real.safetensors", tmp_path / "link.safetensors"
    target.touch()
    mode = target.stat().st_mode
    link.symlink_to(target)
    tc.save_safetensors({"a": tc.Tensor([1, 2])}, link)
    with pytest.raises(tc.GraphError, match="reserves"):
        tc.save_safetensors({"__metadata__": tc.Tensor([3])}, link)
    assert tc.load_safetensors(target)["a"].tolist() == [1, 2]
    assert (link.is_symlink(), target.stat().st_mode) == (True, mode)
