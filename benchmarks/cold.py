"""One cold init in this fresh process: `python -m benchmarks.cold gpt2 jinit`."""

import json
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

import jinit
from benchmarks.measuring import measure
from benchmarks.models import Gpt2, ResNet50

MODELS = {
    "gpt2": (
        Gpt2(),
        np.zeros((1, 16), "i4"),
        jinit.recipes.gpt2(12, residual="**/{out,down}/*"),
    ),
    "resnet50": (
        ResNet50(),
        np.zeros((1, 224, 224, 3), "f4"),
        jinit.recipes.resnet(last_norm="**/last_norm/*"),
    ),
}


def floor(init: Callable[..., Any], *args: Any) -> Any:
    """One abstract trace, and a plain fill of the same bytes from every core."""
    shapes = jax.tree.leaves(jax.eval_shape(init, *args))
    if jax.default_backend() != "cpu":
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in shapes)
        return jax.numpy.ones(size // 4, np.float32)
    arrays = [np.empty(leaf.size, leaf.dtype) for leaf in shapes]
    parts = []
    for array in arrays:
        parts += np.split(array, range(2**21, array.size, 2**21))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda part: part.fill(1), parts))
    return arrays


def main(name: str, method: str) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    model, x, rules = MODELS[name]
    key, other_key, x = jax.block_until_ready(
        (jax.random.key(0), jax.random.key(1), jax.device_put(x))
    )
    methods = {
        "flax": lambda: model.init(key, x),
        "flax_jit": lambda: jax.jit(model.init)(key, x),
        "floor": lambda: floor(model.init, key, x),
        "jinit": lambda: jinit.init(key, model, x, progress=False),
        "jinit_rules": lambda: jinit.init(key, model, x, rules=rules, progress=False),
    }
    figures = measure(methods[method])
    if method == "jinit":
        again = measure(lambda: jinit.init(other_key, model, x, progress=False))
        figures["again"] = again["seconds"]
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
