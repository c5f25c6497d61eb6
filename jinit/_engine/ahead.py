"""Compiling the likeliest program on an idle core, while the model is traced."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jinit._core.sharding import current_mesh
from jinit._engine.compiler import has_compiled, start_compiling
from jinit._engine.interpreter import interpret, unknown
from jinit._engine.jobs import Job, Template, default_device
from jinit._engine.runner import Pool, workers
from jinit._jax.jaxprs import can_replay

# A model that is traced sooner is too small to gain.
_DELAY_SECONDS = 0.03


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
