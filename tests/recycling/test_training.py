"""Recycling during training, with traced masks and an optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax import lax

import jinit
from tests.helpers import Mlp, by_path, compilations
from tests.recycling.models import VECTORS, changed, shaken

DEAD = np.array([False, True, False, True])


@pytest.mark.slow
def test_recycling_runs_in_scan_cond_and_vmap_and_compiles_once(key):
    net, x = Mlp(width=4), VECTORS
    layers, tx = jinit.describe(net, x), optax.adam(1e-3)

    def recycle(state, key):
        sizes = jinit.activity(net, state.params, x)
        dormant = {path: size <= 0.025 * size.mean() for path, size in sizes.items()}
        plan = jinit.plan(state, jinit.recipes.recycle(dormant), layers=layers)
        return plan.reset(plan.apply(key, state))

    def step(state, key):
        gradient = jax.grad(lambda p: net.apply({"params": p}, x).sum())(state.params)
        state = state.apply_gradients(grads=gradient)
        state = lax.cond(state.step == 2, recycle, lambda state, _: state, state, key)
        return state, (state.params, state.opt_state[0].mu)

    @jax.jit
    @jax.vmap
    def train(dead):
        params = net.init(key, x)["params"]
        params["Dense_0"]["bias"] = jnp.where(dead, -100.0, 1.0)
        params["Dense_1"]["bias"] += 3
        state = TrainState.create(apply_fn=net.apply, params=params, tx=tx)
        return lax.scan(step, state, jax.random.split(key, 2))[1]

    train(np.stack([DEAD, DEAD]))
    dead = np.array([DEAD, ~DEAD])
    with compilations() as compiled:
        params, momentum = jax.device_get(train(dead))
    assert not compiled
    assert params["Dense_1"]["kernel"][:, 0].all()
    np.testing.assert_array_equal(params["Dense_0"]["bias"][:, 1] == 0, dead)
    np.testing.assert_array_equal(params["Dense_1"]["kernel"][:, 1].any(-1), ~dead)
    np.testing.assert_array_equal(momentum["Dense_0"]["bias"][:, 1] == 0, dead)


def test_the_optimizer_restarts_exactly_the_entries_that_a_traced_mask_changes(key):
    net, tx = Mlp(width=4), optax.sgd(0.1, momentum=0.9)
    params = shaken(jinit.init(key, net, VECTORS))
    _, state = tx.update(jax.tree.map(jnp.ones_like, params), tx.init(params))
    layers = jinit.describe(net, VECTORS)

    @jax.jit
    def recycle(masks):
        plan = jinit.plan(params, jinit.recipes.recycle(masks), layers=layers)
        new = plan.apply(key, params)
        return new, plan.reset(state, tx.init(new))

    new, new_state = recycle({"Dense_0/kernel": DEAD, "Dense_1/kernel": ~DEAD})
    changes = changed(params, new)
    assert (changes["Dense_1/kernel"] == DEAD[:, None] | ~DEAD).all()
    assert not new["params"]["Dense_1"]["kernel"][DEAD].any()
    for path, momentum in by_path(new_state[0].trace).items():
        np.testing.assert_array_equal(momentum == 0, changes.get(path, False))


@pytest.mark.slow
def test_an_nnx_model_with_weight_norm_and_its_optimizer(key):
    rngs = nnx.Rngs(0)
    first, head = nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)
    first.bias[...] = jnp.where(DEAD, -100.0, 3.0)
    normed = [nnx.WeightNorm(layer, rngs=rngs) for layer in (first, head)]
    model = nnx.Sequential(normed[0], nnx.relu, normed[1])
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param)))

    @nnx.jit
    def recycle(model, optimizer):
        sizes = jinit.activity(model, VECTORS)
        rules = jinit.recipes.recycle({path: x == 0 for path, x in sizes.items()})
        plan = jinit.plan(model, rules, inputs=(VECTORS,))
        nnx.update(model, nnx.state(plan.apply(key, model)))
        nnx.update(optimizer, nnx.state(plan.reset(optimizer)))

    before = nnx.clone(model)(VECTORS)
    recycle(model, optimizer)
    np.testing.assert_allclose(nnx.clone(model)(VECTORS), before, rtol=1e-5)
    np.testing.assert_array_equal(first.bias[...] == 0, DEAD)
    momentum = optimizer.opt_state[0].mu["layers"][0]["layer_instance"]["bias"]
    np.testing.assert_array_equal(momentum[...] == 0, DEAD)
