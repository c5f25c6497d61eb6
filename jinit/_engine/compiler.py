"""Compiling each distinct program once, in parallel, and remembering it."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import jax
from jax import lax

from jinit._engine.jobs import CompileUnit, Job, default_device
from jinit._random.keys import is_key_dtype

_CAPACITY = 512
_compiled: OrderedDict[Hashable, Any] = OrderedDict()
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


def _lower(job: Job) -> Any:
    unit = job.unit
    assert unit is not None

    def initialize(*arguments: Any) -> list[Any]:
        return unit.program(*_unpack(unit, arguments))

    try:
        return jax.jit(initialize, out_shardings=list(unit.shardings)).lower(
            *job.arguments
        )
    except Exception as error:  # a primitive's lowering rule may raise anything
        raise LoweringError(
            f"This initializer cannot be compiled apart from its surroundings: {error}"
        ) from error


def _compile(lowered: Any, identity: Hashable) -> Any:
    compiled = lowered.compile()
    with _lock:
        _compiled[identity] = compiled
        if len(_compiled) > _CAPACITY:
            _compiled.popitem(last=False)
    return compiled


def _remembered(identity: Hashable) -> Future[Any] | None:
    with _lock:
        if identity not in _compiled:
            return None
        _compiled.move_to_end(identity)
        ready: Future[Any] = Future()
        ready.set_result(_compiled[identity])
        return ready


def start_compiling(jobs: Sequence[Job], pool: Executor) -> dict[Job, Future[Any]]:
    """A future executable for each job that has a program.

    Lowering stays on this thread, whose JAX settings apply, and holds the GIL anyway.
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
            started[identity] = _remembered(identity) or pool.submit(
                _compile, _lower(job), identity
            )
        futures[job] = started[identity]
    return futures
