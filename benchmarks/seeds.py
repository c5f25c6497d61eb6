"""One cold init of many seeds at once: `python -m benchmarks.seeds impala jinit`."""

import json
import sys

import jax
import numpy as np

import jinit
from benchmarks.measuring import measure
from benchmarks.models import Gpt2, Impala

SEEDS = 8
MODELS = {
    "gpt": (Gpt2(depth=4, width=128, vocabulary=1024), np.zeros((1, 16), "i4")),
    "impala": (Impala(), np.zeros((1, 64, 64, 3), "f4")),
}


def main(name: str, method: str) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    net, x = MODELS[name]
    keys = jax.block_until_ready(jax.random.split(jax.random.key(0), SEEDS))
    inits = {
        "flax": lambda key: net.init(key, x),
        "jinit": lambda key: jinit.init(key, net, x),
    }
    print(json.dumps(measure(lambda: jax.jit(jax.vmap(inits[method]))(keys))))


if __name__ == "__main__":
    main(*sys.argv[1:])
