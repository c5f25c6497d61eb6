"""`statistics="reset"`, against each library's own fresh state."""

import functools

import chex
import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit

X = np.arange(12, dtype="f4").reshape(4, 3)
RULES = {"**/b/**": jinit.ones, "**": jinit.keep}


class Norms(nn.Module):
    is_affine: bool = True
    second: str = "b"

    @nn.compact
    def __call__(self, x, _=None):
        options = {"use_scale": self.is_affine, "use_bias": self.is_affine}
        x = nn.BatchNorm(False, name="a")(x)
        return nn.BatchNorm(False, name=self.second, **options)(x + 1), None


@functools.partial(jax.jit, static_argnums=0)
def trained(net, key):
    """The variables when fresh, and after one batch."""
    fresh = net.init(key, X, None)
    return fresh, fresh | net.apply(fresh, X, None, mutable="batch_stats")[1]


@pytest.mark.parametrize("is_affine", [True, False])
def test_linen(key, is_affine):
    fresh, old = trained(Norms(is_affine), key)
    plan = jinit.plan(old, RULES, statistics="reset")
    assert plan["b/var"][0].action == jinit.ones
    expected = {"a": old["batch_stats"]["a"], "b": fresh["batch_stats"]["b"]}
    for new in (
        jinit.reinit(key, old, RULES, statistics="reset"),
        jax.jit(plan.apply)(key, old),
    ):
        chex.assert_trees_all_equal(new["batch_stats"], expected)


@pytest.mark.parametrize("is_affine", [True, False])
@pytest.mark.parametrize("rules", [{"**": jinit.ones}, jinit.recipes.resnet()])
def test_they_restart_by_default_with_a_redrawn_norm(key, rules, is_affine):
    fresh, old = trained(Norms(is_affine, second="bn"), key)
    plan = jinit.plan(old, rules)
    new = plan.apply(key, old)
    chex.assert_trees_all_equal(new["batch_stats"], fresh["batch_stats"])
    chex.assert_trees_all_equal(plan.apply(key, old["params"]), new["params"])


def test_they_stay_with_a_norm_that_is_not_redrawn(key):
    _, old = trained(Norms(), key)
    for new in (
        jinit.reinit(key, old, RULES, statistics="keep"),
        jinit.reinit(key, old, {"**/bias": jinit.zeros}),
        jinit.reinit(key, old, {"**": jinit.blend(jinit.ones, 0.9, 0.1)}),
    ):
        chex.assert_trees_all_equal(new["batch_stats"], old["batch_stats"])
    with pytest.raises(ValueError, match=r"statistics.*reset"):
        jinit.reinit(key, old, RULES, statistics=True)


def test_one_layer_of_a_stack(key):
    axes = {"params": 0, "batch_stats": 0}
    net = nn.scan(Norms, variable_axes=axes, split_rngs={"params": True}, length=3)()
    _, old = trained(net, key)
    rules, layers = [(lambda p: p.index == 1, "ones")], jinit.describe(net, X, None)
    new = jinit.reinit(key, old, rules, layers=layers, statistics="reset")
    expected = np.array(old["batch_stats"]["b"]["mean"])
    expected[1] = 0
    assert expected.any()
    np.testing.assert_array_equal(new["batch_stats"]["b"]["mean"], expected)


def test_nnx(key):
    def build():
        return nnx.Dict({n: nnx.BatchNorm(3, rngs=nnx.Rngs(0)) for n in "ab"})

    old = build()
    old["b"](old["a"](X) + 1)
    new = jinit.reinit(key, old, RULES, statistics="reset")
    for name, expected in (("a", old), ("b", build())):
        chex.assert_trees_all_equal(
            *(nnx.state(each[name], nnx.BatchStat) for each in (new, expected))
        )
    assert old["b"].mean[...].all()


def test_haiku(key):
    def forward(x):
        for name in "ab":
            x = hk.BatchNorm(True, True, 0.9, name=name)(x + 1, True)
        return x

    net = hk.transform_with_state(forward)
    apply = jax.jit(net.apply)
    params, fresh = jinit.init(key, net.init, X)
    _, old = apply(params, fresh, None, X)
    _, new = jinit.reinit(key, (params, old), RULES, statistics="reset")
    assert (new["b/~/var_ema"]["average"] == 1).all()
    _, later = apply(params, new, None, X)
    for name in old:
        if name.startswith("a"):
            chex.assert_trees_all_equal(new[name], old[name])
        else:  # it goes on as from the start
            chex.assert_trees_all_close(later[name], old[name], atol=1e-6)
    mean = {"**": jinit.blend(jinit.copy_from((params, old)), 0.5, 0.5)}
    chex.assert_trees_all_close(jinit.reinit(key, (params, old), mean)[1], old)


class EqxNorms(eqx.Module):
    a: eqx.nn.BatchNorm
    b: eqx.nn.BatchNorm

    def __init__(self, mode):
        self.a, self.b = (eqx.nn.BatchNorm(3, "batch", mode=mode) for _ in "ab")

    def __call__(self, x, state):
        x, state = self.a(x, state)
        return self.b(x + 1, state)


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_equinox(key, mode):
    @eqx.filter_jit
    def run(model, state):
        over = {"in_axes": (0, None), "out_axes": (0, None), "axis_name": "batch"}
        return jax.vmap(model, **over)(X, state)[1]

    def build():
        return eqx.nn.make_with_state(EqxNorms)(mode)

    model, old = build()[0], run(*build())
    tree = {"before": old, "model": model}
    new = jinit.reinit(key, tree, RULES, statistics="reset")["before"]
    chex.assert_trees_all_equal(new.substate(model.a), old.substate(model.a))
    # It goes on as from the start. In one mode the start itself is arbitrary.
    chex.assert_trees_all_close(
        run(model, new).substate(model.b), old.substate(model.b), atol=1e-6
    )
    _, copied = jinit.reinit(key, build(), {"**": jinit.copy_from((model, old))})
    chex.assert_trees_all_equal(copied, old)
    mean = jinit.blend(jinit.copy_from((model, old)), 0.5, 0.5)
    chex.assert_trees_all_close(jinit.reinit(key, (model, old), {"**": mean})[1], old)
    with pytest.raises(ValueError, match=r"\(params, state\)"):
        jinit.reinit(key, model, RULES, statistics="reset")


def test_copied_statistics_are_not_reset(key):
    fresh, old = trained(Norms(), key)
    rules = {"b/*": jinit.ones, "**": jinit.copy_from(old)}
    later = jax.tree.map(lambda x: x + 5, old)
    new = jinit.reinit(key, later, rules, statistics="reset")
    expected = {"a": old["batch_stats"]["a"], "b": fresh["batch_stats"]["b"]}
    chex.assert_trees_all_equal(new["batch_stats"], expected)


def test_what_it_cannot_reset_is_refused(key):
    _, old = trained(Norms(), key)
    with pytest.raises(ValueError, match="all the variables"):
        jinit.reinit(key, old["params"], RULES, statistics="reset")
    old["batch_stats"]["b"]["u"] = jnp.full(3, 7.0)
    with pytest.raises(ValueError, match=r"(?s)statistics='keep'.*b/u"):
        jinit.reinit(key, old, RULES)


def test_a_function_for_parameters_may_fail_on_a_statistic(key):
    _, old = trained(Norms(is_affine=False), key)
    by_name = {"a/scale": jinit.ones, "a/bias": jinit.zeros}
    rules = {"**": jinit.per_param(lambda part: by_name[part.path])}
    new = jinit.reinit(key, old, rules, statistics="reset")
    chex.assert_trees_all_equal(new["batch_stats"]["b"], old["batch_stats"]["b"])
    np.testing.assert_array_equal(new["batch_stats"]["a"]["var"], 1)
