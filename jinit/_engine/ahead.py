"""Work for an idle core while the model is traced: compiling, and touching memory."""

import contextlib
import functools
import mmap
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jinit._core.sharding import current_mesh
from jinit._engine.compiler import has_compiled, start_compiling
from jinit._engine.interpreter import interpret, unknown
from jinit._engine.jobs import Job, Template, default_device
from jinit._engine.runner import Pool, aligned, workers
from jinit._jax.jaxprs import can_replay
from jinit._random.precision import kind_of
from jinit._random.sampling import FEW

# A model that is traced sooner is too small to gain.
_DELAY_SECONDS = 0.03
# In bytes: the most that wrong guesses can waste, and the most that a draw waits for.
_MOST_RESERVED, _ONE_TOUCH = 2**31, 2**25


def _has_idle_core() -> bool:
    is_alone_on_cpu = current_mesh() is None and default_device().platform == "cpu"
    return is_alone_on_cpu and workers() > 1


def blank_key() -> tuple[jax.ShapeDtypeStruct, np.ndarray]:
    """A default key's type, and data for a job that is compiled and never run."""
    key = jax.eval_shape(lambda: jax.random.key(0))
    words = jax.eval_shape(jax.random.key_data, key)
    return key, np.zeros(words.shape, words.dtype)


def default_kernel_job() -> Job:
    """JAX's truncated variance scaling, with which Flax draws kernels of any shape."""
    draw = functools.partial(jax.nn.initializers.lecun_normal(), shape=(1024, 1024))
    key, key_data = blank_key()
    placeholder = unknown(key)
    template = Template(
        interpret(jax.make_jaxpr(draw)(key), [placeholder], [True]), [None]
    )
    return template.job({placeholder: key_data})


@jax.disable_jit(False)
def _compile(guess: Callable[[], Job]) -> None:
    with Pool(1) as pool:
        start_compiling([guess()], pool)


@contextlib.contextmanager
def compiling_ahead(guess: Callable[[], Job] | None) -> Iterator[None]:
    """For a process's first init on one CPU. A wrong guess changes no value."""
    if guess is None or has_compiled() or not (_has_idle_core() and can_replay()):
        yield
        return
    timer = threading.Timer(_DELAY_SECONDS, _compile, [guess])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


class Reserve:
    """Buffers for the leaves to come. A page's first touch costs as much as a draw."""

    def __init__(self, is_wanted: bool) -> None:
        self._room = _MOST_RESERVED if is_wanted and _has_idle_core() else 0
        self._buffers: dict[tuple[int, Any], list[np.ndarray]] = defaultdict(list)
        self._pool = Pool(1, thread_name_prefix="jinit")

    def expect(self, leaf: Any) -> None:
        if not isinstance(leaf, jax.Array) or kind_of(leaf.dtype) != "f":
            return
        size, dtype = leaf.size, leaf.dtype
        if size <= FEW or size * dtype.itemsize > self._room:
            return
        buffer = aligned(size, dtype)
        self._room -= buffer.nbytes
        self._buffers[size, dtype].append(buffer)
        for start in range(0, buffer.nbytes, _ONE_TOUCH):
            pages = buffer.view(np.uint8)[start : start + _ONE_TOUCH : mmap.PAGESIZE]
            self._pool.submit(np.copyto, pages, np.uint8(0))

    def for_jobs(self, jobs: Sequence[Job]) -> dict[Job, np.ndarray]:
        """The buffers that fit a job. The rest are freed before anything is drawn."""
        found = {}
        for job in jobs:
            output = job.outputs[0]
            if job.chunk and (fitting := self._buffers[output.size, output.dtype]):
                found[job] = fitting.pop()
        self.close()
        return found

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._buffers.clear()
