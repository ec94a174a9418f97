"""safetensors."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from tirx_cuda.devices.table import device_for
from tirx_cuda.errors import FileError, GraphError
from tirx_cuda.files import Kind, writing
from tirx_cuda.frontends.tensor.data import as_torch
from tirx_cuda.frontends.tensor.storage import holding
from tirx_cuda.frontends.tensor.tensor import Tensor, realize

_INDEX = ".safetensors.index.json"
_SAFETENSORS = Kind("a safetensors file", rb".{4}\x00{4}\{")  # its header's length, and then JSON


def load_safetensors(
    path: str | os.PathLike[str], device: str = "cpu", *, arch: str | None = None
) -> dict[str, Tensor]:
    """From a file, from the index of a sharded model, or from the folder that holds either.

    The values are read now, so the file may then be replaced, and a write to a tensor never changes it.
    """
    source = _entry(_path(path))
    shards = _shards(source) if source.suffix.lower() == ".json" else {source: None}
    tensors = {}
    for shard, names in shards.items():
        try:
            with safetensors.safe_open(shard, framework="pt") as file:
                for name in file.keys() if names is None else names:
                    tensors[name] = _tensor(shard, name, file.get_tensor(name), device, arch)
        except (OSError, safetensors.SafetensorError) as error:
            raise FileError(f"{shard}: cannot read it as safetensors: {error}") from None
    return tensors


def save_safetensors(
    tensors: Mapping[str, Tensor], path: str | os.PathLike[str], metadata: Mapping[str, str] | None = None
) -> None:
    """Realise the tensors and write one file, which appears whole or not at all."""
    target = _path(path)
    if not isinstance(tensors, Mapping) or not isinstance(metadata, Mapping | None):
        raise GraphError("the tensors and the metadata must be dicts, by name")
    if not all(isinstance(text, str) for text in (*tensors, *(metadata or {}), *(metadata or {}).values())):
        raise GraphError("the names and the metadata must be strings")
    if "__metadata__" in tensors:
        raise GraphError("safetensors reserves the name __metadata__; give that tensor another")
    realize(*tensors.values())
    plain, seen = {}, set()
    for name, tensor in tensors.items():
        data = tensor._values().cpu().contiguous()
        address = data.untyped_storage().data_ptr()
        plain[name] = data.clone() if address in seen else data  # the library refuses shared memory
        seen.add(address)
    try:
        with writing(target, _SAFETENSORS) as file:
            safetensors.torch.save_file(plain, file.name, {"format": "pt", **(metadata or {})})
    except safetensors.SafetensorError as error:
        raise FileError(f"cannot write {target}: {error}") from None


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"expected a path, not {type(path).__name__}")
    return Path(path)


def _tensor(shard: Path, name: str, data: torch.Tensor, device: str, arch: str | None) -> Tensor:
    """`data` is mapped from the file, and would change with it."""
    try:
        chosen = device_for(device, arch)
        return Tensor._of(holding(chosen.copy(as_torch(data)), chosen))
    except GraphError as error:
        raise GraphError(f"{shard}: {name}: {error}") from None


def _entry(path: Path) -> Path:
    if not path.is_dir():
        return path
    found = sorted(path.glob(f"*{_INDEX}")) or sorted(path.glob("*.safetensors"))
    if len(found) != 1:
        names = ", ".join(file.name for file in found) or "no safetensors file"
        raise FileError(f"{path} holds {names}; name one file, or an index that ends in {_INDEX}")
    return found[0]


def _shards(index: Path) -> dict[Path, list[str] | None]:
    try:
        places = json.loads(index.read_bytes())["weight_map"].items()
    except (OSError, ValueError, RecursionError) as error:
        raise FileError(f"{index}: cannot read it as JSON: {error}") from None
    except (KeyError, TypeError, AttributeError):
        raise FileError(f"{index}: an index needs a weight_map from names to files") from None
    shards: dict[Path, list[str]] = {}
    for name, file in places:
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise FileError(f"{index}: {name} must be in a file inside the index's folder, not {file!r}")
        shards.setdefault(index.parent / file, []).append(name)
    return {**shards}
