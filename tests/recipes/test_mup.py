import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jinit
from jinit import recipes
from tests.helpers import Mlp, NnxTransformer, by_path


def test_mup_passes_the_coordinate_check(key):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(64, 32)).astype("f4"), rng.integers(10, size=64)
    widths, base = [128, 512, 2048], jinit.describe(Mlp(3, 128), x)

    def changes(width, use_mup):
        net = Mlp(3, width)
        params = jinit.init(
            key, net, x, rules=recipes.mup(base, readout="head/*") if use_mup else ()
        )["params"]
        scales = recipes.mup_multipliers(params, base, readout="head/*")
        optimizer = (
            optax.chain(optax.adam(1e-3), scales) if use_mup else optax.adam(1e-3)
        )

        def forward(params):
            logits, seen = net.apply({"params": params}, x, capture_intermediates=True)
            return seen["intermediates"]["Dense_2"]["__call__"][0], logits * (
                scales.readout if use_mup else 1
            )

        @jax.jit
        def step(params):
            gradients = jax.grad(
                lambda p: optax.softmax_cross_entropy_with_integer_labels(
                    forward(p)[1], y
                ).mean()
            )(params)
            stepped = optax.apply_updates(
                params, optimizer.update(gradients, optimizer.init(params))[0]
            )
            return [
                abs(new - old).mean()
                for new, old in zip(forward(stepped), forward(params), strict=True)
            ]

        return step(params)

    standard, mup = (
        np.polyfit(np.log(widths), np.log([changes(w, use) for w in widths]), 1)[0]
        for use in (False, True)
    )
    assert (standard > 0.6).all(), standard
    assert (abs(mup) < 0.2).all(), mup


def test_mup_stds_and_an_nnx_optimizer(key):
    base = nnx.eval_shape(lambda: NnxTransformer(key, depth=1, width=16, scan=True))
    rules = recipes.mup(base, readout="head/kernel")
    model = jinit.init(key, lambda key: NnxTransformer(key, scan=True), rules=rules)
    before = by_path(model)
    stds = [
        before[path].std()
        for path in ("embed/embedding", "blocks/attn/out/kernel", "head/kernel")
    ]
    np.testing.assert_allclose(stds, [1 / 4, 1 / 8, 1 / 4], rtol=0.03)
    scales = recipes.mup_multipliers(model, base, readout="head/kernel")
    optimizer = nnx.Optimizer(model, optax.chain(optax.sgd(1.0), scales), wrt=nnx.Param)
    nnx.jit(
        lambda m, o: o.update(m, jax.tree.map(jnp.ones_like, nnx.state(m, nnx.Param)))
    )(model, optimizer)
    moved = {
        path: round(float((before[path] - after).mean()), 4)
        for path, after in by_path(model).items()
    }
    assert moved == {
        path: 0.25 if re.match("blocks.*kernel", path) else 1 for path in before
    }
    with pytest.raises(ValueError, match="base model has no such parameter"):
        jinit.plan(nnx.eval_shape(NnxTransformer, key), rules)
