"""Compiling each distinct program once, in parallel, and remembering it."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import jax
from jax import lax

from jinit._engine.jobs import CompileUnit, Job, Pending, default_device
from jinit._jax.xla import compile_for_wide_vectors
from jinit._random.keys import is_key_dtype

_CAPACITY = 512
_compiled: OrderedDict[Hashable, Future[Any]] = OrderedDict()
_lock = threading.Lock()


class LoweringError(ValueError):
    """A program needs context that it was cut from, such as a `shard_map`'s mesh."""


def _unpack(unit: CompileUnit, arguments: Sequence[Any]) -> list[Any]:
    inputs = dict(zip(unit.singles, arguments[len(unit.packs) :], strict=True))
    for pack, vector in zip(unit.packs, arguments, strict=False):
        for place, number in enumerate(pack):
            inputs[number] = lax.index_in_dim(vector, place, keepdims=False)
    return [
        jax.random.wrap_key_data(inputs[number], dtype=dtype)
        if is_key_dtype(dtype)
        else inputs[number]
        for number, (_, dtype) in enumerate(unit.program.inputs)
    ]


def _abstract(argument: Any) -> Any:
    if not isinstance(argument, Pending):
        return argument
    output = argument.job.outputs[argument.output]
    shaped = jax.ShapeDtypeStruct(output.shape, output.dtype)
    if is_key_dtype(output.dtype):
        return jax.eval_shape(jax.random.key_data, shaped)
    return shaped


def _lower(job: Job) -> Any:
    unit = job.unit
    assert unit is not None

    def initialize(*arguments: Any) -> list[Any]:
        return unit.program(*_unpack(unit, arguments))

    try:
        return jax.jit(initialize, out_shardings=list(unit.shardings)).lower(
            *map(_abstract, job.arguments)
        )
    except Exception as error:  # a primitive's lowering rule may raise anything
        raise LoweringError(
            f"This initializer cannot be compiled apart from its surroundings: {error}"
        ) from error


def _compile(lowered: Any, is_chunk: bool) -> Any:
    return compile_for_wide_vectors(lowered) if is_chunk else lowered.compile()


def _start(job: Job, pool: Executor | None) -> Future[Any]:
    if pool is not None:
        return pool.submit(_compile, _lower(job), bool(job.chunk))
    done: Future[Any] = Future()
    done.set_result(_compile(_lower(job), bool(job.chunk)))
    return done


def _remember(identity: Hashable, future: Future[Any]) -> Future[Any]:
    with _lock:
        _compiled[identity] = future
        if len(_compiled) > _CAPACITY:
            _compiled.popitem(last=False)
    return future


def _remembered(identity: Hashable) -> Future[Any] | None:
    """Its executable, also if another thread is compiling it just now."""
    with _lock:
        future = _compiled.get(identity)
        # One that is only queued is cancelled if its own init fails.
        if future is None or not (future.running() or future.done()):
            return None
        if future.done() and (future.cancelled() or future.exception()):
            return None
        _compiled.move_to_end(identity)
        return future


def has_compiled() -> bool:
    return bool(_compiled)


def start_compiling(
    jobs: Sequence[Job], pool: Executor | None
) -> dict[Job, Future[Any]]:
    """A future executable for each job that has a program.

    Lowering stays on this thread, whose JAX settings apply, and holds the GIL anyway.
    Without a pool, so does compiling.
    """
    settings = (default_device(), jax.dtypes.canonicalize_dtype(float))
    started: dict[Hashable, Future[Any]] = {}
    futures = {}
    for job in jobs:
        if job.unit is None:
            continue
        placed = tuple(
            (each.sharding, each.committed) if isinstance(each, jax.Array) else None
            for each in job.arguments
        )
        identity = (job.unit, placed, settings)
        if identity not in started:
            started[identity] = _remembered(identity) or _remember(
                identity, _start(job, pool)
            )
        futures[job] = started[identity]
    return futures
