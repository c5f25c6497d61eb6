"""One cold init in this fresh process: `python -m benchmarks.cold gpt2 jinit`."""

import json
import resource
import sys
import time

import jax
import numpy as np

import jinit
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


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def main(name: str, method: str) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    model, x, rules = MODELS[name]
    key, x = jax.block_until_ready((jax.random.key(0), jax.device_put(x)))
    methods = {
        "flax": lambda: model.init(key, x),
        "flax_jit": lambda: jax.jit(model.init)(key, x),
        "jinit": lambda: jinit.init(key, model, x, progress=False),
        "jinit_rules": lambda: jinit.init(key, model, x, rules=rules, progress=False),
    }
    before, start = peak_bytes(), time.perf_counter()
    variables = jax.block_until_ready(methods[method]())
    seconds = time.perf_counter() - start
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(variables))
    print(json.dumps({"seconds": seconds, "memory": (peak_bytes() - before) / size}))


if __name__ == "__main__":
    main(*sys.argv[1:])
