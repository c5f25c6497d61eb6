"""Carrying out plans: as compiled jobs, or inside the caller's own trace."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import jax
import numpy as np

from jinit._apply.assembly import structure_of
from jinit._checkpoints.copying import Copy
from jinit._checkpoints.files import close_files
from jinit._checkpoints.loading import as_constants, is_lazy, load, loaded
from jinit._core.distributions import Normal
from jinit._core.draws import Draw, Slot, sample
from jinit._core.errors import in_context
from jinit._core.sharding import sharded_call
from jinit._display.progress import Progress
from jinit._engine.ahead import blank_key
from jinit._engine.interpreter import interpret, unknown
from jinit._engine.jobs import Job, Output, Template
from jinit._engine.runner import place, run
from jinit._engine.values import Value
from jinit._jax.jaxprs import can_replay
from jinit._random.keys import is_key_dtype, path_key, path_keys_on_host, to_host
from jinit._random.sampling import SMALL_SIZE
from jinit._rules.planned import PlannedLeaf

_UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@contextlib.contextmanager
def _naming(planned: PlannedLeaf) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        rule = next(part.rule for part in planned.parts if part.changes)
        raise in_context(error, f"{planned.param.path!r}, under {rule!r}") from error


def _fill(output: Output, draw: Draw, key: Any, old: Any) -> jax.Array:
    return sample(draw, key, Slot(output.shape, output.dtype, old))


def _old_if_read(planned: PlannedLeaf, old: Any) -> Any:
    assert planned.draw is not None
    return old if planned.draw.traits.reads_old else None


@functools.partial(jax.jit, static_argnums=(3, 4))
def _traced_fill(draw: Draw, key: Any, old: Any, shape: Any, dtype: Any) -> jax.Array:
    return sample(draw, key, Slot(shape, dtype, old))


def draw_in_trace(key: jax.Array, planned: PlannedLeaf, old: Any, sharding: Any) -> Any:
    leaf = planned.param
    fill = functools.partial(_traced_fill, shape=leaf.shape, dtype=leaf.dtype)
    with _naming(planned):
        assert planned.draw is not None
        draw = as_constants(planned.draw)
        inputs = (draw, path_key(key, leaf.path), _old_if_read(planned, old))
        return sharded_call(fill, sharding, *inputs)


class _Traced(NamedTuple):
    """One trace of a kind of leaf, which serves every leaf of that kind."""

    placeholders: list[Value]
    template: Template

    def job(self, draw: Draw, key_data: Any, old: Any) -> Job:
        arguments = jax.tree.leaves((draw, key_data, old))
        return self.template.job(dict(zip(self.placeholders, arguments, strict=True)))


def _traced(draw: Draw, key_dtype: Any, old: Any, output: Output) -> _Traced:
    key = jax.ShapeDtypeStruct((), key_dtype)
    inputs = jax.tree.map(_abstract, (draw, key, old))

    def trace() -> Any:
        return jax.make_jaxpr(lambda *args: _fill(output, *args))(*inputs)

    with jax.set_mesh(None):
        jaxpr = trace()
        placeholders = [unknown(aval) for aval in jaxpr.in_avals]
        template = Template(interpret(jaxpr, placeholders, [True]), [output.sharding])
        (key_placeholder,) = (v for v in placeholders if is_key_dtype(v.dtype))
        if jaxpr.consts and not template.needs(key_placeholder):
            _check_repeats(jaxpr.consts, trace().consts)
    return _Traced(placeholders, template)


def normal_job() -> Job:
    """A large leaf from a plain normal, as most recipes draw them."""
    draw, output = Normal(0.0, 1.0), Output((1024, 1024), np.dtype(np.float32), None)
    key, key_data = blank_key()
    return _traced(draw, key.dtype, None, output).job(draw, key_data, None)


def _check_repeats(first: Sequence[Any], second: Sequence[Any]) -> None:
    for a, b in zip(first, second, strict=True):
        if a is not b and to_host(a).tobytes() != to_host(b).tobytes():
            raise ValueError(
                "The initializer is random but ignores its key, as with np.random, so "
                "all leaves of a shape would be equal. "
                "Draw from the key with jax.random."
            )


def _abstract(value: Any) -> Any:
    return (
        jax.ShapeDtypeStruct(value.shape, value.dtype)
        if isinstance(value, jax.Array)
        else value
    )


class _Jobs:
    def __init__(self, key: jax.Array) -> None:
        self._key = key
        self._traces: dict[Any, _Traced] = {}
        self._shapeless: dict[Any, _Traced] = {}
        self._unread = 0

    def job(self, planned: PlannedLeaf, key_data: Any, old: Any, output: Output) -> Job:
        draw = planned.draw
        assert draw is not None
        if is_lazy(draw):
            self._unread += 1
            read = functools.partial(self._read, planned, key_data, old, output)
            return Job([output], None, [read])
        if _is_plain_copy(draw) and draw.values.dtype == output.dtype:
            return Job([output], None, [draw.values])
        kind, traces = (structure_of(draw), output), self._traces
        with _naming(planned):
            if kind not in traces and can_replay():
                # An initializer built on NumPy needs a real key, and gets one below.
                with contextlib.suppress(*_UNTRACEABLE):
                    traces[kind] = self._trace(draw, old, output)
            if kind not in traces:
                leaf_key = path_key(self._key, planned.param.path)
                return Job([output], None, [_fill(output, draw, leaf_key, old)])
        return traces[kind].job(draw, key_data, old)

    def _trace(self, draw: Draw, old: Any, output: Output) -> _Traced:
        if not draw.is_shapeless or any(map(np.ndim, jax.tree.leaves(draw))):
            return _traced(draw, self._key.dtype, old, output)
        kind = (
            structure_of(draw),
            output.dtype,
            output.sharding,
            output.size > SMALL_SIZE,
        )
        earlier = self._shapeless.get(kind)
        if earlier and (template := earlier.template.for_shape(output.shape)):
            return earlier._replace(template=template)
        self._shapeless[kind] = _traced(draw, self._key.dtype, old, output)
        return self._shapeless[kind]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """A file stays open from leaf to leaf, since opening it parses its header."""
        is_needed = False
        try:
            yield
            self._unread -= 1
            is_needed = self._unread > 0
        finally:
            if not is_needed:
                close_files()

    def _read(
        self, planned: PlannedLeaf, key_data: Any, old: Any, output: Output
    ) -> jax.Array:
        """Runs at the leaf's turn, so that one leaf's source is in memory at a time."""
        draw = planned.draw
        assert draw is not None
        with _naming(planned), self._reading():
            if _is_plain_copy(draw) and draw.values.is_on_host:
                return load(draw.values, output.dtype, output.sharding)
            draw = loaded(draw, output.shape, output.sharding)
        job = self.job(dataclasses.replace(planned, draw=draw), key_data, old, output)
        if job.unit is None:
            return place(job.arguments[0], output)
        ((array,),) = run([job], Progress("", False))
        return array.block_until_ready()


def _is_plain_copy(draw: Draw) -> TypeGuard[Copy]:
    return isinstance(draw, Copy) and draw.rest is None


def draw_jobs(
    key: jax.Array,
    plans: Mapping[int, PlannedLeaf],
    values: Sequence[Any],
    shardings: Sequence[Any],
) -> dict[int, Job]:
    """A job for each planned, by leaf number. `values` are the present ones."""
    keys = path_keys_on_host(key, [each.param.path for each in plans.values()])
    maker, jobs = _Jobs(key), {}
    for (number, planned), key_data in zip(plans.items(), keys, strict=True):
        output = Output(planned.param.shape, planned.param.dtype, shardings[number])
        old = _old_if_read(planned, values[number])
        jobs[number] = maker.job(planned, key_data, old, output)
    return jobs
