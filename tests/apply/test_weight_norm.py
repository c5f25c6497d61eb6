"""Weight norm. The identity, passed through a layer, shows the kernel in use."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jinit
from tests.helpers import by_path, scanned

EYE = np.eye(4, dtype="f4")
WANTED = np.arange(16, dtype="f4").reshape(4, 4) - 5
KERNEL = jinit.where(role="kernel")
RULES = [(KERNEL, jinit.constant(WANTED))]


class Normed(nn.Module):
    feature_axes: object = -1

    @nn.compact
    def __call__(self, x):
        dense = nn.Dense(4, use_bias=False)
        return nn.WeightNorm(dense, feature_axes=self.feature_axes)(x)


def in_nnx(key, **options):
    rngs = nnx.Rngs(key)
    return nnx.WeightNorm(
        nnx.Linear(4, 4, use_bias=False, rngs=rngs), rngs=rngs, **options
    )


def in_equinox(key, **options):
    return eqx.nn.WeightNorm(eqx.nn.Linear(4, 4, False, key=key), **options)


# How to build the layer, and how to see its kernel. Each is one program for all tests.
LIBRARIES = {
    "linen": (
        lambda key: Normed().init(key, EYE),
        jax.jit(lambda variables: Normed().apply(variables, EYE)),
    ),
    "nnx": (in_nnx, jax.jit(lambda model: nnx.clone(model)(EYE))),
    "equinox": (in_equinox, eqx.filter_jit(lambda model: jax.vmap(model)(EYE).T)),
}


def assert_same(ours, theirs):
    chex.assert_trees_all_close(by_path(ours), by_path(theirs), atol=1e-6)


@pytest.fixture(params=LIBRARIES)
def library(request):
    return LIBRARIES[request.param]


def test_the_kernel_in_use_is_the_draw(key, library):
    build, used = library
    new = jinit.reinit(key, build(key), RULES)
    assert_allclose(used(new), WANTED, atol=1e-5)
    assert_same(jinit.init(key, build, rules=RULES, unmatched="error"), new)
    assert_allclose(
        used(jinit.reinit(key, build(key), {"**": RULES[0][1]})), WANTED, atol=1e-5
    )
    assert "<its kernel's norm>" in str(jinit.plan(new, RULES))


@jax.jit
@jax.grad
def linen_gradient(variables):
    return Normed().apply(variables, EYE).sum()


def test_zeros_are_zeros_and_can_learn(key, library):
    build, used = library
    for rules in ([(KERNEL, "zeros")], [(KERNEL, "zeros"), ("**", "zeros")]):
        assert not used(jinit.init(key, build, rules=rules)).any()
    variables = jinit.init(key, Normed(), EYE, rules=[(KERNEL, "zeros")])
    gradient = linen_gradient(variables)
    assert gradient["params"]["WeightNorm_0"]["Dense_0/kernel/scale"].all()


def test_blend_and_keep_read_the_kernel_in_use(key, library):
    build, used = library
    old = jinit.reinit(key, build(key), [(jinit.where(role="scale"), jinit.normal(1))])
    new = jinit.reinit(key, old, [(KERNEL, jinit.blend(jinit.ones, 0.5, 2))])
    assert_allclose(used(new), 0.5 * used(old) + 2, atol=1e-5)
    new = jinit.reinit(key, old, [(KERNEL, jinit.with_rows("keep", {1: "ones"}))])
    assert_allclose(used(new), used(old).at[1].set(1), atol=1e-5)


def test_a_magnitude_that_is_claimed_or_copied_is_left_to_that(key, library):
    build, used = library
    rules = [*RULES, (jinit.where(role="scale"), jinit.constant(3))]
    source = jinit.reinit(key, build(key), rules)
    assert_allclose(np.linalg.norm(used(source)), 6, rtol=1e-5)
    assert_same(jinit.reinit(key, build(key), {"**": jinit.copy_from(source)}), source)


@pytest.mark.parametrize("axes", [0, None, (0, 1)])
def test_other_feature_axes(key, axes):
    net = Normed(axes)
    new = jinit.init(key, net, EYE, rules=RULES)
    assert_allclose(net.apply(new, EYE), WANTED, atol=1e-5)
    if axes != 0:  # which a square kernel's shape can't show
        assert_same(jinit.reinit(key, net.init(key, EYE), RULES), new)
    model = jinit.reinit(key, in_nnx(key, feature_axes=axes), RULES)
    assert_allclose(model(EYE), WANTED, atol=1e-5)


@pytest.mark.slow
def test_equinox_with_one_norm_for_a_convolution(key):
    for axis in (None, 0):
        conv = eqx.nn.Conv1d(2, 3, 2, use_bias=False, key=key)
        model = jinit.reinit(
            key, eqx.nn.WeightNorm(conv, axis=axis), [(KERNEL, "ones")]
        )
        assert_allclose(model(jnp.ones((2, 2))), 4, rtol=1e-5)


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x, Normed(name="normed")(x)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
def test_one_layer_of_a_stack(key, axis):
    net = scanned(Step, 4, axis)()
    rules = [(KERNEL & (lambda p: p.index == 2), jinit.constant(WANTED))]
    old, new = net.init(key, EYE, None), jinit.init(key, net, EYE, None, rules=rules)
    before, after = (net.apply(each, EYE, None)[1] for each in (old, new))
    assert_allclose(after, before.at[2].set(WANTED), atol=1e-5)
    plan = jinit.plan(old, rules, layers=jinit.describe(net, EYE, None))
    assert_same(jax.jit(plan.apply)(key, old), new)
    moments = plan.reset(optax.TraceState(old)).trace
    chex.assert_trees_all_equal(
        jax.tree.map(lambda x: x == 0, moments),
        jax.tree.map(jnp.not_equal, old, plan.apply(key, old)),
    )


@pytest.mark.slow
def test_stacks_in_equinox_and_nnx(key):
    keys = jax.random.split(key, 3)
    stack = jinit.reinit(key, eqx.filter_vmap(in_equinox)(keys), RULES)
    used = eqx.filter_vmap(LIBRARIES["equinox"][1])(stack)
    assert_allclose(used, [WANTED] * 3, atol=1e-5)
    stack = jinit.reinit(key, nnx.vmap(in_nnx)(keys), RULES)
    assert_allclose(nnx.vmap(lambda model: model(EYE))(stack), [WANTED] * 3, atol=1e-5)


def test_a_recipe_does_not_draw_the_magnitude_as_a_vector(key):
    recipe, plain = jinit.recipes.espnet("chainer"), {"Dense_0": {"kernel": EYE}}
    used = Normed().apply(jinit.init(key, Normed(), EYE, rules=recipe), EYE)
    drawn = jinit.reinit(key, plain, recipe)["Dense_0"]["kernel"]
    assert_allclose(used, drawn, atol=1e-6)


def test_a_tree_of_shapes(key):
    shapes = jax.eval_shape(Normed().init, key, EYE)
    assert_allclose(
        Normed().apply(jinit.reinit(key, shapes, RULES), EYE), WANTED, atol=1e-5
    )


def norm(v):
    return jnp.linalg.norm(v, axis=0)


@pytest.mark.parametrize(
    "layer",
    [
        lambda v, g, x: x @ (g * v / norm(v)),
        lambda v, g, x: x @ (v * (g / (norm(v) + 1e-9))),
        lambda v, g, x: (x @ v) * (g / norm(v)),
        lambda v, g, x: g * (x @ (v * jax.lax.rsqrt((v**2).mean(0)))),
        lambda v, g, x: ((v / jnp.maximum(norm(v), 1e-9)).T * g[:, None] @ x.T).T,
    ],
)
def test_by_hand(key, layer):
    def forward(params, x):
        return layer(*params, x)

    def scanning(params, x):
        return jax.lax.scan(lambda x, own: (x, layer(*own, x)), x, params)[1]

    for run, stack in ((forward, ()), (scanning, (3,))):
        params = [np.ones((*stack, 4, 4), "f4"), np.ones((*stack, 4), "f4")]
        layers = jinit.describe(params, EYE, forward=run)
        used = jax.jit(run)(jinit.reinit(key, params, RULES, layers=layers), EYE)
        assert_allclose(used, np.broadcast_to(WANTED, used.shape), atol=1e-5)
    params = [jnp.ones((4, 4)), jnp.ones(4), jnp.ones(4)]
    layers = jinit.describe(params, EYE, forward=lambda p, x: layer(*p[:2], x) + p[2])
    assert [each.role for each in layers.values()] == ["kernel", "scale", "bias"]


@pytest.mark.parametrize(
    "layer",
    [
        lambda v, g, x: (x @ v) * g,
        lambda v, g, x: x @ (g * (v - v.mean(0)) / v.std(0)),
        lambda v, g, x: x @ (g * v / jnp.linalg.norm(v)),
        lambda v, g, x: g * (x @ v) / norm((x @ v).T)[:, None],
    ],
)
def test_what_only_looks_like_it(key, layer):
    params = [jnp.ones((4, 4)), jnp.ones(4)]
    layers = jinit.describe(params, EYE, forward=lambda p, x: layer(*p, x))
    assert not jinit.plan(params, {"0": "normal"}, layers=layers)["1"][0].changes


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shardings_and_dtypes_stay(key, kind):
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu")[:4])
    sharding = NamedSharding(mesh, P("x"))
    old = jax.tree.map(jnp.bfloat16, Normed().init(key, EYE))
    new = jinit.reinit(key, jax.device_put(old, sharding), RULES)
    for leaf in jax.tree.leaves(new):
        assert (leaf.sharding, leaf.dtype) == (sharding, jnp.bfloat16)
    assert_allclose(Normed().apply(jax.device_get(new), EYE), WANTED, rtol=0.02)
