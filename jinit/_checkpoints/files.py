"""Tensors by name, from safetensors files or a mapping. Only headers are read here."""

import dataclasses
import json
import math
import os
import pathlib
import re
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinit._checkpoints.lazy import Box, Lazy, chunks, held, store

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")
_INDEX = ".index.json"
_SHARD = re.compile(r"-\d+-of-\d+")
_LARGEST_INDEX = 2**27
# Pages that were read count as this process's memory until their file is closed.
_BYTES_UNTIL_REOPENING = 2**23


def _open(path: pathlib.Path) -> Any:
    try:
        import safetensors
    except ImportError:
        raise ImportError(
            "Reading a checkpoint file needs safetensors: pip install safetensors, or "
            "install jinit with its extra of that name."
        ) from None
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(_why_unreadable(path, error)) from None


def _pickle_advice(paths: Sequence[pathlib.Path]) -> str:
    """For one pickle, or for all the shards of one."""
    target = paths[0].with_name(f"{_SHARD.sub('', paths[0].stem)}.safetensors")
    if target in paths:
        target = target.with_name(f"converted.{target.name}")
    # Given a path, torch.load would go by its suffix.
    return (
        f"{paths[0]} is a pickle, which could run code, so jinit does not read it. "
        "Where PyTorch is installed, this line converts it:\n"
        "import io, pathlib, torch, safetensors.torch; safetensors.torch.save_file("
        f"{{name: tensor.contiguous().clone() for path in {list(map(str, paths))} "
        "for name, tensor in torch.load(io.BytesIO(pathlib.Path(path).read_bytes()), "
        f"'cpu', weights_only=True).items()}}, {str(target)!r})"
    )


def _start_of(path: pathlib.Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(
            f"{path} is a Git LFS pointer, and not the file that it stands for. Run "
            "`git lfs pull` in its repository, or download the file itself."
        )
    return start


def _why_unreadable(path: pathlib.Path, error: Exception) -> str:
    start = _start_of(path)
    if len(start) <= 8 or (start[8:9] == b"{" and not any(start[4:8])):
        return (
            f"{path} is truncated or damaged: its {path.stat().st_size:,} bytes are "
            f"not what a header describes. Download it again. ({error})"
        )
    if start.startswith((b"PK\3\4", b"\x80")) or path.suffix in _PICKLES:
        if path.suffix != ".npz":
            return _pickle_advice([path])
        return f"{path} is NumPy's format. Pass its arrays: numpy.load({str(path)!r})."
    return f"{path} is not a safetensors file. It starts with {start[:24]!r}."


def _stamp(path: pathlib.Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class _Opened(threading.local):
    """The file that this thread read last. Opening one parses its whole header."""

    identity: object = None
    file: Any = None
    bytes_read = 0


_opened = _Opened()


def close_files() -> None:
    _opened.identity = _opened.file = None


@dataclasses.dataclass(frozen=True, eq=False)
class _InFile(Lazy):
    path: pathlib.Path
    stamp: tuple[int, int]
    name: str

    def fill(self, out: np.ndarray, box: Box) -> None:
        if _stamp(self.path) != self.stamp:
            raise ValueError(
                f"{self.path} has changed since jinit.checkpoint read its header. "
                "Call that again."
            )
        for piece, rows in chunks(self, out, box):
            is_open = _opened.identity == (self.path, self.stamp)
            if not is_open or _opened.bytes_read > _BYTES_UNTIL_REOPENING:
                close_files()
                _opened.file, _opened.bytes_read = _open(self.path), 0
                _opened.identity = (self.path, self.stamp)
            store(piece, np.asarray(_opened.file.get_slice(self.name)[rows]))
            _opened.bytes_read += piece.size * self.dtype.itemsize


@dataclasses.dataclass(frozen=True, eq=False)
class Unreadable(Lazy):
    """A tensor in a number format that safetensors can't hand to NumPy."""

    format: str


def _in_file(path: pathlib.Path) -> dict[str, Lazy]:
    tensors: dict[str, Lazy] = {}
    stamp = _stamp(path)
    with _open(path) as file:
        for name in file.offset_keys():
            header = file.get_slice(name)
            shape, code = tuple(header.get_shape()), header.get_dtype()
            if code in _DTYPES:
                dtype = jnp.dtype(_DTYPES[code])
                tensors[name] = _InFile(shape, dtype, (), path, stamp, name)
            else:
                tensors[name] = Unreadable(shape, np.dtype(np.float32), (), code)
    return tensors


def _shard_names(index: pathlib.Path) -> dict[str, str]:
    _start_of(index)
    if index.stat().st_size > _LARGEST_INDEX:
        raise ValueError(f"{index} has over 128 MiB, so it is no index of shards.")
    try:
        content = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{index} is truncated, or is not JSON: {error}") from None
    shards = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shards, dict) or {type(each) for each in shards.values()} != {
        str
    }:
        raise ValueError(
            f'{index} is no index of shards: it needs a "weight_map" from the names of '
            "tensors to those of files. Pass the folder, or the .safetensors file."
        )
    return shards


def _in_shards(index: pathlib.Path) -> dict[str, Lazy]:
    shards = _shard_names(index)
    files = sorted(set(shards.values()))
    for name in files:
        # By name, not by where it resolves: a hub's cache is a folder of links.
        path = pathlib.PureWindowsPath(name)
        if path.anchor or ".." in path.parts or "\0" in name:
            raise ValueError(
                f"{index} names {name!r}, which is outside its folder. An index may "
                "name only files beside it."
            )
    if pickles := [index.parent / name for name in files if name.endswith(_PICKLES)]:
        raise ValueError(_pickle_advice(pickles))
    if missing := [name for name in files if not (index.parent / name).is_file()]:
        raise FileNotFoundError(
            f"{index} names {len(files)} shards, of which these are missing: "
            f"{', '.join(missing)}. Download them into the same folder."
        )
    contents = {name: _in_file(index.parent / name) for name in files}
    for tensor, name in shards.items():
        if tensor not in contents[name]:
            raise ValueError(
                f"{index} says that {name} holds {tensor!r}, but it does not. They may "
                "be from different revisions: download both again."
            )
    unlisted = {name: t for each in contents.values() for name, t in each.items()}
    return unlisted | {name: contents[file][name] for name, file in shards.items()}


def is_shard(name: str) -> bool:
    return bool(_SHARD.search(os.path.basename(name)))


def _only_checkpoint(folder: pathlib.Path) -> pathlib.Path:
    # Hidden files include the "._" twins that macOS leaves in archives.
    files = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
    for suffix in (f".safetensors{_INDEX}", ".safetensors", f".bin{_INDEX}", _PICKLES):
        found = [each for each in files if each.name.endswith(suffix)]
        if any(is_shard(each.name) for each in found):
            raise FileNotFoundError(
                f"{folder} has shards, such as {found[0].name}, but their index is "
                f"missing. Download the file that ends in {_INDEX}."
            )
        if len(found) > 1:
            names = ", ".join(each.name for each in found)
            kind = "pickles" if suffix == _PICKLES else "checkpoints"
            raise ValueError(f"{folder} has several {kind}. Pass one: {names}.")
        if found:
            return found[0]
    raise FileNotFoundError(f"{folder} has no .safetensors file, and no index of them.")


def in_path(source: str | os.PathLike[str]) -> dict[str, Lazy]:
    path = pathlib.Path(source).expanduser().absolute()
    if path.is_dir():
        path = _only_checkpoint(path)
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no file or folder {path}. jinit downloads nothing: for a model "
            "on a hub, pass what huggingface_hub.snapshot_download returns."
        )
    return _in_shards(path) if path.suffix == ".json" else _in_file(path)


@dataclasses.dataclass(frozen=True, eq=False)
class _InTorch(Lazy):
    tensor: Any

    def fill(self, out: np.ndarray, box: Box) -> None:
        for piece, rows in chunks(self, out, box):
            values = self.tensor[rows].cpu()
            # As bytes, since PyTorch won't hand bfloat16 to NumPy.
            flat = values.new_empty(math.prod(piece.shape)).copy_(values.reshape(-1))
            raw = flat.view(sys.modules["torch"].uint8).numpy()
            store(piece, raw.view(self.dtype).reshape(piece.shape))


def as_lazy(tensor: Any, name: str) -> Lazy:
    if isinstance(tensor, jax.Array | np.ndarray | np.generic):
        return held(tensor)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, not an array or a tensor. Pass a "
            "mapping of tensors alone, such as a module's state_dict()."
        )
    if tensor.is_meta or tensor.is_quantized:
        raise TypeError(f"{name} is a meta or quantized tensor, with no plain values.")
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    return _InTorch(tuple(tensor.shape), dtype, (), tensor.detach())


def in_mapping(source: Mapping[Any, Any], prefix: str = "") -> dict[str, Lazy]:
    tensors: dict[str, Lazy] = {}
    for key, value in source.items():
        name = prefix + (
            ".".join(map(str, key)) if isinstance(key, tuple) else str(key)
        )
        if isinstance(value, Mapping):
            tensors |= in_mapping(value, f"{name}.")
        else:
            tensors[name] = as_lazy(value, repr(name))
    return tensors
