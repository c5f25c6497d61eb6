"""The time and the memory of one call, in a process that has done nothing else."""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import jax


def peak_bytes() -> int:
    """Of the accelerator if there is one, and else of this process."""
    if jax.default_backend() != "cpu":
        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(call: Callable[[], Any]) -> dict[str, float]:
    """Its seconds, the growth of the peak memory, and the result's bytes."""
    before, start = peak_bytes(), time.perf_counter()
    result = jax.block_until_ready(call())
    return {
        "seconds": time.perf_counter() - start,
        "memory": peak_bytes() - before,
        "bytes": sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(result)),
    }
