import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jinit
from jinit._rules.selectors import Glob
from tests.helpers import TOKENS, Mlp, Tied, Transformer, by_path, compilations

NUMPY_RNG = np.random.default_rng(0)
EVERYTHING = {"**": jinit.normal(1.0)}
X = np.ones((2, 4), "f4")


@pytest.fixture(scope="module")
def variables(key):
    return jinit.init(key, Mlp(), X)


@pytest.fixture
def tied(key):
    return jinit.init(key, Tied)


def test_one_rule_fits_however_the_tree_is_wrapped(variables, key):
    params, rules = variables["params"], {"head/kernel": jinit.he_normal()}
    expected = jinit.reinit(key, params, rules)["head"]["kernel"]
    boxed = jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), variables)
    shapes = {"head": {"kernel": jax.ShapeDtypeStruct((16, 10), jnp.float32)}}
    state = TrainState.create(apply_fn=None, params=variables, tx=optax.adam(1.0))
    for tree in (
        variables,
        FrozenDict(variables),
        boxed,
        state,
        shapes,
        jax.tree.map(np.asarray, params),
    ):
        result = jinit.reinit({"params": key, "dropout": None}, tree, rules)
        assert jax.tree.structure(result) == jax.tree.structure(tree)
        np.testing.assert_array_equal(by_path(result)["head/kernel"], expected)


def test_only_parameters_change(variables, key):
    params = variables["params"]
    others = {
        "batch_stats": {"bn": {"mean": jnp.zeros(2)}},
        "cache": {"k": jnp.zeros(2)},
    }
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(1.0))
    plain = {
        "w": jnp.zeros(2),
        "step": jnp.array(3),
        "key": key,
        "name": "a",
        "rate": 0.1,
    }
    pure = nnx.to_pure_dict(nnx.state(nnx.BatchNorm(2, rngs=nnx.Rngs(0))))
    tree = [{"params": params, **others}, state, state.opt_state, plain, pure]
    result = jinit.reinit(key, tree, EVERYTHING, statistics="keep")
    changed = [
        a is not b
        for a, b in zip(jax.tree.leaves(result), jax.tree.leaves(tree), strict=True)
    ]
    assert sum(changed) == 6 + 6 + 1 + 2
    chex.assert_trees_all_equal(result[1].opt_state, state.opt_state)


def test_an_nnx_model_is_a_new_object_with_its_state_and_ties(tied, key):
    model = tied
    before = jax.tree.map(lambda x: x, nnx.state(model))
    result = jinit.reinit(
        key, model, {"bn/*": jinit.normal(1.0), "head/**": jinit.zeros}
    )
    assert type(result) is Tied
    assert result.head.kernel is result.embed.embedding
    assert not result.embed.embedding[...].any()
    assert (result.bn.var[...] == 1).all()
    assert (result.bn.scale[...] != 1).all()
    x = jnp.arange(32.0).reshape(2, 16)
    dropped = nnx.jit(lambda net: net.drop(net.bn(x)))(result)
    chex.assert_trees_all_equal(
        nnx.state(model, nnx.Not(nnx.RngKey)),
        nnx.filter_state(before, nnx.Not(nnx.RngKey)),
    )
    np.testing.assert_array_equal(
        dropped == 0, nnx.jit(lambda net: net.drop(x + 1))(model) == 0
    )


def test_rules_on_a_tie(tied, key):
    model = tied
    assert "embed/embedding = head/kernel" in str(
        jinit.plan(model, {"head/**": "zeros"})
    )
    with pytest.raises(ValueError, match=r"one tied parameter.*disagree"):
        jinit.plan(model, {"head/**": "zeros", "embed/**": "normal"})
    results = [
        jinit.reinit(key, model, dict.fromkeys(paths, "normal")).head.kernel[...]
        for paths in (["head/kernel"], ["embed/*"], ["head/*", "embed/*"])
    ]
    untied = jinit.reinit(key, {"embed": {"embedding": results[0]}}, {"**": "normal"})
    chex.assert_trees_all_equal(*results, untied["embed"]["embedding"])


def test_the_same_array_twice_is_no_tie(key):
    shared = jnp.zeros(3)
    result = jinit.reinit(key, {"a": shared, "b": shared}, {"a": "ones"})
    assert (result["a"].sum(), result["b"].sum()) == (3, 0)


def test_shared_modules_cycles_and_modules_that_are_no_pytrees(key):
    class Loop(nnx.Module, pytree=False):
        def __init__(self):
            self.first = self.second = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
            self.me = self

    result = jinit.reinit(key, Loop(), {"second/bias": "ones"})
    assert result.me is result
    assert result.first is result.second
    assert result.first.bias[...].all()


def test_adding_a_layer_or_reordering_rules_changes_no_other_leaf(key):
    rules = [("**/kernel", jinit.he_normal()), ("**/bias", jinit.normal())]
    small = by_path(jinit.init(key, Mlp(2), X, rules=rules))
    large = by_path(jinit.init(key, Mlp(3), X, rules=rules[::-1]))
    chex.assert_trees_all_equal(small, {path: large[path] for path in small})
    assert not np.allclose(large["Dense_1/kernel"], large["Dense_2/kernel"])


@pytest.mark.parametrize("init", [jinit.normal(1.0), jax.nn.initializers.normal(1.0)])
def test_dtypes_survive_and_round_the_same_draw(init, key):
    wide, narrow = (
        jinit.reinit(key, {"w": jnp.zeros((64, 64), d)}, {"w": init})["w"]
        for d in ("float32", "bfloat16")
    )
    np.testing.assert_array_equal(narrow, wide.astype("bfloat16"), strict=True)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "action",
    [jinit.he_normal(), jinit.blend("normal", 0.5, 1), jinit.zeros, jinit.orthogonal()],
)
def test_shardings_survive(action, axis_type, key):
    mesh = jax.make_mesh(
        (2, 4), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu")
    )
    sharding, plain = NamedSharding(mesh, P("b", "a")), {"w": jnp.ones((8, 8))}
    tree, expected = (
        jax.device_put(plain, sharding),
        jinit.reinit(key, plain, {"w": action})["w"],
    )
    eager = jinit.reinit(key, tree, {"w": action})["w"]
    assert eager.sharding == sharding
    shardings = sharding if axis_type is AxisType.Auto else None
    with jax.set_mesh(mesh):
        traced = jax.jit(
            lambda k, t: jinit.reinit(k, t, {"w": action}, shardings=shardings)
        )(key, tree)["w"]
    assert traced.sharding.is_equivalent_to(sharding, 2)
    chex.assert_trees_all_close(*map(np.asarray, (eager, traced, expected)), atol=1e-6)


def test_a_leaf_stays_on_its_device(key):
    device = jax.devices("cpu")[3]
    result = jinit.reinit(
        key, {"a": jax.device_put(X, device), "b": jnp.ones(2)}, EVERYTHING
    )
    assert result["a"].devices() == {device}
    assert not result["b"].committed


@pytest.mark.slow
def test_under_vmap_and_jit(key):
    net = Transformer(depth=2, width=8, scan=True)
    tree, rules = jinit.init(key, net, TOKENS), {"blocks/up/*": jinit.he_normal()}
    ensemble = jax.jit(jax.vmap(lambda k: jinit.reinit(k, tree, rules)))(
        jnp.stack([jax.random.key(1), key])
    )
    chex.assert_trees_all_close(
        jax.tree.map(lambda x: x[1], ensemble),
        jinit.reinit(key, tree, rules),
        atol=1e-6,
    )


def test_blend_per_param_and_kept_rows(key):
    tree = {"kernel": np.full((4, 4000), 2.0, "f4"), "bias": np.ones(4000, "f4")}
    fresh = jax.device_get(jinit.reinit(key, tree, EVERYTHING))
    blended = jinit.reinit(key, tree, {"**": jinit.blend(jinit.normal(1.0), 0.25, 0.1)})
    np.testing.assert_allclose(
        blended["kernel"], 0.5 + 0.1 * fresh["kernel"], atol=1e-6
    )
    bounded = jinit.per_param(
        lambda p: jinit.uniform(low=-(p.fan_in**-0.5), high=p.fan_in**-0.5)
    )
    bias = np.asarray(jinit.reinit(key, tree, {"bias": bounded})["bias"])
    assert 0.499 < abs(bias).max() <= 0.5
    rows = jinit.reinit(
        key, tree, {"kernel": jinit.with_rows(jinit.normal(1.0), {0: jinit.keep})}
    )
    np.testing.assert_array_equal(
        rows["kernel"], [tree["kernel"][0], *fresh["kernel"][1:]]
    )


def test_each_layer_of_a_stack_can_have_its_own_action(key):
    stack = {"kernel": np.full((4, 8, 8), 7.0, "f4"), "bias": np.zeros((4, 8), "f4")}
    actions = [jinit.constant(1.0), jinit.keep, jinit.constant(3.0), jinit.orthogonal()]
    kernel = jinit.reinit(
        key, stack, {"kernel": jinit.per_param(lambda p: actions[p.index])}
    )["kernel"]
    kernel = np.asarray(kernel)
    np.testing.assert_array_equal(kernel[:3].mean((1, 2)), [1, 7, 3])
    np.testing.assert_allclose(
        kernel[3],
        jinit.reinit(key, stack, {"kernel": actions[3]})["kernel"][3],
        atol=1e-6,
    )


def test_initializers_that_are_boxed_or_cannot_be_traced(key):
    def with_numpy(key, shape, dtype):
        return np.random.default_rng(np.asarray(jax.random.key_data(key))).normal(
            size=shape
        )

    rules = {"{a,b}": with_numpy, "c": nn.with_partitioning(jinit.ones, (None,))}
    result = jinit.reinit(key, dict.fromkeys("abc", jnp.zeros(3)), rules)
    assert (result["a"] != result["b"]).all()
    assert result["c"].sum() == 3


def test_a_kind_of_leaf_is_compiled_once(key):
    rules = {
        "**/kernel": jinit.scaled(jinit.he_uniform(), 0.123),
        "**/bias": jinit.ones,
    }
    tree = [
        {"kernel": np.zeros((5, n), "f4"), "bias": np.zeros(n, "f4")}
        for n in range(2, 40)
    ]
    jinit.reinit(key, tree[:1], {"**": "ones"})
    with compilations() as compiled:
        jinit.reinit(key, tree, rules)
    assert len(compiled) <= (1 if jax.default_backend() == "cpu" else len(tree))
    with compilations() as compiled:
        jinit.reinit(key, tree, rules)
    assert not compiled


def test_results_can_be_donated(key):
    result = jinit.reinit(
        key, {"a": jnp.ones(100), "b": jnp.ones(100)}, {"a": "normal", "b": "ones"}
    )
    expected = jax.tree.map(lambda x: np.asarray(x) + 1, result)
    stepped = jax.jit(
        lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0
    )(result)
    chex.assert_trees_all_close(stepped, expected)


def test_describing_from_several_threads():
    results = {}

    def describe(depth):
        results[depth] = jinit.describe(Mlp(depth), X)

    threads = [
        threading.Thread(target=describe, args=(depth,)) for depth in range(1, 6)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {depth: jinit.describe(Mlp(depth), X) for depth in range(1, 6)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, v: jinit.reinit(v, k, EVERYTHING), "key comes first"),
        (lambda k, v: jinit.reinit(k, EVERYTHING, v), r"reinit\(key, tree, rules\)"),
        (lambda k, v: jinit.plan(k, v), "plan takes no key"),
        (
            lambda k, v: jinit.reinit(jax.random.split(k), v, EVERYTHING),
            "batch of keys.*vmap",
        ),
        (lambda k, v: jinit.reinit({"dropout": k}, v, EVERYTHING), "named 'params'"),
        (lambda k, v: jinit.reinit(k, Mlp(), EVERYTHING), "Pass its variables"),
        (
            lambda k, v: jinit.reinit(k, v, {"head/bias": lambda *_: jnp.ones(3)}),
            r"head/bias.*shape \(3,\).*\(10,\)",
        ),
        (
            lambda k, v: jinit.reinit(k, v, {"**": jax.nn.initializers.normal}),
            r"Write normal\(\)",
        ),
        (
            lambda k, v: jinit.reinit(
                k, jax.eval_shape(lambda: v), {"**/bias": "ones"}
            ),
            "(?s)only a shape.*head/kernel",
        ),
        (
            lambda k, v: jinit.plan(
                v, EVERYTHING, layers=jinit.describe(Mlp(width=3), X)
            ),
            "in the tree, but",
        ),
        (
            lambda k, v: jinit.plan([v], EVERYTHING, layers=jinit.describe(Mlp(), X)),
            "whole tree",
        ),
        (lambda k, v: jinit.plan(v, EVERYTHING, layers=v), "jinit.describe"),
        (lambda k, v: jinit.plan(v, EVERYTHING).apply(k, [v]), "another tree"),
        (lambda k, v: jinit.plan({"a/b": X, "a": {"b": X}}, EVERYTHING), "Rename"),
    ],
)
def test_bad_input(call, message, variables, key):
    before = by_path(variables)
    with pytest.raises((ValueError, TypeError), match=message):
        call(key, variables)
    chex.assert_trees_all_equal(by_path(variables), before)


@pytest.mark.parametrize("name", ["embed", "wte"])
def test_a_tie_has_the_fans_of_its_known_layer(name):
    embed = nnx.Embed(64, 4, rngs=nnx.Rngs(0))
    model = nnx.Dict({name: embed, "lm_head": nnx.Dict(kernel=embed.embedding)})
    assert jinit.plan(model, {"**": "lecun_normal"})["lm_head/kernel"][
        0
    ].std == pytest.approx(0.5)


def test_a_bare_array_in_nnx_is_no_parameter(key):
    model = nnx.Dict(table=jnp.ones(2), w=nnx.Param(jnp.ones(2)))
    for tree in (model, nnx.state(model)):
        assert jinit.reinit(key, tree, {"**": "zeros"})["table"].all()
    with pytest.raises(ValueError, match="'table' exists, but is state"):
        jinit.plan(model, {"table": "zeros"})


def test_an_explicit_sharding_survives_jit_with_no_mesh_set(key):
    mesh = jax.make_mesh((8,), ("a",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    tree = jax.device_put({"w": jnp.ones((8, 8))}, NamedSharding(mesh, P("a")))
    rules = {"w": jinit.with_rows(jinit.he_normal(), {0: jinit.keep})}
    result = jax.jit(lambda key, tree: jinit.reinit(key, tree, rules))(key, tree)
    assert result["w"].sharding.is_equivalent_to(tree["w"].sharding, 2)


def test_numpy_leaves_of_float64(key):
    rules = {"a": "he_normal", "b": jinit.blend("orthogonal", 1, 1)}
    wide, plain = (
        jinit.reinit(key, dict.fromkeys("ab", np.ones((2, 2), d)), rules)
        for d in ("f8", "f4")
    )
    chex.assert_trees_all_equal(wide, plain, strict=True)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (
            {"**": lambda key, shape, dtype: NUMPY_RNG.normal(size=shape)},
            "ignores its key",
        ),
        ({"**": lambda param: jinit.zeros}, "per_param"),
        ({"**": nn.initializers.zeros_init}, r"Write zeros_init\(\)"),
        (
            {(lambda path: "a" in path): "zeros"},
            r"rules\[0\].*failed on Param\('Dense_0/bias'",
        ),
    ],
)
def test_faults_in_the_users_functions(rules, message, variables, key):
    with pytest.raises((ValueError, TypeError), match=message):
        jinit.reinit(key, variables, rules)


def test_an_initializers_own_error_keeps_its_type_and_names_the_leaf(variables, key):
    with pytest.raises(IndexError, match="while making 'head/bias'"):
        jinit.reinit(key, variables, {"head/bias": lambda key, shape, dtype: shape[5]})


def test_a_fault_of_ours_is_not_blamed_on_the_rule(variables, monkeypatch):
    monkeypatch.setattr(Glob, "__call__", lambda self, param: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jinit.plan(variables, EVERYTHING)


def test_per_param_chooses_inside_rows_and_growth(key):
    tree, source = {"w": np.full((3, 2), 7, "f4")}, {"w": np.ones((2, 2), "f4")}
    height = jinit.per_param(lambda part: jinit.constant(part.shape[0]))
    action = jinit.with_rows(jinit.copy_from(source, grow=height), {0: height})
    values = jinit.reinit(key, tree, {"w": action})["w"]
    np.testing.assert_array_equal(values, [[3, 3], [1, 1], [3, 3]])
    with pytest.raises(ValueError, match="fills a whole part"):
        jinit.plan(tree, {"w": jinit.with_rows("keep", {0: jinit.copy_from(tree)})})
    with pytest.raises(TypeError, match="only as the action of a rule"):
        jinit.scaled(height, 2)(key, (2,))
