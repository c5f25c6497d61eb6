"""Running jobs, and putting their results on devices."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jinit._core.sharding import in_device_memory, is_explicit
from jinit._display.progress import Progress
from jinit._engine.compiler import start_compiling
from jinit._engine.jobs import Job, Output, Pending
from jinit._random.keys import is_key_dtype

_ALIGNMENT = 64  # XLA adopts a host buffer without copying if it is aligned so
_ELEMENTS_PER_TASK = 2**21


def workers() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return min(len(affinity(0)) if affinity else os.cpu_count() or 1, 32)


class Pool(ThreadPoolExecutor):
    """Works on the calling thread once Python takes no more tasks for others.

    That is so from the main thread's end on, while a user's thread may still train.
    """

    def submit(self, task: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            return super().submit(task, *args, **kwargs)
        except RuntimeError:
            done: Future[Any] = Future()
            done.set_result(task(*args, **kwargs))
            return done


def aligned(size: int, dtype: Any) -> np.ndarray:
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
    if callable(data):  # made only now, as a leaf that is read from a file
        made: jax.Array = data()
        return made
    wanted = (output.shape, output.dtype)
    if isinstance(data, jax.Array) and (data.shape, data.dtype) == wanted:
        # Its own buffer, so that donating the result leaves the source whole.
        copied: jax.Array = jax.device_put(data, output.sharding, may_alias=False)
        return copied if output.sharding else in_device_memory(copied)
    if is_key_dtype(output.dtype):
        return jax.random.wrap_key_data(
            _adopt(np.array(data), output.sharding), dtype=output.dtype
        )
    array = aligned(output.size, output.dtype).reshape(output.shape)
    array[...] = data
    return _adopt(array, output.sharding)


def _draw_in_chunks(
    job: Job,
    given: list[Any],
    program: Future[Any],
    pool: Executor,
    progress: Progress,
) -> Callable[[], jax.Array]:
    """Starts filling a host buffer. The result waits for it, and gives the array."""
    (output,) = job.outputs
    flat = aligned(output.size, output.dtype)
    uses_64_bits = jax.dtypes.canonicalize_dtype(float) == np.float64

    def fill(begin: int, end: int) -> None:
        compiled, arguments = program.result(), list(given)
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


def _with_earlier_stages(jobs: Sequence[Job]) -> list[Job]:
    found, pending = set(jobs), list(jobs)
    while pending:
        earlier = {each.job for each in pending.pop().waits_for} - found
        found |= earlier
        pending += earlier
    return sorted(found, key=lambda job: job.serial)


class _Results:
    """The arrays made so far. A by-product goes once its last reader has it."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.kept: dict[Job, list[jax.Array]] = {}
        self._readers = Counter(each for job in jobs for each in job.waits_for)
        self._waiting: dict[Pending, jax.Array] = {}

    def add(self, job: Job, arrays: list[jax.Array]) -> None:
        self.kept[job] = arrays[: len(arrays) - job.by_products]
        for number, array in enumerate(arrays):
            if Pending(job, number) in self._readers:
                self._waiting[Pending(job, number)] = array

    def arguments(self, job: Job) -> list[Any]:
        return [
            self._take(each) if isinstance(each, Pending) else each
            for each in job.arguments
        ]

    def _take(self, pending: Pending) -> jax.Array:
        # Waiting keeps a long chain of stages from holding all its arrays at once.
        array = self._waiting[pending].block_until_ready()
        self._readers[pending] -= 1
        if not self._readers[pending]:
            del self._waiting[pending]
        return jax.random.key_data(array) if is_key_dtype(array.dtype) else array


def run(jobs: Sequence[Job], progress: Progress) -> list[list[jax.Array]]:
    """Each job's arrays. Every process launches its programs in the same order."""
    every = _with_earlier_stages(jobs)
    progress.stage("drawing", sum(job.size for job in every))
    results = _Results(every)
    pool = Pool(workers(), thread_name_prefix="jinit")

    def start(job: Job) -> Callable[[], jax.Array]:
        arguments = results.arguments(job)
        return _draw_in_chunks(job, arguments, programs[job], pool, progress)

    def finish(job: Job) -> list[jax.Array]:
        if job.chunk:
            return [(drawing.pop(job, None) or start(job))()]
        arguments = results.arguments(job)
        if job.unit is not None:
            return _launch(job, arguments, programs[job].result(), progress)
        placed = place(arguments[0], job.outputs[0])
        progress.advance(job.size)
        return [placed]

    try:
        with jax.set_mesh(None), jax.disable_jit(False):
            # On another thread, a lone program would only take more memory to compile.
            is_alone = len({job.unit for job in every} - {None}) < 2
            programs = start_compiling(every, None if is_alone else pool)
            free = [job for job in jobs if not job.waits_for]
            # Draws whose program is ready go first, while the others compile.
            chunked = sorted(
                (job for job in free if job.chunk), key=lambda j: not programs[j].done()
            )
            drawing = {job: start(job) for job in chunked}
            for job in [*(job for job in free if job.unit is None), *every]:
                if job not in results.kept:
                    results.add(job, finish(job))
    finally:
        pool.shutdown(cancel_futures=True)
    return [results.kept[job] for job in jobs]


def _launch(
    job: Job, arguments: list[Any], compiled: Any, progress: Progress
) -> list[jax.Array]:
    arrays = compiled(*arguments)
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
