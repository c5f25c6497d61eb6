"""A training step with and without ReDo every 1,000 steps.

Each way is one compiled `scan` over 1,000 steps of Adam on an MLP. One has a `cond` in
its step, which recycles once. They take turns, so that a machine's drift hits both.
"""

import functools
import json
import os
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax import lax

import jinit

PERIOD = 1000
TURNS = int(os.environ.get("TURNS", 25))
NET = nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(256), nn.relu, nn.Dense(10)])
RNG = np.random.default_rng(0)
INPUTS = RNG.standard_normal((PERIOD, 32, 64), np.float32)
TARGETS = RNG.standard_normal((PERIOD, 32, 10), np.float32)
LAYERS = jinit.describe(NET, INPUTS[0])


def update(state: TrainState, inputs: jax.Array, targets: jax.Array) -> TrainState:
    def loss(params: Any) -> jax.Array:
        return optax.l2_loss(NET.apply({"params": params}, inputs), targets).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


def redo(state: TrainState, inputs: jax.Array) -> TrainState:
    sizes = jinit.activity(NET, state.params, inputs)
    dormant = {path: size <= 0.025 * size.mean() for path, size in sizes.items()}
    plan = jinit.plan(state, jinit.recipes.recycle(dormant), layers=LAYERS)
    return plan.reset(plan.apply(jax.random.key(state.step), state))


@functools.partial(jax.jit, static_argnums=0)
def train(recycles: bool, state: TrainState, batches: Any) -> TrainState:
    def step(state: TrainState, batch: Any) -> tuple[TrainState, None]:
        state = update(state, *batch)
        if recycles:
            is_due = state.step % PERIOD == 0
            state = lax.cond(is_due, redo, lambda state, _: state, state, batch[0])
        return state, None

    return lax.scan(step, state, batches)[0]


def seconds(function: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


def main() -> None:
    params = jinit.init(jax.random.key(0), NET, INPUTS[0])["params"]
    state = TrainState.create(apply_fn=NET.apply, params=params, tx=optax.adam(1e-3))
    batches, redo_alone = jax.device_put((INPUTS, TARGETS)), jax.jit(redo)
    plain, recycling, alone = [], [], []
    for turn in range(1 + TURNS):
        order = (False, True) if turn % 2 else (True, False)
        taken = {way: seconds(train, way, state, batches) for way in order}
        plain.append(taken[False])
        recycling.append(taken[True])
        alone.append(seconds(redo_alone, state, INPUTS[0]))
    # The first turn compiles.
    ratios = np.divide(recycling[1:], plain[1:])
    figures = {
        "plain": np.median(plain[1:]) / PERIOD,
        "recycling": np.median(recycling[1:]) / PERIOD,
        "one recycling": np.median(alone[1:]),
        "quartiles of the ratio": np.quantile(ratios, [0.25, 0.5, 0.75]).tolist(),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
