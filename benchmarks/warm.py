"""Compiled samplers, or how rules scale: `python -m benchmarks.warm samplers|trees`."""

import contextlib
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jinit

torch: Any = None
with contextlib.suppress(ImportError):
    import torch

ON_CPU = jax.default_backend() == "cpu"
ROUNDS = 7 if ON_CPU else 15


def race(
    runners: Mapping[str, Callable[[], Any]], rounds: int = ROUNDS
) -> dict[str, float]:
    """Median seconds. The runners take turns, so that all meet the same noise."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds + 1):
        for name, run in runners.items():
            start = time.perf_counter()
            result = jax.block_until_ready(run())
            times[name].append(time.perf_counter() - start)
            del result
    # The first call of each only warms it up.
    return {name: statistics.median(times[name][1:]) for name in runners}


def in_torch(scheme: str, shape: tuple[int, int]) -> Any:
    name = scheme.replace("truncated", "trunc")
    tensor = getattr(torch.nn.init, f"{name}_")(
        torch.empty(shape, device="cpu" if ON_CPU else "cuda")
    )
    if not ON_CPU:
        torch.cuda.synchronize()
    return tensor


def sampler(scheme: str, size: int) -> dict[str, float]:
    """The seconds of each library's square draw, and the bytes of jinit's scratch."""
    key, shape = jax.random.key(0), (size, size)
    programs, runners = {}, {}
    for name, library in (("jinit", jinit), ("jax", jax.nn.initializers)):
        draw = functools.partial(getattr(library, scheme)(1.0), shape=shape)
        programs[name] = jax.jit(draw).lower(key).compile()
        runners[name] = functools.partial(programs[name], key)
    runners["fill"] = functools.partial(jax.jit(lambda x: jnp.full(shape, x)), 1.0)
    if torch is not None and (ON_CPU or torch.cuda.is_available()):
        runners["torch"] = functools.partial(in_torch, scheme, shape)
    return race(runners) | {
        "scratch": programs["jinit"].memory_analysis().temp_size_in_bytes
    }


def scaling() -> dict[str, float]:
    """The seconds of `plan` and `reinit`, on trees of two sizes."""
    key = jax.random.key(0)
    rules = {"**/kernel": jinit.he_normal(), "**/bias": jinit.zeros}
    layer = {
        "kernel": jax.device_put(np.ones((8, 8), "f4")),
        "bias": jax.device_put(np.ones(8, "f4")),
    }
    runners = {}
    for leaves in (1000, 10000):
        tree = {f"layer_{index}": layer for index in range(leaves // 2)}
        runners[f"plan {leaves}"] = functools.partial(jinit.plan, tree, rules)
        runners[f"reinit {leaves}"] = functools.partial(jinit.reinit, key, tree, rules)
    return race(runners, 3)


def samplers() -> dict[str, dict[str, float]]:
    elementwise = ("normal", "truncated_normal", "uniform")
    sizes = dict.fromkeys(elementwise, 4096 if ON_CPU else 32768)
    sizes["orthogonal"] = 2048 if ON_CPU else 4096
    return {f"{name} {size}²": sampler(name, size) for name, size in sizes.items()}


if __name__ == "__main__":
    print(json.dumps({"samplers": samplers, "trees": scaling}[sys.argv[1]]()))
