"""Running jobs, and putting their results on devices."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jinit._core.sharding import in_device_memory, is_explicit
from jinit._display.progress import Progress
from jinit._engine.compiler import start_compiling
from jinit._engine.jobs import Job, Output
from jinit._random.keys import is_key_dtype

_ALIGNMENT = 64  # XLA adopts a host buffer without copying if it is aligned so
_ELEMENTS_PER_TASK = 2**21


def _workers() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return min(len(affinity(0)) if affinity else os.cpu_count() or 1, 32)


def _aligned(size: int, dtype: Any) -> np.ndarray:
    length = size * dtype.itemsize
    raw = np.empty(length + _ALIGNMENT, np.uint8)
    offset = -raw.ctypes.data % _ALIGNMENT
    return np.frombuffer(raw, dtype, size, offset)


def _adopt(array: np.ndarray, sharding: Any) -> jax.Array:
    """Hands a buffer that nothing else refers to over to JAX."""
    if sharding is None or sharding.is_fully_addressable:
        placed: jax.Array = jax.device_put(array, sharding, may_alias=True)
        return placed
    return jax.make_array_from_callback(
        array.shape, sharding, lambda index: array[index]
    )


def place(data: Any, output: Output) -> jax.Array:
    """A new array from a value that broadcasts to it, with nothing compiled."""
    wanted = (output.shape, output.dtype)
    if isinstance(data, jax.Array) and (data.shape, data.dtype) == wanted:
        # Its own buffer, so that donating the result leaves the source whole.
        copied: jax.Array = jax.device_put(data, output.sharding, may_alias=False)
        return copied if output.sharding else in_device_memory(copied)
    if is_key_dtype(output.dtype):
        return jax.random.wrap_key_data(
            _adopt(np.array(data), output.sharding), dtype=output.dtype
        )
    array = _aligned(output.size, output.dtype).reshape(output.shape)
    array[...] = data
    return _adopt(array, output.sharding)


def _draw_in_chunks(
    job: Job, program: Future[Any], pool: Executor, progress: Progress
) -> Callable[[], jax.Array]:
    """Starts filling a host buffer. The result waits for it, and gives the array."""
    (output,) = job.outputs
    flat = _aligned(output.size, output.dtype)
    uses_64_bits = jax.dtypes.canonicalize_dtype(float) == np.float64

    def fill(begin: int, end: int) -> None:
        compiled, arguments = program.result(), list(job.arguments)
        # A worker sees the global flags, and not the contexts of the calling thread.
        with jax.enable_x64(uses_64_bits), jax.disable_jit(False):
            for start in range(begin, end, job.chunk):
                if start:
                    arguments[job.start] = np.uint32(start)
                (drawn,) = compiled(*arguments)
                stop = min(start + job.chunk, end)
                flat[start:stop] = np.asarray(drawn).reshape(-1)[: stop - start]
        progress.advance(end - begin)

    step = max(_ELEMENTS_PER_TASK, job.chunk)
    tasks = [
        pool.submit(fill, begin, min(begin + step, output.size))
        for begin in range(0, output.size, step)
    ]

    def finish() -> jax.Array:
        for task in tasks:
            task.result()
        return _adopt(flat.reshape(output.shape), output.sharding)

    return finish


def run(jobs: Sequence[Job], progress: Progress) -> list[list[jax.Array]]:
    """Each job's arrays. Every process launches its programs in the same order."""
    progress.stage("drawing", sum(job.size for job in jobs))
    results: dict[Job, list[jax.Array]] = {}
    pool = ThreadPoolExecutor(_workers(), thread_name_prefix="jinit")
    try:
        with jax.set_mesh(None), jax.disable_jit(False):
            programs = start_compiling(jobs, pool)
            drawing = {
                job: _draw_in_chunks(job, programs[job], pool, progress)
                for job in jobs
                if job.chunk
            }
            for job in jobs:
                if job.unit is None:
                    results[job] = [place(job.arguments[0], job.outputs[0])]
                    progress.advance(job.size)
            for job in jobs:
                if job.chunk:
                    results[job] = [drawing.pop(job)()]
                elif job.unit is not None:
                    results[job] = _launch(job, programs[job].result(), progress)
    finally:
        pool.shutdown(cancel_futures=True)
    return [results[job] for job in jobs]


def _launch(job: Job, compiled: Any, progress: Progress) -> list[jax.Array]:
    arrays = compiled(*job.arguments)
    if progress.is_on:
        jax.block_until_ready(arrays)
    progress.advance(job.size)
    # Programs run on Auto axes. Naming the Explicit mesh again moves no data.
    return [
        jax.device_put(array, output.sharding)
        if is_explicit(output.sharding)
        else array
        for array, output in zip(arrays, job.outputs, strict=True)
    ]
