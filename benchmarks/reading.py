"""What reading costs, for GPT-2 and a U-Net, and at ten times the depth."""

import json
import time
from typing import Any

import jax
import numpy as np

import jinit
from benchmarks.models import Gpt2

TOKENS = np.zeros((1, 16), "i4")


def seconds(shapes: Any, inputs: Any, forward: Any, branches: int) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        layers = jinit.describe(shapes, inputs, forward=forward)
        times.append(time.perf_counter() - start)
    kernels = [param for param in layers.values() if param.role == "kernel"]
    assert len([kernel for kernel in kernels if kernel.residual]) == branches
    return min(times)


def gpt2_seconds(depth: int) -> float:
    net = Gpt2(depth)
    shapes = jax.eval_shape(net.init, jax.random.key(0), TOKENS)
    return seconds(shapes, TOKENS, net.apply, branches=2 * depth)


def unet(levels: list[list[jax.Array]], features: jax.Array) -> jax.Array:
    """Each level's skip is added back around all the levels below it."""
    skips = []
    for down, _ in levels:
        skips.append(features)
        features = jax.nn.relu(features @ down)
    for _, up in reversed(levels):
        features = skips.pop() + jax.nn.relu(features) @ up
    return features


def unet_seconds(depth: int) -> float:
    matrix = jax.ShapeDtypeStruct((8, 8), "float32")
    levels = [[matrix, matrix] for _ in range(depth)]
    return seconds(levels, matrix, unet, branches=depth)


if __name__ == "__main__":
    gpt2 = {depth: gpt2_seconds(depth) for depth in (12, 120)}
    skips = {depth: unet_seconds(depth) for depth in (50, 500)}
    print(json.dumps({"gpt2": gpt2, "unet": skips}))
