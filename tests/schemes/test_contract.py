import copy
import functools
import inspect
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jinit
from tests.helpers import compilations, scanned
from tests.schemes.catalogue import SHAPE, SOURCES, build

NARROW = ["bfloat16", "float8_e4m3fn"]


@pytest.fixture(autouse=True)
def _strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def call_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(arg.name, arg.default) for arg in parameters if arg.name != "self"]


def draw_all(key, dtype=None):
    """Every scheme's array. One program for all compiles faster than one for each."""
    return {source: build(source)(key, SHAPE, dtype) for source in SOURCES}


@functools.cache
def narrow_draws():
    """By dtype and then by source, the draws for key 0."""
    return jax.jit(lambda key: {dtype: draw_all(key, dtype) for dtype in NARROW})(
        jax.random.key(0)
    )


@functools.cache
def batched_draws():
    """By source, the draws for keys 1 and 0."""
    keys = jnp.stack([jax.random.key(1), jax.random.key(0)])
    return jax.jit(jax.vmap(draw_all))(keys)


@functools.cache
def planned_and_drawn():
    """The plan and the result for a tree with one kernel for each scheme."""
    kernel = np.zeros((64, 64, 12), np.float32)
    tree = {f"conv{number}": {"kernel": kernel} for number in range(len(SOURCES))}
    rules = {
        f"{name}/kernel": build(source)
        for name, source in zip(tree, SOURCES, strict=True)
    }
    return jinit.plan(tree, rules), jinit.reinit(jax.random.key(0), tree, rules)


@pytest.mark.parametrize("source", SOURCES)
class TestEveryScheme:
    def test_is_a_value(self, source):
        init = build(source)
        assert repr(init) == source
        assert (
            init
            == build(source)
            == pickle.loads(pickle.dumps(init))
            == copy.deepcopy(init)
        )
        assert hash(init) == hash(build(source))
        assert sum(init == build(other) for other in SOURCES) == 1
        # Any callable is an instance of the protocol, so make the call that it names.
        named = dict(call_parameters(jinit.Initializer.__call__))
        assert list(named) == ["key", "shape", "dtype", "out_sharding"]
        named |= {"key": jax.random.key(0), "shape": SHAPE}
        assert jax.eval_shape(lambda: init(**named)).shape == SHAPE
        with pytest.raises(AttributeError, match="immutable"):
            init.scale = 3

    def test_keys_and_shapes_in_any_form(self, source, key):
        init = build(source)
        expected = init(key, SHAPE)
        assert (expected.shape, expected.dtype) == (SHAPE, jnp.float32)
        with compilations() as compiled:
            again = build(source)(key, [np.int64(size) for size in SHAPE], jnp.float32)
        assert not compiled
        np.testing.assert_array_equal(again, expected)
        np.testing.assert_array_equal(init(jax.random.PRNGKey(0), SHAPE), expected)
        assert init(key, (3, 0, 12)).shape == (3, 0, 12)
        rbg = jax.eval_shape(lambda k: init(k, SHAPE), jax.random.key(0, impl="rbg"))
        assert rbg.shape == SHAPE

    def test_vmap_under_jit(self, source, key):
        batch = np.asarray(batched_draws()[source])
        np.testing.assert_allclose(batch[1], build(source)(key, SHAPE), atol=2e-6)

    @pytest.mark.parametrize("dtype", NARROW)
    def test_narrow_types_round_the_float32_draw(self, source, dtype, key):
        wide = np.asarray(build(source)(key, SHAPE))
        narrow = narrow_draws()[dtype][source]
        assert narrow.dtype == dtype
        info, narrow = jnp.finfo(dtype), np.asarray(narrow).astype(np.float32)
        np.testing.assert_allclose(
            narrow, wide, rtol=float(info.eps), atol=float(info.smallest_subnormal)
        )
        assert np.mean(narrow == wide.astype(dtype).astype(np.float32)) > 0.9

    def test_float64_when_asked(self, source, key):
        with jax.enable_x64(True):
            assert (
                jax.eval_shape(lambda: build(source)(key, SHAPE, jnp.float64)).dtype
                == "float64"
            )
            assert (
                jax.eval_shape(lambda: build(source)(key, SHAPE, jnp.float32)).dtype
                == "float32"
            )

    def test_the_plan_expects_the_std_that_is_drawn(self, source):
        plan, tree = planned_and_drawn()
        layer = f"conv{SOURCES.index(source)}"
        (part,) = plan[f"{layer}/kernel"]
        if source.startswith("shifted"):
            assert part.std is None
        else:
            drawn = np.asarray(tree[layer]["kernel"], float)
            assert drawn.std() == pytest.approx(part.std, rel=0.025, abs=1e-9)


def test_every_scheme_lowers_for_every_platform(key):
    draw = jax.jit(lambda key: draw_all(key, jnp.bfloat16))
    exported = jax.export.export(draw, platforms=["cpu", "cuda", "tpu"])(key)
    assert [array.shape for array in exported.out_avals] == [SHAPE] * len(SOURCES)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_he_normal(self):
        key = jax.random.key(3)
        ours = self.variant(lambda key: jinit.he_normal()(key, SHAPE))(key)
        chex.assert_trees_all_close(
            ours, jax.nn.initializers.he_normal()(key, SHAPE), rtol=2e-6
        )


def test_a_rebuilt_model_is_not_traced_again(key):
    @chex.assert_max_traces(n=1)
    def init(model):
        return model.init(key, jnp.ones((1, 4)))

    compiled = jax.jit(init, static_argnums=0)
    first, second = (
        compiled(nn.Dense(3, kernel_init=jinit.he_normal())) for _ in range(2)
    )
    chex.assert_trees_all_equal(first, second)


@pytest.mark.parametrize(
    "make",
    [
        jinit.normal,
        jinit.uniform,
        jinit.constant,
        jinit.orthogonal,
        jinit.identity,
        lambda x: jinit.he_normal(gain=x),
        lambda x: jinit.lecun_uniform(fan_in=x),
        lambda x: jinit.truncated_normal(1.0, lower=6 * x, upper=7.0, corrected=True),
        lambda x: jinit.sparse(x),
        lambda x: jinit.scaled(jinit.ones, x),
    ],
)
def test_numbers_can_be_swept_with_vmap(make, key):
    sweep = jax.jit(jax.vmap(lambda x, key: make(x)(key, SHAPE), in_axes=(0, None)))
    swept = np.asarray(sweep(np.float32([0.25, 0.75]), key))
    for row, number in zip(swept, (0.25, 0.75), strict=True):
        np.testing.assert_allclose(row, make(number)(key, SHAPE), rtol=2e-5, atol=1e-6)


def test_a_traced_scheme_is_not_hashable():
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda x: hash(jinit.normal(x)))(1.0)


def test_an_array_argument_is_copied(key):
    value = np.arange(3.0)
    init = jinit.constant(value)
    value[0] = 9
    assert init == jinit.constant(np.arange(3.0)) != jinit.constant(value)
    np.testing.assert_array_equal(init(key, (2, 3)), [[0, 1, 2]] * 2)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("init", "dtype"),
    [
        (jinit.he_normal(), "float32"),
        (jinit.lecun_normal(), "complex64"),
        (jinit.orthogonal(), "float32"),
        (jinit.zeros, "float32"),
    ],
)
def test_out_sharding(init, dtype, axis_type, key):
    mesh = jax.make_mesh(
        (2, 4), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu")
    )
    sharding, expected = NamedSharding(mesh, P("a", "b")), init(key, (8, 8), dtype)
    with jax.set_mesh(mesh):
        traced = jax.jit(lambda k: init(k, (8, 8), dtype, out_sharding=P("a", "b")))(
            key
        )
    for drawn in (traced, init(key, (8, 8), dtype, sharding)):
        assert drawn.sharding.is_equivalent_to(sharding, 2)
        np.testing.assert_allclose(drawn, expected, atol=1e-6)


def test_in_flax_layers_and_lifted_transforms(key):
    class Cell(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Dense(4, kernel_init=jinit.orthogonal(), bias_init=jinit.ones)(
                x
            ), None

    net, x = scanned(nn.remat(Cell), 3)(), jnp.ones((1, 4))
    variables = net.init(key, x, None)
    kernels = np.asarray(variables["params"]["Dense_0"]["kernel"])
    np.testing.assert_allclose(np.linalg.svd(kernels, compute_uv=False), 1, atol=1e-5)
    assert not np.allclose(kernels[0], kernels[1])
    assert net.apply(variables, x, None)[0].shape == (1, 4)
    layer = nnx.Linear(2, 2, kernel_init=jinit.identity(), rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(layer.kernel[...], np.eye(2))
