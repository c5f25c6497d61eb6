"""Draws many leaves of one distribution in a single pass.

On a CPU, one small program draws every leaf, chunk by chunk. That won't do inside the
caller's own `jit`, where all must be one program, nor on an accelerator, where every
call has a price. There the chunks of all the leaves are drawn at once under `vmap`, and
each leaf is then sliced out. So the compiler still sees each distribution only once.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinit._core.geometry import Shape
from jinit._engine.graph import Op, Program, Step, Value, cut, next_serial, upstream
from jinit._engine.jobs import BATCHED_CHUNK, MAX_BATCHED_LEAF, Job, JobTemplate
from jinit._engine.ops import Primitive, slice_at
from jinit._engine.pointwise import chunk_of, repeated, simplified
from jinit._jax.primitives import Prim
from jinit._random.keys import from_host
from jinit._random.threefry import fold_in_unrolled, is_threefry

# In elements. A batch is in memory beside its leaves until they are sliced out.
_MAX_BATCH = 2**26


@dataclasses.dataclass(frozen=True)
class _DrawTogether(Op):
    """Draws a leaf of each shape. Every operand has a row for each leaf."""

    draw_chunk: Callable[..., list[Any]]
    start_position: int  # which of its arguments is the index of a chunk's start
    shapes: tuple[Shape, ...]

    def __call__(self, *operands: Any) -> list[Any]:
        # The leaves lie end to end in one vector, each padded to whole chunks.
        sizes = [math.prod(shape) for shape in self.shapes]
        chunk_counts = [math.ceil(size / BATCHED_CHUNK) for size in sizes]
        chunk_counts[-1] += sum(chunk_counts) % 2  # so that there are two equal halves
        leaf_of_chunk = np.repeat(np.arange(len(sizes)), chunk_counts).reshape(2, -1)
        offsets = BATCHED_CHUNK * np.cumsum([0, *chunk_counts[:-1]])
        positions = BATCHED_CHUNK * np.arange(leaf_of_chunk.size).reshape(2, -1)
        starts = positions - offsets[leaf_of_chunk]  # of each chunk, within its leaf

        arguments = [rows[leaf_of_chunk] for rows in operands]
        arguments[self.start_position] = starts.astype(np.uint32)
        # Without a loop around the draw, XLA would compile it anew into each slice.
        (chunks,) = lax.map(lambda half: jax.vmap(self.draw_chunk)(*half), arguments)
        flat = lax.reshape(chunks, (chunks.size,))
        # With the offsets hidden from it, XLA can use one kernel for equal slices.
        hidden = lax.optimization_barrier(list(offsets.astype(np.int32)))
        return [
            lax.reshape(slice_at((size,), flat, offset), shape)
            for offset, size, shape in zip(hidden, sizes, self.shapes, strict=True)
        ]


def _batches(shapes: Mapping[Any, Shape]) -> list[list[Any]]:
    """Divides leaves into batches. Sorted by shape, full batches often repeat."""
    batches: list[list[Any]] = []
    room = 0
    for leaf in sorted(shapes, key=shapes.__getitem__):
        size = math.prod(shapes[leaf])
        if size > room:
            batches.append([])
            room = _MAX_BATCH
        batches[-1].append(leaf)
        room -= size
    return batches


def with_draws_batched(jobs: Sequence[Job]) -> list[Job]:
    """`jobs`, with those for an accelerator's small leaves joined into batches."""
    shapes_by_unit: dict[Any, dict[Job, Shape]] = defaultdict(dict)
    result = []
    for job in jobs:
        if job.is_batched:
            shapes_by_unit[job.unit][job] = job.outputs[0].shape
        else:
            result.append(job)
    for shapes in shapes_by_unit.values():
        result += map(_joined_job, _batches(shapes))
    return result


def _joined_job(jobs: Sequence[Job]) -> Job:
    """One job that makes the leaves of several, which all run the same program."""
    unit, specs = jobs[0].unit, [job.outputs[0] for job in jobs]
    assert unit is not None
    columns = map(np.stack, zip(*(job.arguments for job in jobs), strict=True))
    inputs = [Value(column.shape, column.dtype, data=column) for column in columns]
    step = Step(_DrawTogether(unit, -1, tuple(spec.shape for spec in specs)), inputs)
    values = [
        Value(spec.shape, spec.dtype, step, output) for output, spec in enumerate(specs)
    ]
    template = JobTemplate(values, [spec.sharding for spec in specs])
    return template.job([job.leaves[0] for job in jobs], {})


def compute_in_trace(
    values: Mapping[int, Value], contents: Mapping[Value, Any]
) -> dict[int, jax.Array]:
    """Computes leaves as part of the caller's trace. `contents` fills placeholders."""
    start = Value((), np.dtype(np.uint32), data=np.uint32(0))
    # For each program that draws a chunk, the sources of each leaf that it draws.
    draws: dict[Program, dict[int, list[Value]]] = defaultdict(dict)
    others = {}
    for number, value in values.items():
        first_serial = next_serial()
        chunk = None
        if 0 < value.size <= MAX_BATCHED_LEAF:
            chunk = chunk_of(value, (BATCHED_CHUNK,), start)
        if chunk is not None and chunk.shape:
            program, sources = cut([chunk], first_serial)
            draws[program][number] = sources
        else:
            others[number] = repeated(simplified(value), value.shape)

    evaluator = _BatchEvaluator(contents)
    program, sources = cut(list(others.values()))
    results = program(*map(evaluator.array, sources))
    arrays = dict(zip(others, map(jnp.asarray, results), strict=True))
    for program, sources_of in draws.items():
        evaluator.evaluate([value for row in sources_of.values() for value in row])
        for batch in _batches({number: values[number].shape for number in sources_of}):
            rows = [sources_of[number] for number in batch]
            shapes = tuple(values[number].shape for number in batch)
            draw = _DrawTogether(program, rows[0].index(start), shapes)
            drawn = draw(*map(evaluator.stacked, zip(*rows, strict=True)))
            arrays.update(zip(batch, drawn, strict=True))
    return arrays


def _quick_to_compile(op: Op) -> Callable[..., list[Any]]:
    """`op`, or if it derives Threefry keys, the same without JAX's loop."""
    if not (isinstance(op, Primitive) and op.partitionable):
        return op
    if op.name == Prim.RANDOM_FOLD_IN and is_threefry(op.key_dtype):
        return lambda key, data: [fold_in_unrolled(key, data)]
    if op.name == Prim.RANDOM_SPLIT and is_threefry(op.key_dtype):
        # A split folds in each new key's flat index.
        shape = op.param("shape")
        indices = np.arange(math.prod(shape)).reshape(shape)
        new_axes = range(-len(shape), 0)
        return lambda key: [fold_in_unrolled(jnp.expand_dims(key, new_axes), indices)]
    return op


class _BatchEvaluator:
    """Computes the keys and scales of many leaves. Equal steps share one `vmap`."""

    def __init__(self, contents: Mapping[Value, Any]) -> None:
        self._contents = contents
        # For each step that has run: the results of its group, and its row in them.
        self._rows: dict[Step | None, tuple[list[Any], int]] = {}

    def evaluate(self, values: Sequence[Value]) -> None:
        """Runs the steps that `values` need."""
        depths: dict[Step | None, int] = defaultdict(int)
        groups: dict[tuple[Any, ...], list[Step]] = defaultdict(list)
        for step in upstream(values):
            if step in self._rows:
                continue
            # Steps of one depth can't depend on each other.
            depth = 1 + max((depths[value.step] for value in step.inputs), default=0)
            depths[step] = depth
            types = tuple((value.shape, value.dtype) for value in step.inputs)
            kind = step.op if step.op.is_local and step.inputs else step
            groups[depth, kind, types].append(step)
        for group in sorted(groups, key=lambda group: group[0]):
            self._run(groups[group])

    def _run(self, steps: Sequence[Step]) -> None:
        """Runs steps that have the same op, and notes where each one's results are."""
        op = _quick_to_compile(steps[0].op)
        if len(steps) == 1:
            arrays = op(*map(self.array, steps[0].inputs))
            results = [jnp.expand_dims(array, 0) for array in arrays]
        else:
            columns = zip(*(step.inputs for step in steps), strict=True)
            results = jax.vmap(op)(*map(self.stacked, columns))
        for row, step in enumerate(steps):
            self._rows[step] = results, row

    def array(self, value: Value) -> Any:
        """The array of a value that is known, filled in or evaluated."""
        if value.step is not None:
            results, row = self._rows[value.step]
            return lax.index_in_dim(results[value.output], row, keepdims=False)
        if value.data is None:
            return self._contents[value]
        return from_host(value.data, value.dtype)

    def stacked(self, values: Sequence[Value]) -> Any:
        """These values' arrays as rows of one, in a single operation if possible."""
        first = values[0]
        if all(value is first for value in values):
            return lax.broadcast(self.array(first), [len(values)])
        if all(isinstance(value.data, np.ndarray) for value in values):
            return from_host(np.stack([value.data for value in values]), first.dtype)
        if all(value.step is not None for value in values):
            results = [self._rows[value.step][0][value.output] for value in values]
            if all(array is results[0] for array in results):
                rows = [self._rows[value.step][1] for value in values]
                return results[0][np.array(rows)]
        return jnp.stack(list(map(self.array, values)))
