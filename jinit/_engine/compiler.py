"""Compiles each distinct program once, in parallel, and keeps it for later calls."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import jax

from jinit._engine.graph import LoweringError
from jinit._engine.jobs import CompileUnit, Job, JobOutput, default_device
from jinit._jax.xla import compile_chunk
from jinit._random.keys import is_key_dtype


@dataclasses.dataclass
class _CacheEntry:
    executable: Future[Any] | None = None

    @property
    def is_usable(self) -> bool:
        """Whether it has been compiled, or some thread is compiling it just now."""
        future = self.executable
        if future is None or future.cancelled():
            return False
        # One that is only queued would be cancelled if the init that queued it failed.
        return future.exception() is None if future.done() else future.running()


@functools.lru_cache(maxsize=512)
def _cache_entry(identity: Hashable) -> _CacheEntry:
    """The entry for one executable, which is empty when it is first asked for."""
    return _CacheEntry()


def run_now(task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    """Like an executor's `submit`, but runs the task on this thread."""
    future: Future[Any] = Future()
    future.set_result(task(*args, **kwargs))
    return future


def start_compiling(
    jobs: Sequence[Job], pool: Executor | None
) -> dict[Job, Future[Any]]:
    """A future executable for each job that has a program.

    Lowering stays on this thread: its JAX settings must apply, and lowering holds the
    GIL anyway. Without a pool, compiling stays here too.
    """
    submit = run_now if pool is None else pool.submit
    settings = (default_device(), jax.dtypes.canonicalize_dtype(float))
    started: dict[Hashable, Any] = {}
    executables = {}
    for job in jobs:
        if job.unit is None:
            continue
        identity = (job.unit, tuple(map(_placement, job.arguments)), settings)
        if identity not in started:
            entry = _cache_entry(identity)
            if not entry.is_usable:
                lowered = _lower(job.unit, job.arguments)
                entry.executable = submit(_compile, lowered, job.chunk_size > 0)
            started[identity] = entry.executable
        executables[job] = started[identity]
    return executables


def _placement(argument: Any) -> Hashable:
    """Where an argument lies, since an executable takes it only from there."""
    if isinstance(argument, jax.Array):
        return argument.sharding, argument.committed
    return None


def _compile(lowered: Any, is_chunk: bool) -> Any:
    """The executable. One that draws a chunk has compiler options of its own."""
    return compile_chunk(lowered) if is_chunk else lowered.compile()


def _lower(unit: CompileUnit, arguments: Sequence[Any]) -> Any:
    """Traces a program under `jit`, and lowers it for the compiler."""

    def initialize(*packed: Any) -> list[Any]:
        return unit(*packed)

    jitted = jax.jit(initialize, out_shardings=list(unit.shardings))
    try:
        return jitted.lower(*map(_example, arguments))
    except Exception as error:  # The model's own primitives may raise anything.
        if unit.program.is_local:
            raise  # The engine knows all these steps, so the fault is its own.
        raise LoweringError(
            f"This initializer cannot be compiled apart from its surroundings: {error}"
        ) from error


def _example(argument: Any) -> Any:
    """An argument to lower with. For one that is yet to be made, that is its shape."""
    if not isinstance(argument, JobOutput):
        return argument
    spec = argument.job.outputs[argument.position]
    shaped = jax.ShapeDtypeStruct(spec.shape, spec.dtype)
    if is_key_dtype(spec.dtype):
        return jax.eval_shape(jax.random.key_data, shaped)
    return shaped
