"""Carrying out plans: as compiled jobs, or inside the caller's own trace."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from jinit._apply.assembly import structure_of
from jinit._checkpoints.copying import Copy
from jinit._core.draws import Draw, Slot, sample
from jinit._core.errors import in_context
from jinit._core.sharding import sharded_call
from jinit._engine.interpreter import interpret, unknown
from jinit._engine.jobs import Job, Output, Template
from jinit._jax.jaxprs import can_replay
from jinit._random.keys import is_key_dtype, path_key, path_keys_on_host, to_host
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


def _fill(planned: PlannedLeaf, draw: Draw, key: Any, old: Any) -> jax.Array:
    return sample(draw, key, Slot(planned.param.shape, planned.param.dtype, old))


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
        inputs = (planned.draw, path_key(key, leaf.path), _old_if_read(planned, old))
        return sharded_call(fill, sharding, *inputs)


class _Traced:
    """One trace of a kind of leaf, which serves every leaf of that kind."""

    def __init__(
        self, planned: PlannedLeaf, key_dtype: Any, old: Any, sharding: Any
    ) -> None:
        key = jax.ShapeDtypeStruct((), key_dtype)
        inputs = jax.tree.map(_abstract, (planned.draw, key, old))

        def trace() -> Any:
            return jax.make_jaxpr(lambda *args: _fill(planned, *args))(*inputs)

        with jax.set_mesh(None):
            jaxpr = trace()
            self.placeholders = [unknown(aval) for aval in jaxpr.in_avals]
            self.template = Template(
                interpret(jaxpr, self.placeholders, [True]), [sharding]
            )
            (key_placeholder,) = (v for v in self.placeholders if is_key_dtype(v.dtype))
            if jaxpr.consts and not self.template.needs(key_placeholder):
                _check_repeats(jaxpr.consts, trace().consts)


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


def draw_jobs(
    key: jax.Array,
    plans: Mapping[int, PlannedLeaf],
    values: Sequence[Any],
    shardings: Sequence[Any],
) -> dict[int, Job]:
    """A job for each planned, by leaf number. `values` are the present ones."""
    keys = path_keys_on_host(key, [each.param.path for each in plans.values()])
    traces: dict[Any, _Traced] = {}
    jobs = {}
    for (number, planned), key_data in zip(plans.items(), keys, strict=True):
        leaf, draw, sharding = planned.param, planned.draw, shardings[number]
        assert draw is not None
        output = Output(leaf.shape, leaf.dtype, sharding)
        if (ready := _ready(draw, output)) is not None:
            jobs[number] = Job([output], None, [ready])
            continue
        old = _old_if_read(planned, values[number])
        kind = (structure_of(draw), output)
        with _naming(planned):
            if kind not in traces and can_replay():
                # An initializer built on NumPy needs a real key, and gets one below.
                with contextlib.suppress(*_UNTRACEABLE):
                    traces[kind] = _Traced(planned, key.dtype, old, sharding)
            if kind not in traces:
                leaf_key = path_key(key, leaf.path)
                jobs[number] = Job(
                    [output], None, [_fill(planned, draw, leaf_key, old)]
                )
                continue
        contents = zip(
            traces[kind].placeholders,
            jax.tree.leaves((draw, key_data, old)),
            strict=True,
        )
        jobs[number] = traces[kind].template.job(dict(contents))
    return jobs


def _ready(draw: Draw, output: Output) -> Any:
    """The finished values, if the leaf is a plain copy."""
    if (
        isinstance(draw, Copy)
        and draw.rest is None
        and draw.values.dtype == output.dtype
    ):
        return draw.values
    return None
