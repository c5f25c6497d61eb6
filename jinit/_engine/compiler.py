"""Compiling each kind of program once, in parallel, and remembering it."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import jax
from jax import lax

from jinit._engine.jobs import Job, Kind, default_device
from jinit._random.keys import is_key_dtype

_CAPACITY = 512
_compiled: OrderedDict[Hashable, Any] = OrderedDict()
_lock = threading.Lock()


class LoweringError(ValueError):
    """A program needs context that it was cut from, such as a `shard_map`'s mesh."""


def _unpack(kind: Kind, arguments: Sequence[Any]) -> list[Any]:
    inputs = dict(zip(kind.singles, arguments[len(kind.packs) :], strict=True))
    for pack, vector in zip(kind.packs, arguments, strict=False):
        for place, number in enumerate(pack):
            inputs[number] = lax.index_in_dim(vector, place, keepdims=False)
    return [
        jax.random.wrap_key_data(inputs[number], dtype=dtype)
        if is_key_dtype(dtype)
        else inputs[number]
        for number, (_, dtype) in enumerate(kind.program.inputs)
    ]


def _lower(job: Job) -> Any:
    kind = job.kind
    assert kind is not None

    def initialize(*arguments: Any) -> list[Any]:
        return kind.program(*_unpack(kind, arguments))

    try:
        return jax.jit(initialize, out_shardings=list(kind.shardings)).lower(
            *job.arguments
        )
    except Exception as error:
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


def start_compiling(jobs: Sequence[Job], pool: Executor) -> dict[Job, Future[Any]]:
    """A future executable for each job that has a program.

    Lowering stays on this thread, whose JAX settings apply, and holds the GIL anyway.
    """
    settings = (default_device(), jax.dtypes.canonicalize_dtype(float))
    started: dict[Hashable, Future[Any]] = {}
    futures = {}
    for job in jobs:
        if job.kind is None:
            continue
        placed = tuple(
            (each.sharding, each.committed) if isinstance(each, jax.Array) else None
            for each in job.arguments
        )
        identity = (job.kind, placed, settings)
        if identity not in started:
            started[identity] = Future()
            with _lock, contextlib.suppress(KeyError):
                _compiled.move_to_end(identity)
                started[identity].set_result(_compiled[identity])
            if not started[identity].done():
                started[identity] = pool.submit(_compile, _lower(job), identity)
        futures[job] = started[identity]
    return futures
