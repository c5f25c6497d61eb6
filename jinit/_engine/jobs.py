"""Deciding how a value gets made: filled, drawn in chunks, or by its own program."""

import copy
import dataclasses
import math
from collections import ChainMap, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jinit._core.geometry import Shape
from jinit._core.sharding import in_device_memory, with_auto_axes
from jinit._engine.joining import without_concatenation
from jinit._engine.pointwise import (
    can_index,
    chunk_of,
    repeated,
    simplified,
    with_quick_erf_inv,
)
from jinit._engine.values import Program, Value, cut, next_serial
from jinit._random.keys import is_key_dtype
from jinit._random.sampling import SMALL_SIZE

# Up to this size, sending an array to a device is quicker than compiling its fill.
_SMALL = 2**16
_SMALL_CHUNK, _LARGE_CHUNK = 2**13, 2**18

Inputs: TypeAlias = tuple[int, ...]  # some inputs of a program, by number


@dataclasses.dataclass(frozen=True)
class Output:
    shape: Shape
    dtype: Any
    sharding: Any  # None: the default device, uncommitted

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class CompileUnit:
    """All that an executable depends on. Jobs with equal units share one."""

    program: Program
    shardings: tuple[Any, ...]
    # The inputs that travel together as one vector, and those that travel alone.
    packs: tuple[Inputs, ...]
    singles: Inputs


@dataclasses.dataclass(eq=False)
class Job:
    outputs: Sequence[Output]
    unit: CompileUnit | None  # None: `arguments` holds the result, to be broadcast
    arguments: list[Any]
    chunk: int = 0  # if not 0, the program draws so many elements a call
    start: int = 0  # which argument takes the chunk's first index
    by_products: int = 0  # so many of the last outputs only feed other jobs
    serial: int = dataclasses.field(default_factory=next_serial)

    @property
    def waits_for(self) -> list["Pending"]:
        return [each for each in self.arguments if isinstance(each, Pending)]

    @property
    def size(self) -> int:
        return sum(output.size for output in self.outputs)


class Pending(NamedTuple):
    """An argument that an earlier job makes."""

    job: Job
    output: int


def default_device() -> Any:
    device = jax.config.jax_default_device
    if isinstance(device, str | None):
        return jax.local_devices(backend=device)[0]
    return device


def _lone_cpu(sharding: Any) -> Any:
    """The device, if the array goes to a single CPU of this process."""
    if sharding is not None and (
        len(sharding.device_set) > 1 or not sharding.is_fully_addressable
    ):
        return None
    (device,) = [default_device()] if sharding is None else sharding.device_set
    return device if device.platform == "cpu" else None


def _joins_across_devices(program: Program, shardings: Sequence[Any]) -> bool:
    """Whether only a concatenation keeps each device from making its own shard."""
    is_sharded = any(each and not each.is_fully_replicated for each in shardings)
    joins = any(op.name == "concatenate" for op, _ in program.steps)
    return is_sharded and joins and program.is_local


def _chunk_size(size: int) -> int:
    return _SMALL_CHUNK if size <= SMALL_SIZE else _LARGE_CHUNK


class Template:
    """How to make some values, for any contents of the placeholders they depend on."""

    def __init__(
        self,
        values: Sequence[Value],
        shardings: Sequence[Any],
        is_stage: bool = False,
        is_tied: bool = False,
    ) -> None:
        """A stage's placeholders are pending, and later ones may magnify its errors.

        A tied value must agree to the last bit with another that repeats its draw.
        """
        self._is_stage = is_stage
        self._outputs = [
            Output(v.shape, v.dtype, s) for v, s in zip(values, shardings, strict=True)
        ]
        self._chunk, self._start = 0, Value((), np.dtype(np.uint32))
        self._unit: CompileUnit | None = None
        self.sources: list[Value]
        placements = tuple(map(with_auto_axes, shardings))
        if len(values) == 1:
            (value,), cpu = values, _lone_cpu(shardings[0])
            simple = simplified(value)
            is_cheap = cpu or value.size <= _SMALL or simple.shape == value.shape
            if simple.node is None and is_cheap:
                self.sources = [simple]
                return
            if not (is_stage or is_tied):
                simple = with_quick_erf_inv(simple)
            values = [repeated(simple, value.shape)]
            if cpu and (chunk := self._plan_chunks(values[0])) is not None:
                values = [chunk]
                placements = (jax.sharding.make_single_device_sharding(cpu),)
        program, self.sources = cut(values)
        if _joins_across_devices(program, shardings):
            program, self.sources = cut(list(map(without_concatenation, values)))
        self._unit = CompileUnit(program, placements, *self._packs_and_singles())

    def _plan_chunks(self, value: Value) -> Value | None:
        """One chunk of the value, if it can be drawn a chunk at a time."""
        size = _chunk_size(value.size)
        chunk = chunk_of(value, size, self._start) if value.size else None
        if chunk is not None:
            # A scalar fills the whole leaf in one call.
            self._chunk = size if chunk.shape else value.size
        return chunk

    def _packs_and_singles(self) -> tuple[tuple[Inputs, ...], Inputs]:
        packs: dict[Any, list[int]] = defaultdict(list)
        singles = []
        for number, source in enumerate(self.sources):
            is_late = source is self._start or (self._is_stage and source.data is None)
            if source.shape or is_key_dtype(source.dtype) or is_late:
                singles.append(number)
            else:
                packs[source.dtype].append(number)
        return tuple(map(tuple, packs.values())), tuple(singles)

    def needs(self, placeholder: Value) -> bool:
        return placeholder in self.sources

    def for_shape(self, shape: Shape) -> "Template | None":
        """The same run of chunks, cut off at another size. None if it can't serve."""
        size = math.prod(shape)
        is_alike = size > 1 and self._chunk == _chunk_size(size)
        if not (is_alike and can_index(size, self._chunk)):
            return None
        other = copy.copy(self)
        other._outputs = [dataclasses.replace(self._outputs[0], shape=shape)]
        return other

    def job(self, contents: dict[Value, Any]) -> Job:
        supplied = ChainMap({self._start: np.uint32(0)}, contents)
        data = [
            each.data if each.data is not None else supplied[each]
            for each in self.sources
        ]
        unit = self._unit
        if unit is None:
            return Job(self._outputs, None, data)
        arguments = [
            np.array([data[n] for n in pack], self.sources[pack[0]].dtype)
            for pack in unit.packs
        ]
        start = 0
        for number in unit.singles:
            if self.sources[number] is self._start:
                start = len(arguments)
            arguments.append(self._argument(data[number], self.sources[number], unit))
        return Job(self._outputs, unit, arguments, self._chunk, start)

    def _argument(self, data: Any, source: Value, unit: CompileUnit) -> Any:
        """`data` where the program runs: sharded like the result, or on the host."""
        if is_key_dtype(source.dtype) or isinstance(data, Pending):
            return data
        is_like_result = [source.shape] == [output.shape for output in self._outputs]
        if isinstance(data, jax.Array) and is_like_result:
            return in_device_memory(jax.device_put(data, unit.shardings[0]))
        return np.asarray(data, source.dtype)
