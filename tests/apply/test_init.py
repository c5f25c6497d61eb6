import random
from concurrent.futures import ThreadPoolExecutor

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from jinit._engine import interpreter, jobs
from tests.engine.helpers import under_jit
from tests.helpers import (
    TOKENS,
    Mlp,
    NnxTransformer,
    Tied,
    Transformer,
    assert_same_tree,
    scanned,
)

X = np.random.default_rng(0).normal(size=(4, 6)).astype("f4")


class Varied(nn.Module):
    @nn.compact
    def __call__(self, x, _=None, *, train=True):
        x = nn.Dense(
            6,
            kernel_init=nn.with_partitioning(
                nn.initializers.orthogonal(), (None, None)
            ),
        )(x)
        x = nn.Dropout(0.5, deterministic=not train)(nn.BatchNorm(not train)(x))
        self.variable(
            "noise", "draw", lambda: jax.random.uniform(self.make_rng("dropout"), (3,))
        )
        self.variable("cache", "index", lambda: jnp.array(0))
        self.param("half", nn.initializers.normal(), (3, 5), jnp.bfloat16)
        self.param("table", lambda key: jax.random.permutation(key, 5) * np.arange(5.0))
        return x * self.param("weak", lambda key: jnp.array(0.5)), None


class Stacked(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        stack = nn.scan(
            nn.remat(Varied),
            variable_axes=dict.fromkeys(("params", "batch_stats", "noise", "cache"), 0),
            split_rngs={"params": True, "dropout": True},
            length=3,
            metadata_params={nn.PARTITION_NAME: None},
        )
        return Varied()(stack()(x)[0], train=train)


class ActNorm(nn.Module):
    """Each scale depends on the data, through all the layers before it."""

    @nn.compact
    def __call__(self, x):
        for index in range(8):
            x = nn.Dense(6)(x)
            x = nn.tanh(x * self.param(f"scale_{index}", lambda key, x=x: 1 / x.std(0)))
        return x


@pytest.mark.slow
def test_linen_with_scan_remat_batch_norm_dropout_and_a_dict_of_keys(key):
    keys = {"params": key, "dropout": jax.random.key(1)}
    ours = jinit.init(keys, Stacked(), X, model_kwargs={"train": True})
    assert_same_tree(ours, under_jit(lambda: Stacked().init(keys, X, train=True))())


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
def test_a_transformer_from_shapes_alone(scan, key):
    net = Transformer(depth=2, width=16, scan=scan)
    assert_same_tree(
        jinit.init(key, net, jax.ShapeDtypeStruct((2, 8), "i4")),
        under_jit(net.init)(key, TOKENS),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        jax.random.PRNGKey,
        lambda seed: jax.random.key(seed, impl="rbg"),
        lambda seed: jax.random.key(seed, impl="philox2x32"),
    ],
)
def test_any_kind_of_key(make):
    class Cell(nn.Module):
        @nn.compact
        def __call__(self, x, _=None):
            return nn.Dense(6)(x), None

    for net in (Mlp(1), scanned(Cell, 2)()):
        assert_same_tree(jinit.init(make(3), net, X), under_jit(net.init)(make(3), X))


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [Tied, lambda key: NnxTransformer(key, 2, 16, scan=True)],
    ids=["tied", "stacked"],
)
def test_nnx(build, key):
    ours, theirs = jinit.init(key, build), build(key)
    assert nnx.graphdef(ours) == nnx.graphdef(theirs)
    assert_same_tree(nnx.state(ours), nnx.state(theirs))


def test_nnx_ties_and_rng_state_go_on(key):
    ours, theirs = jinit.init(key, Tied), Tied(key)
    assert ours.head.kernel is ours.embed.embedding
    for _ in range(2):
        np.testing.assert_array_equal(ours.drop(X), theirs.drop(X))

    def keeping_rngs(key):
        rngs = nnx.Rngs(key)
        return nnx.Dict(rngs=rngs, layer=nnx.Linear(16, 16, rngs=rngs))

    assert jinit.init(key, keeping_rngs).rngs() == keeping_rngs(key).rngs()


def test_an_init_that_depends_on_data(key):
    assert_same_tree(
        jinit.init(key, ActNorm(), X), under_jit(ActNorm().init)(key, X), rtol=1e-4
    )
    with pytest.raises(ValueError, match=r"scale_0.*only the shape"):
        jinit.init(key, ActNorm(), jax.ShapeDtypeStruct(X.shape, X.dtype))


@pytest.mark.slow
@pytest.mark.runs_as_is
def test_an_init_that_cannot_be_traced(key):
    class Branching(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Conv(6, (1,), feature_group_count=6, name="first")(x)
            return nn.Dense(3 if x.sum() > 0 else 4)(x)

    assert_same_tree(jinit.init(key, Branching(), X), Branching().init(key, X))
    rules, layers = (
        {"first/kernel": jinit.he_normal(mode="fan_out")},
        jinit.describe(Branching(), X, rngs=key),
    )
    assert layers["first/kernel"].groups == 6
    expected = jinit.reinit(key, Branching().init(key, X), rules, layers=layers)
    assert_same_tree(jinit.init(key, Branching(), X, rules=rules), expected)


@pytest.mark.runs_as_is
def test_side_effects_happen_once(key):
    calls = []

    def init(key):
        jax.debug.callback(lambda: calls.append(1))
        return {"w": jax.random.normal(key, (3,))}

    ours = jinit.init(key, init)
    jax.effects_barrier()
    assert calls == [1]
    assert_same_tree(ours, init(key))


@pytest.mark.runs_as_is
def test_the_models_own_error_comes_through(key):
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'x'"):
        jinit.init(key, Mlp())


@pytest.mark.slow
def test_rules_give_the_values_of_reinit(key):
    net = Transformer(depth=2, width=16, scan=True)
    rules = [
        ("embed/*", jinit.blend("normal", 0.5, 1)),
        (lambda part: part.index == 1 and "up" in part.path, jinit.he_uniform()),
        ("head/kernel", "orthogonal"),
    ]
    expected = jinit.reinit(
        key, jinit.init(key, net, TOKENS), rules, layers=jinit.describe(net, TOKENS)
    )
    chex.assert_trees_all_equal(jinit.init(key, net, TOKENS, rules=rules), expected)
    with pytest.raises(ValueError, match="No rule matches"):
        jinit.init(key, net, TOKENS, rules=rules, unmatched="error")


def test_under_vmap(key):
    rules, keys = {"head/kernel": "he_normal"}, jnp.stack([jax.random.key(1), key])
    ensemble = jax.jit(jax.vmap(lambda key: jinit.init(key, Mlp(1), X, rules=rules)))(
        keys
    )
    assert_same_tree(
        jax.tree.map(lambda x: x[1], ensemble), jinit.init(key, Mlp(1), X, rules=rules)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda key: jinit.init(Mlp(), key, X), "key comes first"),
        (lambda key: jinit.init(0, Mlp(), X), "jax.random.key"),
        (lambda key: jinit.init(key, Mlp, X), "Pass an instance"),
        (lambda key: jinit.init(key, nnx.Dict()), "Pass its constructor"),
        (
            lambda key: jinit.init(key, Mlp(), X, rules={"hed/*": "zeros"}),
            "nearest paths",
        ),
        (lambda key: jinit.init(key, Mlp(), X, progress="yes"), "True, False or None"),
    ],
)
def test_bad_input(call, message, key):
    with pytest.raises((TypeError, ValueError), match=message):
        call(key)


def test_constants_that_become_python_numbers_or_static(key):
    def build(key):
        rates = [float(rate) for rate in jnp.linspace(0, 0.5, 2)]
        scale = jnp.sqrt(4.0)
        return nnx.Sequential(
            nnx.Linear(6, 2, rngs=nnx.Rngs(key)), lambda x: x * scale + rates[1]
        )

    np.testing.assert_allclose(jinit.init(key, build)(X), build(key)(X), rtol=1e-6)


@pytest.mark.parametrize(
    "use",
    [
        lambda buffer, key: jnp.array(buffer),
        lambda buffer, key: jnp.array(buffer[1:]) * jax.random.normal(key),
        pytest.param(
            lambda buffer, key: jax.random.normal(key) * buffer,
            marks=pytest.mark.runs_as_is,
        ),
    ],
)
def test_a_numpy_buffer_that_is_refilled_between_leaves(use, key):
    def init(key):
        buffer, leaves = np.zeros(3, "f4"), []
        for value in (1, 2):
            buffer[:] = value
            leaves.append(jax.block_until_ready(use(buffer, key)))
        return leaves

    first, second = jinit.init(key, init)
    np.testing.assert_allclose(second, init(key)[1], rtol=1e-6)
    np.testing.assert_allclose(2 * first, second, rtol=1e-6)


@pytest.mark.runs_as_is
def test_a_random_array_in_a_closure(key):
    def build(key):
        features = jax.random.normal(key, (6, 2))
        return nnx.Sequential(lambda x: x @ features)

    np.testing.assert_array_equal(jinit.init(key, build)(X), build(key)(X))


@pytest.mark.runs_as_is
@pytest.mark.parametrize("generator", [np.random, random])
def test_another_threads_random_stream_is_not_rewound(generator, key):
    drawn = []

    def init(key):
        with ThreadPoolExecutor(1) as other:
            other.submit(lambda: drawn.append(generator.random()))
        return {"b": jnp.ones(2) * float(jax.random.normal(key))}

    generator.seed(0)
    jinit.init(key, init)
    generator.seed(0)
    assert len(drawn) > 1
    assert drawn == [generator.random() for _ in drawn]


def test_paths_that_clash_matter_only_to_rules(key):
    def init(key):
        return {"a/b": jax.random.normal(key, (2, 3)), "a": {"b": jnp.ones(4)}}

    assert_same_tree(jinit.init(key, init), init(key))
    with pytest.raises(ValueError, match="Two parameters have the path 'a/b'"):
        jinit.init(key, init, rules={"**": "zeros"})
    with pytest.raises(ValueError, match="Two parameters have the path 'a/b'"):
        jinit.describe(init)


def test_under_jaxs_leak_checker(key):
    with jax.checking_leaks():
        ours = jinit.init(key, nn.Dense(2), X)
    assert_same_tree(ours, nn.Dense(2).init(key, X))


@pytest.mark.runs_as_is
def test_a_constructor_that_takes_no_key_first_is_told_how_to_be_passed(key):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.layer = nnx.Linear(2, 2, rngs=rngs)

    with pytest.raises(AttributeError, match=r"lambda key: Net\(\.\.\., rngs="):
        jinit.init(key, Net)
    with pytest.raises(TypeError, match=r"lambda key: Linear\("):
        jinit.init(key, nnx.Linear, 2, 2)


@pytest.mark.parametrize("rules", [(), {"**": "he_normal"}], ids=["own", "rules"])
@pytest.mark.parametrize(("module", "name"), [(interpreter, "fold"), (jobs, "cut")])
def test_a_fault_of_the_engine_is_raised_as_it_is(
    module, name, rules, key, monkeypatch
):
    def faulty(*args):
        raise KeyError("ours")

    monkeypatch.setattr(module, name, faulty)
    with pytest.raises(KeyError, match=r"^'ours'$"):
        jinit.init(key, nn.Dense(2), X, rules=rules)
    with pytest.raises(KeyError, match=r"^'ours'$"):
        jinit.reinit(key, {"kernel": X}, {"kernel": "he_normal"})


@pytest.mark.runs_as_is
def test_writes_to_a_mutable_reference_are_never_dropped(key):
    def init(key, x):
        reference = jax.new_ref(jnp.zeros(3))
        reference[1] = 1.0
        return reference[...]

    np.testing.assert_array_equal(jinit.init(key, init, X), [0, 1, 0])
    with pytest.raises(ValueError, match="With arrays in place of shapes"):
        jinit.init(key, init, jax.ShapeDtypeStruct(X.shape, X.dtype))
