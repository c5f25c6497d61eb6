"""`inputs=` and `forward=` in `reinit` and `plan`, and when modules' rules apply."""

import functools

import chex
import haiku as hk
import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState

import jinit
from tests.helpers import TOKENS, Transformer, by_path, scanned

IMAGE = jax.ShapeDtypeStruct((1, 8, 8, 4), "float32")
X = np.ones((1, 4), "f4")
RULES = {"**/kernel": jinit.xavier_normal()}


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Conv(4, (3, 3), use_bias=False)(x), None


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.BatchNorm(not train)(nn.Conv(4, (3, 3), feature_group_count=4)(x))
        x, _ = scanned(Step, 3)()(x, None)
        x = nn.ConvTranspose(4, (4, 4), (2, 2))(nn.Dropout(0.5)(x, not train))
        return nn.Dense(2)(x.mean((1, 2)))


def rows(plan):
    """What a plan knows of each part, by the path's last two names."""
    return {
        path.removeprefix("actor/"): [
            (part.param.layer, part.param.norm, part.fan_in, part.fan_out, part.std)
            for part in parts
        ]
        for path, parts in plan.items()
    }


def test_every_way_to_give_a_linen_model(key):
    net = Net()
    variables = jax.eval_shape(net.init, key, IMAGE)
    params = variables["params"]
    state = TrainState(0, net.apply, params, optax.sgd(1), ())
    expected = rows(jinit.plan(variables, RULES, layers=jinit.describe(net, IMAGE)))
    assert expected["Conv_0/kernel"][0][2:4] == (9, 9)
    for tree, forward in [
        (variables, net.apply),
        (params, net.apply),
        (params, net),
        (params, functools.partial(net.apply, train=False)),
        (variables, lambda tree, x: net.apply(tree, x, train=False)),
        ({"actor": variables}, lambda tree, x: net.apply(tree["actor"], x, False)),
        (state, None),
    ]:
        plan = jinit.plan(tree, RULES, inputs=(IMAGE,), forward=forward)
        assert rows(plan) == expected


@pytest.mark.parametrize("scan", [False, True])
def test_the_forward_pass_tells_what_the_init_does(key, scan):
    net = Transformer(depth=2, width=16, scan=scan)
    params = jax.eval_shape(net.init, key, TOKENS)["params"]
    layers = jinit.describe(params, TOKENS, forward=net.apply)
    assert layers == jinit.describe(net, TOKENS)


def test_reinit_with_inputs_gives_what_init_gives(key):
    net = hk.without_apply_rng(
        hk.transform(lambda x: hk.Conv2D(4, 3, feature_group_count=4)(x))
    )
    rules = {"**/w": jinit.he_normal(mode="fan_out")}
    built = jinit.init(key, net.init, IMAGE, rules=rules)
    blank = jax.tree.map(np.zeros_like, built)
    redrawn = jinit.reinit(key, blank, rules, inputs=(IMAGE,), forward=net.apply)
    chex.assert_trees_all_close(redrawn, built)


def test_a_model_that_can_be_called_needs_only_inputs():
    model = nnx.eval_shape(lambda: nnx.Linear(4, 2, rngs=nnx.Rngs(0)))
    plan = jinit.plan(model, [(jinit.where(head=True), jinit.zeros)], inputs=(X,))
    assert plan["kernel"][0].changes
    with pytest.raises(TypeError, match=r"forward=net.apply"):
        jinit.plan({"kernel": X}, RULES, inputs=(X,))


class Gate(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4, name="proj")(x)

    def init_rules(self):
        return {"proj/bias": jinit.constant(-2.0)}


class NnxGate(nnx.Module):
    def __init__(self):
        self.proj = nnx.Linear(4, 4, rngs=nnx.Rngs(0))

    def init_rules(self):
        return {"proj/bias": jinit.constant(-2.0)}


@pytest.mark.parametrize("is_linen", [False, True])
@pytest.mark.parametrize(
    ("rules", "bias"),
    [
        ({"proj/kernel": jinit.zeros}, 7),
        (jinit.recipes.forget_bias(), 7),
        (jinit.recipes.bert(), -2),
        ([], -2),
    ],
)
def test_modules_rules_apply_only_beside_a_recipe_or_alone(key, is_linen, rules, bias):
    model, options = nnx.eval_shape(NnxGate), {}
    if is_linen:
        model = jax.eval_shape(Gate().init, key, X)
        options = {"inputs": (X,), "forward": Gate().apply}
    trained = jax.tree.map(lambda leaf: np.full(leaf.shape, 7, "f4"), model)
    new = jinit.reinit(key, trained, rules, **options)
    assert (by_path(new)["proj/bias"] == bias).all()
