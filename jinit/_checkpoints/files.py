"""Tensors by name: from safetensors files, PyTorch's files, or a mapping.

No values are read here. Of a safetensors file only the header is parsed, and PyTorch
maps its own files into memory.
"""

import dataclasses
import importlib
import json
import math
import os
import pathlib
import pickle
import re
import sys
import threading
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinit._checkpoints.lazy import Box, Lazy, chunks, held, store, unreadable

# NumPy's name for each dtype of safetensors.
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")
_SHARD = re.compile(r"-\d+-of-\d+")
_MAIN_FILES = {"model.safetensors", "diffusion_pytorch_model.safetensors"}
# What to load from a folder, the best first. transformers has the same order.
_IN_FOLDER = (
    r".*\.safetensors\.index\.json",
    r".*\.safetensors\.index\.\w+\.json",
    r".*\.safetensors",
    r"(diffusion_)?pytorch_model\.bin",
    r".*\.bin\.index(\.\w+)?\.json",
    rf".*({'|'.join(map(re.escape, _PICKLES))})",
)
_LARGEST_INDEX = 2**27
# Pages that were read count as this process's memory until their file is closed.
_BYTES_UNTIL_REOPENING = 2**23


def _open(path: pathlib.Path) -> Any:
    """Opens a safetensors file, which parses its header."""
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


def _start_of(path: pathlib.Path) -> bytes:
    """A file's first bytes. Raises if the file is a Git LFS pointer."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(
            f"{path} is a Git LFS pointer, and not the file that it stands for. Run "
            "`git lfs pull` in its repository, or download the file itself."
        )
    return start


def _has_header(start: bytes) -> bool:
    """Whether a file starts as safetensors do: with a length, and then JSON."""
    return start[8:9] == b"{" and not any(start[4:8])


def _why_unreadable(path: pathlib.Path, error: Exception) -> str:
    """The error message for a file that safetensors has refused."""
    start = _start_of(path)
    if len(start) <= 8 or _has_header(start):
        return (
            f"{path} is truncated or damaged: its {path.stat().st_size:,} bytes are "
            f"not what a header describes. Download it again. ({error})"
        )
    if path.suffix == ".npz":
        return f"{path} is NumPy's format. Pass its arrays: numpy.load({str(path)!r})."
    if start.startswith((b"PK\3\4", b"\x80")):
        return f"{path} is a pickle. If PyTorch wrote it, give it the suffix .pt."
    return f"{path} is not a safetensors file. It starts with {start[:24]!r}."


def _stamp(path: pathlib.Path) -> tuple[int, int]:
    """A file's size and time of change, which show whether it was written again."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class _OpenFile(threading.local):
    """The file that this thread read last. It stays open, since opening is slow."""

    identity: object = None
    file: Any = None
    bytes_read = 0


_opened = _OpenFile()


def close_files() -> None:
    """Closes the file that this thread read last."""
    _opened.identity = _opened.file = None


@dataclasses.dataclass(frozen=True, eq=False)
class _InFile(Lazy):
    """A tensor in a safetensors file."""

    path: pathlib.Path
    stamp: tuple[int, int]
    name: str
    # Where its bytes start, for the 8-bit floats that safetensors can't hand to NumPy.
    offset: int | None = None

    def fill(self, out: np.ndarray, box: Box) -> None:
        if _stamp(self.path) != self.stamp:
            raise ValueError(
                f"{self.path} has changed since jinit.checkpoint read its header. "
                "Call that again."
            )
        for piece, rows in chunks(self, out, box):
            store(piece, np.asarray(self._mapped()[rows]))
            _opened.bytes_read += piece.size * self.dtype.itemsize

    def _mapped(self) -> Any:
        """The tensor, as something that reads only what is sliced from it."""
        if self.offset is not None:
            raw = np.memmap(self.path, np.uint8, "r", self.offset, self.shape)
            return raw.view(self.dtype)
        is_open = _opened.identity == (self.path, self.stamp)
        if not is_open or _opened.bytes_read > _BYTES_UNTIL_REOPENING:
            close_files()
            _opened.file, _opened.bytes_read = _open(self.path), 0
            _opened.identity = (self.path, self.stamp)
        return _opened.file.get_slice(self.name)


def _offsets(path: pathlib.Path) -> dict[str, int]:
    """Where each tensor starts, in a file whose header safetensors has accepted."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return {name: 8 + length + header[name]["data_offsets"][0] for name in header}


def _in_safetensors(path: pathlib.Path) -> dict[str, Lazy]:
    """The tensors of a safetensors file, in the order in which it stores them."""
    tensors: dict[str, Lazy] = {}
    stamp = _stamp(path)
    offsets: dict[str, int] = {}
    with _open(path) as file:
        for name in file.offset_keys():
            header = file.get_slice(name)
            shape, code = tuple(header.get_shape()), header.get_dtype()
            if code not in _DTYPES:
                tensors[name] = unreadable(shape, f"jinit can't read the format {code}")
                continue
            offset = None
            if code.startswith("F8_"):
                offsets = offsets or _offsets(path)
                offset = offsets[name]
            dtype = jnp.dtype(_DTYPES[code])
            tensors[name] = _InFile(shape, dtype, (), path, stamp, name, offset)
    return tensors


def _in_pickle(path: pathlib.Path) -> dict[str, Lazy]:
    """The tensors that `torch.save` wrote. Nothing in the file runs as code."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise ValueError(
            f"{path} is a pickle, which only PyTorch can read safely: pip install "
            "torch. Or pass a .safetensors file of the same weights."
        ) from None
    is_zip = _start_of(path).startswith(b"PK")  # the older format can't be mapped
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=is_zip)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise ValueError(
            f"{path} is damaged, or is a pickle of more than tensors, which could run "
            "code. If you trust it, load it yourself, and pass its state_dict()."
        ) from error
    if not isinstance(content, Mapping):
        raise ValueError(f"{path} holds a {type(content).__name__}, not a state_dict.")
    return in_mapping(content)


def _in_file(path: pathlib.Path) -> dict[str, Lazy]:
    """The tensors of one file. A .bin file may hold safetensors too."""
    if path.suffix in _PICKLES and not _has_header(_start_of(path)):
        return _in_pickle(path)
    return _in_safetensors(path)


def _shard_names(index: pathlib.Path) -> dict[str, str]:
    """The file of each tensor, as an index of shards lists them."""
    _start_of(index)  # raises for a Git LFS pointer
    if index.stat().st_size > _LARGEST_INDEX:
        raise ValueError(f"{index} has over 128 MiB, so it is no index of shards.")
    try:
        content = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{index} is truncated, or is not JSON: {error}") from None
    shards = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shards, dict) or set(map(type, shards.values())) != {str}:
        raise ValueError(
            f'{index} is no index of shards: it needs a "weight_map" from the names of '
            "tensors to those of files. Pass the folder, or the .safetensors file."
        )
    return shards


def _in_shards(index: pathlib.Path) -> dict[str, Lazy]:
    """The tensors of all the files that an index lists."""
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
    missing = [name for name in files if not (index.parent / name).is_file()]
    if missing:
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
    tensors: dict[str, Lazy] = {}
    for content in contents.values():
        tensors |= content
    # If two shards hold a name, the index decides.
    return tensors | {name: contents[file][name] for name, file in shards.items()}


def is_shard(name: str) -> bool:
    """Whether a file is named like model-00001-of-00002.safetensors."""
    return bool(_SHARD.search(os.path.basename(name)))


def _checkpoint_in(folder: pathlib.Path) -> pathlib.Path:
    """The one file, or index of shards, that a folder stands for."""
    # Hidden files include the "._" twins that macOS leaves in archives.
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    whole = [name for name in names if not is_shard(name)]
    for pattern in _IN_FOLDER:
        choices = [name for name in whole if re.fullmatch(pattern, name)]
        # Shards and their index may be left from an earlier save.
        if "index" in pattern and not _MAIN_FILES.isdisjoint(names):
            continue
        if len(choices) > 1:
            raise ValueError(
                f"{folder} has several checkpoints. Pass one: {', '.join(choices)}."
            )
        shards = [name for name in names if re.fullmatch(pattern, name)]
        if choices:
            return folder / choices[0]
        if shards:
            raise FileNotFoundError(
                f"{folder} has shards, such as {shards[0]}, but their index is "
                "missing. Download the file that ends in .index.json."
            )
    raise FileNotFoundError(f"{folder} has no .safetensors file, and no index of them.")


def in_path(source: str | os.PathLike[str]) -> dict[str, Lazy]:
    """The tensors of a file, of an index of shards, or of a folder with either."""
    path = pathlib.Path(source).expanduser().absolute()
    if path.is_dir():
        path = _checkpoint_in(path)
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no file or folder {path}. jinit downloads nothing: for a model "
            "on a hub, pass what huggingface_hub.snapshot_download returns."
        )
    return _in_shards(path) if path.suffix == ".json" else _in_file(path)


@dataclasses.dataclass(frozen=True, eq=False)
class _InTorch(Lazy):
    """A tensor of PyTorch, on any of its devices."""

    tensor: Any

    def fill(self, out: np.ndarray, box: Box) -> None:
        for piece, rows in chunks(self, out, box):
            values = self.tensor[rows].cpu()
            # As bytes, since PyTorch won't hand bfloat16 to NumPy.
            flat = values.new_empty(math.prod(piece.shape)).copy_(values.reshape(-1))
            raw = flat.view(sys.modules["torch"].uint8).numpy()
            store(piece, raw.view(self.dtype).reshape(piece.shape))


def as_lazy(tensor: Any) -> Lazy:
    """Wraps an array or a PyTorch tensor. Anything else becomes `Unreadable`."""
    if isinstance(tensor, jax.Array | np.ndarray | np.generic):
        return held(tensor)
    if isinstance(tensor, jax.ShapeDtypeStruct):
        return unreadable(tensor.shape, "the source has only its shape, and no values")
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return unreadable((), f"it is a {type(tensor).__name__}, and no array")
    shape = tuple(tensor.shape)
    if tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
        return unreadable(shape, "it is a meta, quantized or sparse tensor")
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    return _InTorch(shape, dtype, (), tensor.detach())


def in_mapping(source: Mapping[Any, Any], prefix: str = "") -> dict[str, Lazy]:
    """The tensors of a mapping. Nested keys are joined with dots."""
    tensors: dict[str, Lazy] = {}
    for key, value in source.items():
        keys = key if isinstance(key, tuple) else (key,)
        name = prefix + ".".join(map(str, keys))
        # A module's extra state may be any object, and counts as one entry.
        if isinstance(value, Mapping) and not name.endswith("_extra_state"):
            tensors |= in_mapping(value, f"{name}.")
        else:
            tensors[name] = as_lazy(value)
    return tensors
