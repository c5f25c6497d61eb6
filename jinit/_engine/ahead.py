"""Compiles the likeliest program on an idle core, while the model is being traced.

Tracing keeps one core busy with Python, and nothing can be drawn before it ends. But on
one CPU a program doesn't depend on a leaf's shape, so it can be guessed. This takes up
to a fifth off a process's first init. A wrong guess changes no value.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

import jax

from jinit._core.sharding import current_mesh
from jinit._engine.compiler import has_compiled, start_compiling
from jinit._engine.jobs import Job, default_device
from jinit._engine.runner import WorkerPool, worker_count

# A model that is traced sooner than this is too small to gain.
_DELAY_SECONDS = 0.03


@contextlib.contextmanager
def compiling_ahead(make_job: Callable[[], Job]) -> Iterator[None]:
    """Meanwhile compiles that job's program, in a process's first init on one CPU."""
    is_on_one_cpu = current_mesh() is None and default_device().platform == "cpu"
    if has_compiled() or not is_on_one_cpu or worker_count() == 1:
        yield
        return

    def compile_job() -> None:
        # Through a pool, the init can see the compilation under way and wait for it.
        with jax.disable_jit(False), WorkerPool(1) as pool:
            start_compiling([make_job()], pool)

    timer = threading.Timer(_DELAY_SECONDS, compile_job)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
