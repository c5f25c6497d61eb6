"""Decides how a value gets made, and describes that as a job.

There are three ways, of which the first that fits is taken:

- A known array, or a fill with one number, needs no program. It is copied.
- An elementwise draw on one CPU is made in chunks of a fixed size. Its program doesn't
  depend on the leaf's shape, so all leaves with that distribution share it. On one
  accelerator the same holds for small leaves, whose chunks are drawn in a batch.
- Anything else gets a program for its own shape and sharding.
"""

import copy
import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jinit._core.geometry import Shape
from jinit._core.sharding import in_device_memory, with_auto_axes
from jinit._engine.graph import Program, Value, cut, to_numpy, upstream
from jinit._engine.joining import without_concatenation
from jinit._engine.pointwise import (
    chunk_in_halves,
    chunk_of,
    repeated,
    simplified,
    with_quick_erf_inv,
)
from jinit._jax.primitives import TRANSCENDENTAL, Prim
from jinit._random.keys import from_host, is_key_dtype
from jinit._random.sampling import SMALL_SIZE

# Up to this size, sending an array to a device is quicker than compiling its fill.
_MAX_SENT_FILL = 2**16
_SMALL_CHUNK, _LARGE_CHUNK = 2**13, 2**18
# In a batch: the elements of a chunk, and the most that a leaf may have.
BATCHED_CHUNK, MAX_BATCHED_LEAF = 2**11, 2**22


@dataclasses.dataclass(frozen=True)
class CompileUnit:
    """All that an executable depends on. Jobs with equal units share one.

    Each argument slows a call, so scalars of one dtype are packed into a vector. The
    executable takes the packs first, and then the other inputs of the program.
    """

    program: Program
    shardings: tuple[Any, ...]  # of its results
    packs: tuple[tuple[int, ...], ...]  # the program's inputs, by number
    singles: tuple[int, ...]

    def __call__(self, *arguments: Any) -> list[Any]:
        """Runs the program on an executable's packed scalars and raw keys."""
        inputs = dict(zip(self.singles, arguments[len(self.packs) :], strict=True))
        for pack, vector in zip(self.packs, arguments, strict=False):
            for position, number in enumerate(pack):
                inputs[number] = lax.index_in_dim(vector, position, keepdims=False)
        for number, (_, dtype) in enumerate(self.program.inputs):
            inputs[number] = from_host(inputs[number], dtype)
        return self.program(*(inputs[number] for number in sorted(inputs)))


@dataclasses.dataclass(eq=False)
class Job:
    """A program with its arguments, and the arrays to make with it."""

    # With no sharding, an output goes to the default device, uncommitted.
    outputs: Sequence[jax.ShapeDtypeStruct]
    unit: CompileUnit | None  # None: copy or broadcast the one argument
    arguments: list[Any]
    # The numbers of the leaves that the first outputs are. The rest feed later jobs.
    leaves: Sequence[int]
    # If not 0, a call gives so many elements, from the index in the last argument on.
    chunk_size: int = 0
    is_batched: bool = False  # whether its chunks are drawn with those of other jobs

    @property
    def waits_for(self) -> list["JobOutput"]:
        """Those of its arguments that earlier jobs make."""
        return [value for value in self.arguments if isinstance(value, JobOutput)]

    @property
    def size(self) -> int:
        """How many elements it makes."""
        return sum(output.size for output in self.outputs)


class JobOutput(NamedTuple):
    """An argument that an earlier job makes."""

    job: Job
    position: int


def default_device() -> Any:
    """The device on which JAX puts an array that has no sharding."""
    device = jax.config.jax_default_device
    if isinstance(device, str | None):
        return jax.local_devices(backend=device)[0]
    return device


def _is_on_one_device(sharding: Any) -> bool:
    """Whether an array with this sharding, or with none, is on one local device."""
    if sharding is None:
        return True
    return len(sharding.device_set) == 1 and bool(sharding.is_fully_addressable)


def is_in_one_devices_memory(sharding: Any) -> bool:
    """Whether the array is on one device, and not offloaded to its host."""
    is_offloaded = sharding is not None and sharding.memory_kind == "pinned_host"
    return _is_on_one_device(sharding) and not is_offloaded


def _single_cpu(sharding: Any) -> Any:
    """The device, if the array goes to one CPU of this process, and else None."""
    if not _is_on_one_device(sharding):
        return None
    (device,) = [default_device()] if sharding is None else sharding.device_set
    return device if device.platform == "cpu" else None


def _can_be_batched(size: int, sharding: Any) -> bool:
    """Whether this is a small leaf in the memory of one accelerator."""
    is_on_accelerator = is_in_one_devices_memory(sharding) and not _single_cpu(sharding)
    return is_on_accelerator and 1 < size <= MAX_BATCHED_LEAF


def _chunk_size(size: int) -> int:
    """The chunks for a leaf of this size, or 0 if it is empty or too large for them."""
    chunk_size = _SMALL_CHUNK if size <= SMALL_SIZE else _LARGE_CHUNK
    # The end of the last chunk must have an index of 32 bits.
    return chunk_size if 0 < size < 2**32 - chunk_size else 0


def _joins_across_devices(program: Program, shardings: Sequence[Any]) -> bool:
    """Whether only a concatenation keeps each device from making its own shard."""
    given = [sharding for sharding in shardings if sharding is not None]
    is_sharded = not all(sharding.is_fully_replicated for sharding in given)
    joins = any(op.name == Prim.CONCATENATE for op, _ in program.steps)
    return is_sharded and joins and program.is_local


class JobTemplate:
    """How to make some values, whatever their placeholders will hold.

    Making a template picks one of the three ways above. `job` then fills it in.

    A large normal draw gets a quicker `erf_inv`, which may change a last bit. Two kinds
    of job do without that:

    - One that `is_tied` repeats a draw of another job, and must agree with it.
    - One that `is_stage` feeds later jobs, which may magnify the difference. Its own
      placeholders are the outputs of earlier jobs.
    """

    def __init__(
        self,
        values: Sequence[Value],
        shardings: Sequence[Any],
        *,
        is_tied: bool = False,
        is_stage: bool = False,
    ) -> None:
        self._outputs = [
            jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding)
            for value, sharding in zip(values, shardings, strict=True)
        ]
        self._unit: CompileUnit | None = None
        self._chunk_size = 0
        self._is_batched = False
        self._chunk_start = Value((), np.dtype(np.uint32), data=np.uint32(0))
        self.sources: list[Value]  # the known values and placeholders that it takes

        if len(values) == 1:
            value, cpu = values[0], _single_cpu(shardings[0])
            simple = simplified(value)
            # Known data needs no program, except a large fill on an accelerator.
            is_whole = simple.shape == value.shape
            if simple.step is None and (
                is_whole or cpu or value.size <= _MAX_SENT_FILL
            ):
                self.sources = [simple]
                return
            if not (is_tied or is_stage):
                simple = with_quick_erf_inv(simple)
            values = [repeated(simple, value.shape)]

            # The size of a chunk, or 0 where the leaf is not made in chunks.
            size = _chunk_size(value.size) if cpu else 0
            is_draw = bool(simple.shape)  # and not a fill
            if is_draw and not is_stage and _can_be_batched(value.size, shardings[0]):
                size = BATCHED_CHUNK
            chunk = self._chunk(values[0], size) if size else None
            if chunk is not None:
                # A scalar fills the whole leaf in one call.
                self._chunk_size = size if chunk.shape else value.size
                values = [chunk]
                self._is_batched = not cpu
                if cpu:
                    shardings = [jax.sharding.make_single_device_sharding(cpu)]

        program, self.sources = cut(values)
        if _joins_across_devices(program, shardings):
            program, self.sources = cut(list(map(without_concatenation, values)))
        self._unit = self._compile_unit(program, shardings, is_stage)

    def _chunk(self, value: Value, size: int) -> Value | None:
        """So many of a value's elements, or None if it is not elementwise."""
        if size == _LARGE_CHUNK and value.dtype == np.float32:
            # In halves, LLVM may fail to vectorize a loop that calls these functions.
            names = {step.op.name for step in upstream([value])}
            if names.isdisjoint(TRANSCENDENTAL):
                return chunk_in_halves(value, size, self._chunk_start)
        return chunk_of(value, (size,), self._chunk_start)

    def _compile_unit(
        self, program: Program, shardings: Sequence[Any], is_stage: bool
    ) -> CompileUnit:
        """Sorts the program's inputs into packs of scalars, and single arguments."""
        packs: dict[Any, tuple[int, ...]] = defaultdict(tuple)  # by dtype
        singles = []
        for number, source in enumerate(self.sources):
            is_job_output = is_stage and source.data is None
            if source.shape or is_key_dtype(source.dtype) or is_job_output:
                singles.append(number)
            elif source is not self._chunk_start:
                packs[source.dtype] += (number,)
        if self._chunk_start in self.sources:
            singles.append(self.sources.index(self._chunk_start))
        auto_shardings = tuple(map(with_auto_axes, shardings))
        return CompileUnit(
            program, auto_shardings, tuple(packs.values()), tuple(singles)
        )

    def for_shape(self, shape: Shape) -> "JobTemplate | None":
        """A template that draws the same chunks for another shape, if they suit it."""
        size = math.prod(shape)
        suits = size > 1 and 0 < self._chunk_size == _chunk_size(size)
        if self._is_batched:
            suits = _can_be_batched(size, self._outputs[0].sharding)
        if not suits:
            return None
        other = copy.copy(self)
        other._outputs = [self._outputs[0].update(shape=shape)]
        return other

    def job(self, leaves: Sequence[int], contents: Mapping[Value, Any]) -> Job:
        """The job for these leaves. A placeholder holds an array or a `JobOutput`."""
        data = [contents.get(source, source.data) for source in self.sources]
        unit = self._unit
        if unit is None:
            return Job(self._outputs, None, data, leaves)
        arguments = []
        for pack in unit.packs:
            scalars = [data[number] for number in pack]
            arguments.append(np.array(scalars, self.sources[pack[0]].dtype))
        for number in unit.singles:
            arguments.append(self._argument(data[number], self.sources[number], unit))
        return Job(
            self._outputs, unit, arguments, leaves, self._chunk_size, self._is_batched
        )

    def _argument(self, data: Any, source: Value, unit: CompileUnit) -> Any:
        """`data` as the program takes it: sharded like the result, or on the host."""
        if is_key_dtype(source.dtype) or isinstance(data, JobOutput):
            return data
        is_like_result = [source.shape] == [output.shape for output in self._outputs]
        if isinstance(data, jax.Array) and is_like_result:
            return in_device_memory(jax.device_put(data, unit.shardings[0]))
        return to_numpy(data, source.dtype)
