"""Turns the draws of a plan into arrays.

Normally each draw becomes a job for the engine. It is traced with placeholders for its
key and its numbers, so one trace serves all leaves of a kind. A draw that copies from a
checkpoint is read first, one leaf at a time. Under the caller's own `jit` or `vmap` the
engine can't run, and the draw joins the caller's trace instead.
"""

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
from jinit._core.draws import Draw, Slot, sample
from jinit._core.errors import in_context
from jinit._core.sharding import sharded_call
from jinit._display.progress import Progress
from jinit._engine.graph import Value
from jinit._engine.interpreter import interpret, placeholder
from jinit._engine.jobs import Job, JobTemplate
from jinit._engine.runner import run
from jinit._jax.jaxprs import can_replay
from jinit._random.keys import path_key, path_keys_on_host
from jinit._random.sampling import SMALL_SIZE
from jinit._rules.planned import PlannedLeaf

# What an initializer raises under a trace if it needs a real key, as NumPy code does.
_UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@dataclasses.dataclass(frozen=True)
class LeafDraw:
    """A draw, and the leaf that it is for."""

    number: int
    path: str
    planned: PlannedLeaf
    draw: Draw  # the plan's, or the same with its checkpoint read
    spec: jax.ShapeDtypeStruct
    old: Any  # the leaf's present values, if the draw reads them

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Says in any error which leaf was being made. The error keeps its type."""
        try:
            yield
        except Exception as error:
            rule = next(part.rule for part in self.planned.parts if part.changes)
            context = f"{self.path!r}, under {rule!r}"
            if type(error) in (TypeError, ValueError):
                raise in_context(error, context) from error
            error.add_note(f"This happened while making {context}.")
            raise


def leaf_draws(
    plans: Mapping[int, PlannedLeaf], values: Sequence[Any], shardings: Sequence[Any]
) -> list[LeafDraw]:
    """The draws in `plans`. `values` are the present ones, by the leaves' numbers."""
    leaves = []
    for number, planned in plans.items():
        param, draw = planned.param, planned.draw
        if draw is not None:
            spec = jax.ShapeDtypeStruct(
                param.shape, param.dtype, sharding=shardings[number]
            )
            old = values[number] if draw.traits.reads_old else None
            leaves.append(LeafDraw(number, param.path, planned, draw, spec, old))
    return leaves


def _sample(spec: jax.ShapeDtypeStruct, draw: Draw, key: Any, old: Any) -> jax.Array:
    return sample(draw, key, Slot(spec.shape, spec.dtype, old))


_jitted_sample = jax.jit(_sample, static_argnums=0)


def draw_in_trace(key: jax.Array, leaf: LeafDraw) -> Any:
    """Draws a leaf as part of the caller's trace."""
    fill = functools.partial(_jitted_sample, leaf.spec)
    leaf_key = path_key(key, leaf.path)
    with leaf.naming_errors():
        draw = as_constants(leaf.draw)
        return sharded_call(fill, leaf.spec.sharding, draw, leaf_key, leaf.old)


def draw_jobs(key: jax.Array, leaves: Sequence[LeafDraw]) -> list[Job]:
    """A job for each of these leaves, except those that `load_leaves` makes."""
    leaves = [leaf for leaf in leaves if not is_lazy(leaf.draw)]
    keys = path_keys_on_host(key, [leaf.path for leaf in leaves])
    return list(map(_JobMaker(key).job, leaves, keys))


def load_leaves(
    key: jax.Array, leaves: Sequence[LeafDraw], progress: Progress
) -> dict[int, jax.Array]:
    """Makes those of the leaves that copy from a checkpoint. They go by their numbers.

    Each is finished before the next is read, so one source is in memory at a time.
    """
    leaves = [leaf for leaf in leaves if is_lazy(leaf.draw)]
    if leaves:
        progress.stage("loading", sum(leaf.spec.size for leaf in leaves))
    keys = path_keys_on_host(key, [leaf.path for leaf in leaves])
    maker, arrays = _JobMaker(key), {}
    try:
        with jax.set_mesh(None), jax.disable_jit(False):
            for leaf, key_data in zip(leaves, keys, strict=True):
                arrays[leaf.number] = _load_leaf(leaf, key_data, maker)
                progress.advance(leaf.spec.size)
    finally:
        # A file stays open from leaf to leaf, since opening it parses its header.
        close_files()
    return arrays


def _load_leaf(leaf: LeafDraw, key_data: Any, maker: "_JobMaker") -> jax.Array:
    """Reads what a leaf copies. If that isn't the whole leaf, draws the rest."""
    spec = leaf.spec
    with leaf.naming_errors():
        if _is_plain_copy(leaf.draw) and leaf.draw.values.is_on_host:
            return load(leaf.draw.values, spec.dtype, spec.sharding)
        draw = loaded(leaf.draw, spec.shape, spec.sharding)
    job = maker.job(dataclasses.replace(leaf, draw=draw), key_data)
    return run([job], Progress("", False))[leaf.number].block_until_ready()


def _is_plain_copy(draw: Draw) -> TypeGuard[Copy]:
    """Whether a draw copies the whole leaf, and draws nothing."""
    return isinstance(draw, Copy) and draw.rest is None


class _TracedDraw(NamedTuple):
    """One trace of a draw, which serves every leaf of that kind."""

    placeholders: list[Value]  # for the draw's numbers, the key and the old values
    template: JobTemplate

    def job(self, number: int, *arguments: Any) -> Job:
        """The job for one leaf, with `arguments` in place of the placeholders."""
        contents = zip(self.placeholders, jax.tree.leaves(arguments), strict=True)
        return self.template.job([number], dict(contents))


class _JobMaker:
    """Makes the jobs for draws, and traces each kind of draw once."""

    def __init__(self, key: jax.Array) -> None:
        self._key = key
        self._traces: dict[Any, _TracedDraw | None] = {}
        self._traces_for_any_shape: dict[Any, _TracedDraw | None] = {}

    def job(self, leaf: LeafDraw, key_data: Any) -> Job:
        """The job for a leaf, given the raw words of its own key."""
        draw, spec = leaf.draw, leaf.spec
        if _is_plain_copy(draw) and draw.values.dtype == spec.dtype:
            return Job([spec], None, [draw.values], [leaf.number])
        kind = (structure_of(draw), spec)
        if kind not in self._traces:
            self._traces[kind] = self._trace(leaf) if can_replay() else None
        traced = self._traces[kind]
        if traced is not None:
            return traced.job(leaf.number, draw, key_data, leaf.old)
        # It can't be traced, so it is drawn here, and the job only places it.
        leaf_key = path_key(self._key, leaf.path)
        with leaf.naming_errors():
            array = _sample(spec, draw, leaf_key, leaf.old)
        return Job([spec], None, [array], [leaf.number])

    def _trace(self, leaf: LeafDraw) -> _TracedDraw | None:
        """Traces a draw, unless an earlier trace for another shape will do."""
        draw, spec = leaf.draw, leaf.spec
        if not draw.is_shapeless or any(map(np.ndim, jax.tree.leaves(draw))):
            return _trace_leaf(leaf, self._key.dtype)
        kind = (structure_of(draw), spec.dtype, spec.sharding, spec.size > SMALL_SIZE)
        earlier = self._traces_for_any_shape.get(kind)
        template = earlier.template.for_shape(spec.shape) if earlier else None
        if earlier and template:
            return earlier._replace(template=template)
        self._traces_for_any_shape[kind] = _trace_leaf(leaf, self._key.dtype)
        return self._traces_for_any_shape[kind]


def _trace_leaf(leaf: LeafDraw, key_dtype: Any) -> _TracedDraw | None:
    """Traces a leaf's draw for its shape. None if it needs a real key."""
    jaxpr = None
    with leaf.naming_errors(), contextlib.suppress(*_UNTRACEABLE):
        jaxpr = _jaxpr_of(leaf.draw, key_dtype, leaf.old, leaf.spec)
    if jaxpr is None:
        return None
    placeholders = list(map(placeholder, jaxpr.in_avals))
    with jax.set_mesh(None):
        values = interpret(jaxpr, placeholders, [True])
        template = JobTemplate(values, [leaf.spec.sharding])
    return _TracedDraw(placeholders, template)


def _jaxpr_of(draw: Draw, key_dtype: Any, old: Any, spec: jax.ShapeDtypeStruct) -> Any:
    """The jaxpr of a draw, as a function of its numbers, its key and the old values."""

    def without_sharding(value: Any) -> Any:
        if isinstance(value, jax.Array):
            return jax.ShapeDtypeStruct(value.shape, value.dtype)
        return value

    key = jax.ShapeDtypeStruct((), key_dtype)
    inputs = jax.tree.map(without_sharding, (draw, key, old))
    with jax.set_mesh(None):
        # A new function each time, or JAX would answer from its cache.
        return jax.make_jaxpr(lambda *args: _sample(spec, *args))(*inputs)
