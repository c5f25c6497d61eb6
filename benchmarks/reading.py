"""What reading the computation costs, at GPT-2's depth and at ten times that."""

import json
import time

import jax
import numpy as np

import jinit
from benchmarks.models import Gpt2

TOKENS = np.zeros((1, 16), "i4")


def seconds(depth: int) -> float:
    net = Gpt2(depth)
    shapes = jax.eval_shape(net.init, jax.random.key(0), TOKENS)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        layers = jinit.describe(shapes, TOKENS, forward=net.apply)
        times.append(time.perf_counter() - start)
    kernels = [param for param in layers.values() if param.role == "kernel"]
    assert len([kernel for kernel in kernels if kernel.residual]) == 2 * depth
    return min(times)


if __name__ == "__main__":
    print(json.dumps({depth: seconds(depth) for depth in (12, 120)}))
