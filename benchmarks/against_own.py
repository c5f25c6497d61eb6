"""An odd or a stock init, cold: `python -m benchmarks.against_own cond jinit`.

A third argument gives the seconds after which to give up. With none it lists the inits.
"""

import functools
import json
import signal
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jinit
from benchmarks.measuring import measure
from benchmarks.odd_inits import PIECES, odd_init

IMAGES, ROWS = np.zeros((1, 64, 64, 3), "f4"), np.zeros((1, 784), "f4")


def in_haiku(forward: Callable[[Any, Any], Any], x: Any) -> Callable[[Any], Any]:
    import haiku as hk

    init = hk.transform_with_state(functools.partial(forward, hk.nets)).init
    return lambda key: init(key, x)


def in_equinox(build: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    import equinox as eqx

    return lambda key: eqx.filter(build(eqx.nn, key), eqx.is_array)


def equinox_layers(nn: Any, key: Any) -> list[Any]:
    keys = jax.random.split(key, 4)
    return [
        nn.Embedding(8192, 512, key=keys[0]),
        nn.MultiheadAttention(8, 512, key=keys[1]),
        nn.LSTMCell(512, 512, key=keys[2]),
        nn.Conv2d(64, 128, 3, key=keys[3]),
        nn.LayerNorm(512),
    ]


INITS: dict[str, Callable[[], Callable[[Any], Any]]] = {
    **{name: functools.partial(odd_init, 0, 1024, 32, [name]) for name in PIECES},
    "Haiku MLP": lambda: in_haiku(lambda nets, x: nets.MLP([1024] * 8)(x), ROWS),
    "Haiku MobileNetV1": lambda: in_haiku(
        lambda nets, x: nets.MobileNetV1()(x, is_training=True), IMAGES
    ),
    "Haiku ResNet18": lambda: in_haiku(
        lambda nets, x: nets.ResNet18(1000)(x, is_training=True), IMAGES
    ),
    "Equinox MLP": lambda: in_equinox(lambda nn, k: nn.MLP(784, 10, 1024, 8, key=k)),
    "Equinox layers": lambda: in_equinox(equinox_layers),
}


def main(name: str, method: str, limit: str = "0") -> dict[str, float]:
    jax.config.update("jax_enable_compilation_cache", False)
    init, key = INITS[name](), jax.block_until_ready(jax.random.key(0))
    methods = {
        "eager": lambda: init(key),
        "jit": lambda: jax.jit(init)(key),
        "jinit": lambda: jinit.init(key, init, progress=False),
    }
    signal.setitimer(signal.ITIMER_REAL, float(limit))  # ends the process
    figures = measure(methods[method])
    signal.setitimer(signal.ITIMER_REAL, 0)
    return figures


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:]) if sys.argv[1:] else list(INITS)))
