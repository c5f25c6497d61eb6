"""Deciding how a value gets made: filled, drawn in chunks, or by its own program."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jinit._core.geometry import Shape
from jinit._core.sharding import with_auto_axes
from jinit._engine.joining import without_concatenation
from jinit._engine.pointwise import chunk_of, repeated, simplified
from jinit._engine.values import Program, Value, cut
from jinit._random.keys import is_key_dtype

# Up to this size, sending an array to a device is quicker than compiling its fill.
_SMALL = 2**16
_SMALL_CHUNK, _LARGE_CHUNK = 2**12, 2**18


@dataclasses.dataclass(frozen=True)
class Output:
    shape: Shape
    dtype: Any
    sharding: Any  # None: the default device, uncommitted

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Kind:
    """Everything that a compiled program depends on."""

    program: Program
    shardings: tuple[Any, ...]
    # The inputs that travel together as one vector, and those that travel alone.
    packs: tuple[tuple[int, ...], ...]
    singles: tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Job:
    outputs: Sequence[Output]
    kind: Kind | None  # None: `arguments` holds the result, to be broadcast
    arguments: list[Any]
    chunk: int = 0  # if not 0, the program draws so many elements a call
    start: int = 0  # which argument takes the chunk's first index

    @property
    def size(self) -> int:
        return sum(output.size for output in self.outputs)


def default_device() -> Any:
    device = jax.config.jax_default_device
    return (
        jax.local_devices(backend=device)[0]
        if isinstance(device, str | None)
        else device
    )


def _lone_cpu(sharding: Any) -> Any:
    """The device, if the array goes to a single CPU of this process."""
    if sharding is not None and (
        len(sharding.device_set) > 1 or not sharding.is_fully_addressable
    ):
        return None
    (device,) = [default_device()] if sharding is None else sharding.device_set
    return device if device.platform == "cpu" else None


class Template:
    """How to make some values, for any contents of the placeholders they depend on."""

    def __init__(
        self, values: Sequence[Value], shardings: Sequence[Any], limit: float = math.inf
    ) -> None:
        self._outputs = [
            Output(v.shape, v.dtype, s) for v, s in zip(values, shardings, strict=True)
        ]
        self._chunk, self._start = 0, Value((), np.dtype(np.uint32))
        self._kind: Kind | None = None
        placements = tuple(map(with_auto_axes, shardings))
        if len(values) == 1:
            (value,), device = values, _lone_cpu(shardings[0])
            simple = simplified(value)
            is_cheap = device or value.size <= _SMALL or simple.shape == value.shape
            if simple.node is None and is_cheap:
                self.sources = [simple]
                return
            size = _SMALL_CHUNK if value.size <= 4 * _SMALL_CHUNK else _LARGE_CHUNK
            chunk = (
                chunk_of(value, size, self._start) if device and value.size else None
            )
            if chunk is None:
                values = [repeated(simple, value.shape)]
            else:
                values, self._chunk = [chunk], size if chunk.shape else value.size
                placements = (jax.sharding.make_single_device_sharding(device),)
        program, self.sources = cut(values, limit)
        is_sharded = any(
            each is not None and not each.is_fully_replicated for each in shardings
        )
        if (
            is_sharded
            and program.is_local
            and any(op.name == "concatenate" for op, _ in program.steps)
        ):
            program, self.sources = cut(
                [without_concatenation(each) for each in values]
            )
        packs: dict[Any, list[int]] = defaultdict(list)
        singles: list[int] = []
        for number, source in enumerate(self.sources):
            is_number = not source.shape and not is_key_dtype(source.dtype)
            (
                packs[source.dtype]
                if is_number and source is not self._start
                else singles
            ).append(number)
        self._kind = Kind(
            program, placements, tuple(map(tuple, packs.values())), tuple(singles)
        )

    def needs(self, placeholder: Value) -> bool:
        return placeholder in self.sources

    def job(self, contents: Mapping[Value, Any]) -> Job:
        supplied = {self._start: np.uint32(0), **contents}
        data = [
            each.data if each.data is not None else supplied[each]
            for each in self.sources
        ]
        kind = self._kind
        if kind is None:
            return Job(self._outputs, None, data)
        arguments = [
            np.array([data[n] for n in pack], self.sources[pack[0]].dtype)
            for pack in kind.packs
        ]
        start = 0
        for number in kind.singles:
            if self.sources[number] is self._start:
                start = len(arguments)
            arguments.append(
                _beside(data[number], self.sources[number], self._outputs, kind)
            )
        return Job(self._outputs, kind, arguments, self._chunk, start)


def _beside(data: Any, source: Value, outputs: Sequence[Output], kind: Kind) -> Any:
    """An argument where the program runs: sharded like the result, or on the host."""
    if is_key_dtype(source.dtype):
        return data
    if isinstance(data, jax.Array) and (len(outputs), source.shape) == (
        1,
        outputs[0].shape,
    ):
        return jax.device_put(data, kind.shardings[0])
    return np.asarray(data, source.dtype)
