"""Recycling in each library's own layers."""

import functools
import pickle

import equinox as eqx
import haiku as hk
import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from tests.helpers import TOKENS, Mlp, Transformer, by_path, scanned
from tests.recycling.models import IMAGES, VECTORS, changed, recycled, shaken

DEAD = np.array([False, True, False, True])


class LinenAgent(nn.Module):
    norm: object = functools.partial(nn.BatchNorm, use_running_average=True)

    @nn.compact
    def __call__(self, x):
        x = nn.relu(self.norm(name="norm")(nn.Conv(4, (3, 3), name="conv")(x)))
        x = nn.avg_pool(x, (2, 2), (2, 2)).reshape(len(x), -1)
        x = nn.relu(nn.Dense(5, name="hidden")(x))
        return nn.Dense(3, name="policy")(x), nn.Dense(1, name="value")(x)


class NnxAgent(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.conv = nnx.Conv(2, 4, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.hidden = nnx.Linear(64, 5, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, deterministic=True)
        self.policy = nnx.Linear(5, 3, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.norm(self.conv(x))).reshape(len(x), -1)
        return self.policy(self.dropout(nnx.relu(self.hidden(x))))


class EquinoxAgent(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    hidden: eqx.nn.Linear
    policy: eqx.nn.Linear

    def __init__(self, key):
        self.conv = eqx.nn.Conv2d(2, 4, 3, padding=1, key=key)
        self.norm = eqx.nn.BatchNorm(4, "batch", mode="batch")
        self.hidden = eqx.nn.Linear(16, 5, key=key)
        self.policy = eqx.nn.Linear(5, 3, key=key)

    def __call__(self, x, state):
        x, state = self.norm(self.conv(x.transpose(2, 0, 1)), state)
        x = eqx.nn.MaxPool2d(2, 2)(jax.nn.relu(x)).ravel()
        return self.policy(jax.nn.relu(self.hidden(x))), state


@hk.transform_with_state
def haiku_agent(x):
    x = hk.Conv2D(4, 3, name="conv")(x)
    x = jax.nn.relu(hk.BatchNorm(True, True, 0.9, name="norm")(x, is_training=True))
    x = jax.nn.relu(hk.Linear(5, name="hidden")(hk.Flatten()(x)))
    return hk.Linear(3, name="policy")(x)


def agent(library, key):
    """A model's tree, and its forward pass."""
    if library == "linen":
        return jinit.init(key, LinenAgent(), IMAGES), LinenAgent().apply
    if library == "nnx":
        return jinit.init(key, NnxAgent), lambda model, x: nnx.clone(model)(x)
    if library == "haiku":
        tree = jinit.init(key, haiku_agent, IMAGES)
        return tree, lambda tree, x: haiku_agent.apply(*tree, None, x)

    def forward(tree, x):
        model, state = tree
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)

    return eqx.nn.make_with_state(EquinoxAgent)(key), forward


def path_of(tree, module, role):
    layers = jinit.describe(tree)
    (path,) = [x for x in layers if f"{module}/" in x and layers[x].role == role]
    return path


@pytest.mark.parametrize(
    "library",
    [
        "linen",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("nnx", "haiku", "equinox")
        ),
    ],
)
def test_dead_channels_restart_and_the_function_stays(key, library):
    tree, forward = agent(library, key)
    tree = shaken(tree)
    bias = path_of(tree, "norm", "bias")
    kill = jinit.masked(jinit.constant(-100), DEAD)
    tree = jinit.reinit(key, tree, {bias: kill})

    sizes = jax.jit(lambda x: jinit.activity(tree, x, forward=forward))(IMAGES)
    conv, hidden = (path_of(tree, name, "kernel") for name in ("conv", "hidden"))
    assert set(sizes) == {conv, hidden}
    np.testing.assert_array_equal(sizes[conv] == 0, DEAD)
    new = recycled(tree, {conv: DEAD}, IMAGES, forward=forward)

    def predict(tree):
        return jax.tree.leaves(jax.jit(lambda x: forward(tree, x))(IMAGES))[0]

    np.testing.assert_allclose(predict(new), predict(tree), rtol=1e-6)
    values, scale = by_path(new), path_of(tree, "norm", "scale")
    conv_bias = path_of(tree, "conv", "bias")
    assert set(changed(tree, new)) == {conv, conv_bias, scale, bias, hidden}
    for path, start in {conv_bias: 0, bias: 0, scale: 1}.items():
        np.testing.assert_array_equal(values[path].ravel() == start, DEAD)
    assert (values[hidden] == 0).mean() == 0.5


def test_running_statistics_restart_for_those_units_alone(key):
    variables = jinit.init(key, LinenAgent(), IMAGES)
    statistics = jax.tree.map(lambda x: x + 2, variables["batch_stats"])
    variables = {**variables, "batch_stats": statistics}
    new = recycled(variables, {"conv/kernel": DEAD}, IMAGES, forward=LinenAgent().apply)
    assert new["batch_stats"]["norm"]["mean"].tolist() == [2, 0, 2, 0]
    assert new["batch_stats"]["norm"]["var"].tolist() == [3, 1, 3, 1]


@pytest.mark.parametrize(
    "norm", [nn.LayerNorm, nn.RMSNorm, functools.partial(nn.GroupNorm, 2)]
)
def test_units_are_followed_through_norms_that_pool_them(key, norm):
    net = LinenAgent(norm)
    variables = shaken(jinit.init(key, net, IMAGES))
    new = recycled(variables, {"conv/kernel": DEAD}, IMAGES, forward=net.apply)
    changes = changed(variables, new)
    assert (np.tile(DEAD, 4) == changes.pop("hidden/kernel").T).all()
    assert "norm/scale" in changes
    assert all((mask == DEAD).all() for mask in changes.values())
    assert (new["params"]["norm"]["scale"][DEAD] == 1).all()


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.relu(nn.Dense(4, name="dense")(x)), None


class Stacked(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(4, name="stem")(x))
        return nn.Dense(2, name="head")(scanned(Layer, 3)(name="stack")(x, None)[0])


class Critic(nn.Module):
    @nn.compact
    def __call__(self, x):
        for name in ("first", "second"):
            x = nn.relu(nn.Conv(4, (3, 3), name=name)(x))
        return nn.Dense(1)(x.reshape(len(x), -1))


def ensemble(module):
    lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    return nn.vmap(module, in_axes=None, axis_size=3, **lifted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "path", "x"),
    [
        (Stacked(), "stack/dense", VECTORS),
        (ensemble(Mlp)(width=4), "Dense_0", VECTORS),
        (ensemble(Critic)(), "first", IMAGES),
    ],
)
def test_each_layer_of_a_stack_and_each_member_of_an_ensemble_has_its_units(
    key, net, path, x
):
    dead = np.eye(3, 4, dtype=bool)
    rules = {f"{path}/bias": jinit.masked(jinit.constant(-100), dead)}
    variables = jinit.reinit(key, shaken(jinit.init(key, net, x)), rules)
    layers = jinit.describe(net, x)

    @jax.jit
    def recycle(variables):
        sizes = jinit.activity(net, variables, x)
        rules = jinit.recipes.recycle(jax.tree.map(lambda size: size == 0, sizes))
        new = jinit.reinit(key, variables, rules, layers=layers)
        return sizes, new, net.apply(variables, x), net.apply(new, x)

    sizes, new, before, after = recycle(variables)
    assert (sizes[f"{path}/kernel"][dead] == 0).all()
    np.testing.assert_allclose(after, before, rtol=1e-6)
    was_dead = sizes[f"{path}/kernel"] == 0
    np.testing.assert_array_equal(by_path(new)[f"{path}/bias"] == 0, was_dead)


def test_activity_is_measured_before_dropout(key):
    def sizes(rate):
        dropout = nn.Dropout(rate, deterministic=False)
        net = nn.Sequential([nn.Dense(4), nn.relu, dropout, nn.Dense(2)])
        variables = jinit.init(key, net, VECTORS)
        return jax.jit(lambda: jinit.activity(net, variables, VECTORS, rngs=key))()

    (dropped,), (whole,) = sizes(0.5).values(), sizes(0.0).values()
    np.testing.assert_array_equal(dropped, whole)


def test_a_transformer_recycles_inside_its_feed_forward_blocks():
    layers = jinit.describe(Transformer(depth=2, width=8), TOKENS)
    for described in (layers, pickle.loads(pickle.dumps(layers))):
        paths = [path for path in described if described[path].recyclable]
        assert paths == ["blocks_0/up/kernel", "blocks_1/up/kernel"]


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"Dense0/kernel": DEAD}, "not the kernel"),
        ({"head/kernel": np.ones(10, bool)}, "not the kernel of a hidden"),
        ({"Dense_0/bias": DEAD}, "Dense_0/kernel"),
        ({"Dense_0/kernel": DEAD[:3]}, r"shape \(3,\), but .* \(4,\)"),
        ({"Dense_0/kernel": [1, 3]}, "booleans"),
        (DEAD, "must be a dict"),
    ],
)
def test_bad_masks_are_refused(key, masks, message):
    variables = jax.eval_shape(Mlp(width=4).init, key, VECTORS)
    layers = jinit.describe(Mlp(width=4), VECTORS)
    with pytest.raises((TypeError, ValueError), match=message):
        jinit.plan(variables, jinit.recipes.recycle(masks), layers=layers)


def test_it_needs_the_wiring_of_the_whole_model(key):
    variables = jax.eval_shape(Mlp(width=4).init, key, VECTORS)
    layers = jinit.describe(Mlp(width=4), VECTORS)
    rules = jinit.recipes.recycle({"Dense_1/kernel": DEAD})
    with pytest.raises(ValueError, match="from the model's computation"):
        jinit.plan(variables, rules)
    del layers["head/kernel"]
    with pytest.raises(ValueError, match="changes 'head/kernel'"):
        jinit.plan(variables, rules, layers=layers)


def test_the_recipe_is_saved_with_its_masks(tmp_path):
    rules = jinit.recipes.recycle({"Dense_0/kernel": DEAD})
    jinit.save_rules(rules, tmp_path / "rules.yaml")
    assert jinit.load_rules(tmp_path / "rules.yaml") == rules
    assert rules != jinit.recipes.recycle({"Dense_0/kernel": ~DEAD})
