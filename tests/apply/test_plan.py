import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jinit
from tests.helpers import TOKENS, Mlp, Tied, Transformer, compilations

X = np.ones((2, 4), "f4")


@pytest.fixture(scope="module")
def variables(key):
    return jinit.init(key, Mlp(), X)


def test_the_printed_plan():
    net = Mlp(depth=12)
    shapes = jax.eval_shape(net.init, jax.random.key(0), X)
    rules = {"head/**": "keep", "**/kernel": jinit.he_normal()}
    assert [
        line.split()
        for line in str(
            jinit.plan(shapes, rules, layers=jinit.describe(net, X))
        ).splitlines()[2:]
    ] == [
        line.split()
        for line in [
            "Dense_0/bias (16,) (no rule) 4/16 16",
            "Dense_0/kernel (4,16) he_normal() 4/16 0.707 64",
            "Dense_{1..11}/bias (16,) (no rule) 16/16 176",
            "Dense_{1..11}/kernel (16,16) he_normal() 16/16 0.354 2,816",
            "head/bias (10,) head keep 16/10 10",
            "head/kernel (16,10) head keep 16/10 160",
            "3,242 parameters in 26 leaves (12.66 KiB): 2,880 initialized, "
            "170 kept by a rule, 192 matched by no rule.",
        ]
    ]


def test_96_layers_fit_a_screen_and_nothing_is_allocated(key):
    one = jax.eval_shape(Transformer(depth=1, width=8192).init, key, TOKENS)["params"]
    shapes = {f"blocks_{index}": one["blocks_0"] for index in range(96)}
    by_depth = jinit.per_param(
        lambda p: jinit.normal(0.02 / (1 + int(p.path.split("/")[0][7:])))
    )
    with compilations() as compiled:
        text = str(
            jinit.plan(shapes, {"*/down/kernel": by_depth, "blocks_7/up/*": "zeros"})
        )
    assert not compiled
    assert len(text.splitlines()) < 25
    assert "blocks_{0..6,8..95}/up/kernel" in text
    assert "0.02..0.000208" in text


def test_names_are_neither_html_nor_markup():
    plan = jinit.plan({"<b>[red]": jnp.ones(2)}, {"**": "zeros"})
    assert "&lt;b&gt;[red]" in plan._repr_html_()
    assert "<b>[red]" in str(plan)


def test_a_plan_of_shapes_applies_to_arrays(variables, key):
    rules = {"head/*": jinit.normal()}
    plan = jinit.plan(jax.eval_shape(lambda: variables), rules)
    chex.assert_trees_all_equal(
        plan.apply(key, variables), jinit.reinit(key, variables, rules)
    )


def test_the_mask_works_in_optax(variables):
    params = variables["params"]
    freeze = optax.masked(
        optax.set_to_zero(), jinit.plan(params, {"head/*": "ones"}).mask
    )
    updates, _ = freeze.update(jax.tree.map(jnp.ones_like, params), freeze.init(params))
    assert not updates["head"]["kernel"].any()
    assert updates["Dense_0"]["kernel"].all()


def test_the_mask_works_in_an_nnx_optimizer(key):
    model = Tied(key)
    freeze = optax.masked(optax.set_to_zero(), jinit.plan(model, {"bn/*": "ones"}).mask)
    optimizer = nnx.Optimizer(
        model, optax.chain(optax.adam(1.0), freeze), wrt=nnx.Param
    )
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param)))
    assert not model.bn.bias[...].any()
    assert model.head.bias[...].all()
