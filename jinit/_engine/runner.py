"""Runs jobs, and puts their results on devices.

One pool of threads both compiles the programs and draws the chunks, so that drawing
overlaps with compiling. Chunks are written into a NumPy buffer, which JAX then takes
over without a copy. All other programs are launched from the calling thread, in a
fixed order, as several processes on one mesh require.
"""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jinit._core.sharding import in_device_memory, is_explicit
from jinit._display.progress import Progress
from jinit._engine.batching import with_draws_batched
from jinit._engine.compiler import run_now, start_compiling
from jinit._engine.jobs import Job, JobOutput
from jinit._random.keys import is_key_dtype

_ALIGNMENT = 64  # in bytes; XLA takes over a host buffer only if it is aligned so
_ELEMENTS_PER_TASK = 2**20


def _worker_count() -> int:
    """How many cores this process may use, up to 32."""
    if hasattr(os, "sched_getaffinity"):
        return min(len(os.sched_getaffinity(0)), 32)
    return min(os.cpu_count() or 1, 32)


class _WorkerPool(ThreadPoolExecutor):
    """A pool of threads that still works after the main thread has ended.

    From then on Python refuses new tasks, though a user's thread may still be training.
    """

    def submit(self, task: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            return super().submit(task, *args, **kwargs)
        except RuntimeError:
            return run_now(task, *args, **kwargs)


def run(jobs: Sequence[Job], progress: Progress) -> dict[int, jax.Array]:
    """The leaves that the jobs make, by number. Stages must be in running order."""
    if not jobs:
        return {}
    jobs = with_draws_batched(jobs)
    progress.stage("drawing", sum(job.size for job in jobs))
    pool = _WorkerPool(_worker_count(), thread_name_prefix="jinit")
    try:
        with jax.set_mesh(None), jax.disable_jit(False):
            return _JobRunner(jobs, pool, progress).run()
    finally:
        pool.shutdown(cancel_futures=True)


class _JobRunner:
    """Compiles and runs jobs, and hands each stage's arrays on to the later stages."""

    def __init__(
        self, jobs: Sequence[Job], pool: _WorkerPool, progress: Progress
    ) -> None:
        self._jobs, self._pool, self._progress = jobs, pool, progress
        # On another thread, a lone program would only take more memory to compile.
        units = {job.unit for job in jobs if job.unit is not None}
        self._executables = start_compiling(jobs, pool if len(units) > 1 else None)
        self._handed_on: dict[JobOutput, jax.Array] = {}
        self._readers_left = Counter(
            itertools.chain.from_iterable(job.waits_for for job in jobs)
        )

    def run(self) -> dict[int, jax.Array]:
        """Runs all jobs, and returns the leaves by number."""
        # The pool starts on all chunks that it can, first those whose program is ready.
        chunked = [job for job in self._jobs if job.chunk_size and not job.waits_for]
        chunked.sort(key=lambda job: not self._executables[job].done())
        drawing = {job: self._draw_in_chunks(job) for job in chunked}

        leaves: dict[int, jax.Array] = {}
        # Copies that wait for nothing go first, while the programs compile.
        for job in sorted(self._jobs, key=lambda job: bool(job.unit or job.waits_for)):
            if job.chunk_size:
                wait = drawing.pop(job, None) or self._draw_in_chunks(job)
                arrays = [wait()]
            elif job.unit is None:
                arrays = [_copy_to_device(self._arguments(job)[0], job.outputs[0])]
                self._progress.advance(job.size)
            else:
                arrays = self._launch(job)
            leaves.update(zip(job.leaves, arrays, strict=False))
            for position, array in enumerate(arrays):
                if JobOutput(job, position) in self._readers_left:
                    self._handed_on[JobOutput(job, position)] = array
        return leaves

    def _arguments(self, job: Job) -> list[Any]:
        """A job's arguments, with the arrays that earlier stages made for it."""
        return [
            self._take(argument) if isinstance(argument, JobOutput) else argument
            for argument in job.arguments
        ]

    def _take(self, output: JobOutput) -> jax.Array:
        """An earlier stage's array, which is let go once its last reader has it."""
        # Waiting keeps a long chain of stages from holding all its arrays at once.
        array = self._handed_on[output].block_until_ready()
        self._readers_left[output] -= 1
        if self._readers_left[output] == 0:
            del self._handed_on[output]
        return jax.random.key_data(array) if is_key_dtype(array.dtype) else array

    def _launch(self, job: Job) -> list[jax.Array]:
        """Runs a program that makes its arrays in one call."""
        arrays = self._executables[job].result()(*self._arguments(job))
        if self._progress.is_on:
            jax.block_until_ready(arrays)
        self._progress.advance(job.size)
        # Programs run on Auto axes. Naming the Explicit mesh again moves no data.
        return [
            jax.device_put(array, spec.sharding)
            if is_explicit(spec.sharding)
            else array
            for array, spec in zip(arrays, job.outputs, strict=True)
        ]

    def _draw_in_chunks(self, job: Job) -> Callable[[], jax.Array]:
        """Has the pool fill a buffer. Returns a function that waits for the array."""
        (spec,) = job.outputs
        buffer = aligned(spec.size, spec.dtype)
        first_arguments = self._arguments(job)
        uses_64_bits = jax.dtypes.canonicalize_dtype(float) == np.float64

        def fill(begin: int, end: int) -> None:
            """Draws the elements from `begin` to `end` into the buffer."""
            executable = self._executables[job].result()
            arguments = list(first_arguments)
            # A worker sees JAX's global flags, not the contexts of the calling thread.
            with jax.enable_x64(uses_64_bits), jax.disable_jit(False):
                for start in range(begin, end, job.chunk_size):
                    if start > 0:
                        arguments[-1] = np.uint32(start)
                    (chunk,) = executable(*arguments)
                    # A chunk may hold its numbers in halves, which have the same bytes.
                    values = np.asarray(chunk).reshape(-1).view(spec.dtype)
                    stop = min(start + job.chunk_size, end)
                    buffer[start:stop] = values[: stop - start]
            self._progress.advance(end - begin)

        task_size = max(_ELEMENTS_PER_TASK, job.chunk_size)
        tasks = [
            self._pool.submit(fill, begin, min(begin + task_size, spec.size))
            for begin in range(0, spec.size, task_size)
        ]

        def wait() -> jax.Array:
            for task in tasks:
                task.result()
            return _hand_to_jax(buffer.reshape(spec.shape), spec.sharding)

        return wait


def aligned(size: int, dtype: Any) -> np.ndarray:
    """An empty vector that JAX can take over on a CPU without a copy."""
    raw = np.empty(size * dtype.itemsize + _ALIGNMENT, np.uint8)
    offset = -raw.ctypes.data % _ALIGNMENT
    return np.frombuffer(raw, dtype, size, offset)


def _hand_to_jax(buffer: np.ndarray, sharding: Any) -> jax.Array:
    """An array that may keep `buffer`, which nothing else may refer to."""
    if sharding is None or sharding.is_fully_addressable:
        array: jax.Array = jax.device_put(buffer, sharding, may_alias=True)
        return array
    return jax.make_array_from_callback(buffer.shape, sharding, buffer.__getitem__)


def _copy_to_device(data: Any, spec: jax.ShapeDtypeStruct) -> jax.Array:
    """A new array from data that broadcasts to it, with nothing compiled."""
    is_jax = isinstance(data, jax.Array)
    if is_jax and data.shape == spec.shape and data.dtype == spec.dtype:
        # It gets its own buffer, so that donating it leaves the source whole.
        array: jax.Array = jax.device_put(data, spec.sharding, may_alias=False)
        return array if spec.sharding else in_device_memory(array)
    if is_key_dtype(spec.dtype):
        words = _hand_to_jax(np.array(data), spec.sharding)
        return jax.random.wrap_key_data(words, dtype=spec.dtype)
    buffer = aligned(spec.size, spec.dtype).reshape(spec.shape)
    buffer[...] = data
    return _hand_to_jax(buffer, spec.sharding)
