import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from benchmarks.odd_inits import PIECES, odd_init
from jinit._engine import batching, jobs
from tests.engine.helpers import under_jit
from tests.helpers import assert_same_tree, compilations

X = np.ones((1, 5), "f4")


def mlp(*widths):
    return nn.Sequential([nn.Dense(width) for width in widths])


def nnx_layers(key):
    rngs = nnx.Rngs(key)
    layers = [nnx.Linear(3, 700, rngs=rngs), nnx.Embed(9, 4, rngs=rngs)]
    return nnx.state(nnx.List([*layers, nnx.Linear(4, 2, rngs=rngs)]))


def chained_keys(key):
    leaves = []
    for size in (3, 2049, 1):
        key, own_key = jax.random.split(key)
        leaves.append(size * jax.random.uniform(own_key, (size,)))
    return [*leaves, jnp.array(1.0), jnp.zeros((2, 0)), np.arange(2)]


@pytest.mark.parametrize(
    "init",
    [lambda key: mlp(500, 7, 1).init(key, X), nnx_layers, chained_keys],
    ids=["linen", "nnx", "chained"],
)
def test_many_seeds_get_the_models_own_values(init, key):
    keys = jax.random.split(key, 2)
    ours = jax.jit(jax.vmap(lambda key: jinit.init(key, init)))(keys)
    assert_same_tree(ours, under_jit(jax.vmap(init))(keys))


@pytest.mark.slow
@pytest.mark.parametrize("name", PIECES)
def test_odd_inits_under_jit(name, key):
    init = odd_init(0, 8, 3, [name])
    ours, theirs = (
        under_jit(lambda key: jinit.init(key, init))(key),
        under_jit(init)(key),
    )
    with jax.enable_x64(True):
        assert_same_tree(ours, theirs, rtol=1e-5)


def test_under_jit_a_distribution_is_traced_once_for_all_shapes(key):
    jaxpr = jax.make_jaxpr(lambda key: jinit.init(key, mlp(2, 3, 4, 5), X))(key)
    assert str(jaxpr).count(" erf_inv ") == 1
    assert "random_fold_in" not in str(jaxpr)


def test_a_traced_scale_keeps_its_gradient(key):
    def total(scale):
        def init(key):
            noise = jax.random.normal(key, (4,))
            return [scale * noise + jax.lax.stop_gradient(scale)]

        return jinit.init(key, init)[0].sum()

    assert jax.grad(total)(2.0) == pytest.approx(jax.random.normal(key, (4,)).sum())


@pytest.mark.parametrize(
    "rules", [(), {"**/kernel": jinit.normal(0.1)}], ids=["own", "rule"]
)
def test_an_accelerator_compiles_one_program_for_many_shapes(rules, key, monkeypatch):
    net = mlp(11, 13, 450, 17)
    expected = jinit.init(key, net, X, rules=rules)
    monkeypatch.setattr(jobs, "_single_cpu", lambda sharding: None)
    with compilations() as compiled:
        batched = jinit.init(key, net, X, rules=rules)
    assert len(compiled) == 1
    assert_same_tree(batched, expected)

    monkeypatch.setattr(batching, "_MAX_BATCH", 8000)
    assert_same_tree(jinit.init(key, net, X, rules=rules), expected)
