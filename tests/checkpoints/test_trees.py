"""A copy of a tree computes what the tree did: in each library, and between them."""

import dataclasses

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState

import jinit
from tests.checkpoints.helpers import KEY, dense, tensors, zeros

WIDTH = 4
X = tensors({"x": (3, WIDTH)})["x"]
KINDS = ("dense", "norm", "batch_norm", "fourier", "shuffle")
# Flax's fast variance loses most of its digits where the values are nearly equal.
NORM_OPTIONS = {"epsilon": 1e-5, "use_fast_variance": False}


@dataclasses.dataclass(frozen=True)
class Design:
    """A model of `depth` like blocks. Each has these kinds of layer, named for them."""

    kinds: tuple
    depth: int
    is_scanned: bool


def draw(kind, key):
    """A buffer, which depends on the key and never learns."""
    if kind == "shuffle":
        return jnp.argsort(jax.random.uniform(key, (WIDTH,)))
    return jax.random.uniform(key, (WIDTH, WIDTH))


def use(kind, buffer, x):
    return jnp.take(x, buffer, -1) if kind == "shuffle" else jnp.sin(x @ buffer)


def in_linen(design):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _=None):
            for kind in design.kinds:
                if kind == "dense":
                    x = jnp.tanh(nn.Dense(WIDTH, name=kind)(x))
                elif kind == "norm":
                    x = nn.LayerNorm(**NORM_OPTIONS, name=kind)(x)
                elif kind == "batch_norm":
                    x = nn.BatchNorm(True, name=kind)(x)
                else:
                    key = self.make_rng("params") if self.is_initializing() else None
                    x = use(
                        kind, self.variable("tables", kind, draw, kind, key).value, x
                    )
            return x, None

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            if design.is_scanned:
                axes = dict.fromkeys(("params", "batch_stats", "tables"), 0)
                options = {"split_rngs": {"params": True}, "length": design.depth}
                return nn.scan(Block, axes, **options)(name="layers")(x, None)[0]
            for number in range(design.depth):
                x, _ = Block(name=f"layers_{number}")(x)
            return x

    return lambda key: Net().init(key, X), lambda variables: Net().apply(variables, X)


def blocks_of(stack, design):
    """The blocks in turn, from a list or from one stacked block."""
    if not design.is_scanned:
        return list(stack)
    return [jax.tree.map(lambda a, n=n: a[n], stack) for n in range(design.depth)]


def in_nnx(design):
    class Block(nnx.Module):
        def __init__(self, key):
            rngs = nnx.Rngs(key)
            for kind in design.kinds:
                if kind == "dense":
                    self.dense = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
                elif kind == "norm":
                    self.norm = nnx.LayerNorm(WIDTH, **NORM_OPTIONS, rngs=rngs)
                elif kind == "batch_norm":
                    self.batch_norm = nnx.BatchNorm(WIDTH, rngs=rngs)
                else:
                    setattr(self, kind, nnx.Variable(draw(kind, rngs())))

    def make(key):
        keys = jax.random.split(key, design.depth)
        stack = nnx.vmap(Block)(keys) if design.is_scanned else list(map(Block, keys))
        return {"layers": stack}

    def run(model, x=X):
        for block in blocks_of(model["layers"], design):
            for kind in design.kinds:
                layer = getattr(block, kind)
                if kind == "dense":
                    x = jnp.tanh(layer(x))
                elif kind in ("norm", "batch_norm"):
                    x = layer(x) if kind == "norm" else layer(x, True)
                else:
                    x = use(kind, layer[...], x)
        return x

    return make, run


def in_equinox(design):
    def block(key):
        layers = {
            "dense": lambda: eqx.nn.Linear(WIDTH, WIDTH, key=key),
            "norm": lambda: eqx.nn.LayerNorm(WIDTH),
            "batch_norm": lambda: eqx.nn.BatchNorm(
                WIDTH, "b", inference=True, mode="ema"
            ),
        }
        return {k: layers[k]() if k in layers else draw(k, key) for k in design.kinds}

    def make(key):
        keys = jax.random.split(key, design.depth)
        stack = (
            eqx.filter_vmap(block)(keys) if design.is_scanned else [*map(block, keys)]
        )
        return {"layers": stack}

    def run(model_and_state, x=X):
        model, state = model_and_state
        for layers in blocks_of(model["layers"], design):
            for kind in design.kinds:
                layer = layers[kind]
                if kind == "dense":
                    x = jnp.tanh(jax.vmap(layer)(x))
                elif kind == "norm":
                    x = jax.vmap(layer)(x)
                elif kind == "batch_norm":
                    x = jax.vmap(lambda row, norm=layer: norm(row, state)[0])(x)
                else:
                    x = use(kind, layer, x)
        return x

    return eqx.nn.make_with_state(make), run


def in_haiku(design):
    class Block(hk.Module):
        def __call__(self, x, is_training):
            for kind in design.kinds:
                if kind == "dense":
                    x = jnp.tanh(hk.Linear(WIDTH, name=kind)(x))
                elif kind == "norm":
                    x = hk.LayerNorm(-1, True, True, name=kind)(x)
                elif kind == "batch_norm":
                    x = hk.BatchNorm(True, True, 0.9, name=kind)(x, is_training)
                else:
                    value = draw(kind, hk.next_rng_key()) if is_training else None
                    x = use(kind, hk.get_state(kind, (), init=lambda *_, v=value: v), x)
            return x

    def forward(x, is_training):
        for _ in range(design.depth):
            x = Block("layers")(x, is_training)
        return x

    net = hk.transform_with_state(forward)
    return lambda key: net.init(key, X, True), lambda tree: net.apply(
        *tree, None, X, False
    )[0]


LIBRARIES = {"linen": in_linen, "nnx": in_nnx, "equinox": in_equinox, "haiku": in_haiku}


def as_if_trained(make, seed):
    """What `make` builds, with random values in every array."""
    rng = np.random.default_rng(seed)

    def fill(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        if leaf.dtype == np.float32:
            return rng.uniform(0.2, 1.0, leaf.shape).astype("f4")
        if leaf.shape[-1:] == (WIDTH,):
            return np.argsort(rng.random(leaf.shape)).astype("i4")
        return np.zeros(leaf.shape, leaf.dtype)

    return jax.tree.map(fill, eqx.filter_eval_shape(make, KEY))


def computed(run, tree):
    return eqx.filter_jit(run)(tree)


def can_scan(library, kinds):
    """Haiku's stacks hold no state, and Equinox's none that one layer could use."""
    return library != "haiku" and not (library == "equinox" and "batch_norm" in kinds)


@pytest.mark.parametrize("ours", LIBRARIES)
@pytest.mark.parametrize("theirs", LIBRARIES)
def test_a_copy_computes_what_its_source_did(theirs, ours):
    seed = list(LIBRARIES).index(theirs) * 4 + list(LIBRARIES).index(ours)
    rng = np.random.default_rng(seed)
    for trial in range(2):
        # A model within one library has every kind of layer.
        count = len(KINDS) if theirs == ours and not trial else rng.integers(2, 5)
        kinds = (*map(str, rng.permutation(KINDS[1:])[: count - 1]), "dense")
        depth, scans = int(rng.integers(2, 5)), [trial == 0, trial == 1]
        old = Design(kinds, depth, scans[0] and can_scan(theirs, kinds))
        new = Design(kinds, depth, scans[1] and can_scan(ours, kinds))
        (make_old, run_old), (make_new, run_new) = (
            LIBRARIES[theirs](old),
            LIBRARIES[ours](new),
        )
        source = as_if_trained(make_old, seed)
        copy = jinit.init(KEY, make_new, rules={"**": jinit.copy_from(source)})
        expected = computed(run_old, source)
        np.testing.assert_allclose(computed(run_new, copy), expected, atol=1e-4)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_source_that_lacks_any_one_array_is_refused(library):
    make, _ = LIBRARIES[library](Design(KINDS, 1, False))
    model = as_if_trained(make, 0)
    source = jinit.copy_from(model).source.tensors
    assert len(source) >= 10
    arrays = {name: tensor.array for name, tensor in source.items()}
    # Haiku keeps each average twice, and a trained norm needs no count.
    for name in [n for n in arrays if not n.endswith(("hidden", "counter", "time"))]:
        fewer = {other: arrays[other] for other in arrays if other != name}
        with pytest.raises(ValueError, match="These have no source"):
            jinit.plan(model, {"**": jinit.copy_from(fewer)})


def test_buffers_follow_a_partial_copy_and_a_plan():
    make, _ = in_linen(Design(("dense", "fourier"), 2, False))
    old, new = as_if_trained(make, 0), as_if_trained(make, 1)
    part = {name: old[name]["layers_0"] for name in old}
    for copy in (jinit.copy_from(old), jinit.copy_from(part, at="layers_0")):
        tables = jinit.plan(new, {"layers_0/**": copy}).apply(KEY, new)["tables"]
        for name, origin in (("layers_0", old), ("layers_1", new)):
            expected = origin["tables"][name]["fourier"]
            np.testing.assert_array_equal(tables[name]["fourier"], expected)
    rules = {"**/fourier": jinit.keep, "**": jinit.copy_from(old["params"])}
    kept = jinit.reinit(KEY, new, rules)["tables"]["layers_0"]["fourier"]
    assert kept is new["tables"]["layers_0"]["fourier"]


def test_a_stored_key_is_copied_but_no_stream_and_no_training():
    class Net(nnx.Module):
        def __init__(self, seed):
            self.fc = nnx.Linear(2, 2, rngs=nnx.Rngs(seed))
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(seed))
            self.seed = nnx.Variable(jax.random.key(seed))

    old, new = Net(0), Net(1)
    copy = jinit.reinit(KEY, new, {"**": jinit.copy_from(old)})
    assert copy.seed[...] == old.seed[...]
    assert copy.dropout.rngs.key[...] == new.dropout.rngs.key[...]

    old = TrainState.create(apply_fn=None, params=dense(2, 2), tx=optax.adam(0.1))
    old = jax.tree.map(lambda array: jnp.asarray(array) + 1, old)
    new = jax.tree.map(jnp.zeros_like, old)
    copy = jinit.reinit(KEY, new, {"**": jinit.copy_from(old)})
    assert copy.params["bias"].all()
    assert not any(leaf.any() for leaf in jax.tree.leaves((copy.step, copy.opt_state)))


@pytest.mark.parametrize(
    "beside",
    [
        {"frozen_params": {"base": {"kernel": zeros(2, 2)}}},
        {"lora_params": {"fc": {"a": zeros(2, 1)}}},
        {"ema": {"quantizer": {"codebook": zeros(4, 2)}}},
        {"features": zeros(2, 2)},
        {"masks": [zeros(2, 2)]},
    ],
)
def test_what_a_model_keeps_beside_its_params_is_copied_under_any_name(beside):
    new = {"params": {"fc": {"kernel": zeros(2, 2)}}, **beside}
    old = jax.tree.map(lambda array: array + 1, new)
    copy = jinit.reinit(KEY, new, {"**": jinit.copy_from(old)})
    assert all(np.all(leaf) for leaf in jax.tree.leaves(copy))
    with pytest.raises(ValueError, match="lacks statistics or buffers"):
        jinit.plan(new, {"**": jinit.copy_from(old["params"])})


def test_what_a_training_keeps_beside_the_params_is_not_left_over():
    params = {"fc": dense(2, 2)}
    saved = {"params": params, "ema": {"params": params}, "best_params": params}
    saved |= {"step": np.array(3), "losses": zeros(3)}
    assert jinit.plan(params, {"**": jinit.copy_from(saved)})["fc/bias"][0].changes


def test_a_memory_of_keys_and_counts_is_no_random_stream():
    old = {"key": zeros(4, 2) + 1, "count": zeros(4) + 1, "w": zeros(2) + 1}
    new = jax.tree.map(np.zeros_like, old)
    copy = jinit.reinit(KEY, new, {"**": jinit.copy_from(old)})
    assert all(np.all(leaf) for leaf in copy.values())


def test_one_path_in_two_collections():
    old = {"params": {"w": zeros(2) + 1}, "constants": {"w": zeros(2) + 2}}
    new = jax.tree.map(np.zeros_like, old)
    copy = jinit.reinit(KEY, new, {"**": jinit.copy_from(old)})
    assert [copy[name]["w"][0] for name in old] == [1, 2]


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.MultiHeadAttention(2, qkv_features=6, use_bias=False)(x), None


class Stack(nn.Module):
    """With automatic names, and as many heads as layers."""

    axis: int | None

    @nn.compact
    def __call__(self, x):
        if self.axis is None:
            return Attention()(Attention()(x)[0])[0]
        options = {"split_rngs": {"params": True}, "length": 2}
        return nn.scan(Attention, {"params": self.axis}, **options)()(x, None)[0]


@pytest.mark.parametrize(("theirs", "ours"), [(1, None), (1, 0), (0, 1), (None, 1)])
def test_a_scan_along_the_second_axis(theirs, ours):
    source = as_if_trained(lambda key: Stack(theirs).init(key, X), 0)
    # Unlike a loop, `f()(g()(x))` numbers the outer module first.
    rename = {"Attention_0": "Attention_1", "Attention_1": "Attention_0"}
    copy = jinit.copy_from(source, rename=rename if theirs is None else None)
    variables = jinit.init(KEY, Stack(ours), X, rules={"**": copy})
    if ours is None:
        layers = variables["params"]
        variables = {"params": {new: layers[old] for old, new in rename.items()}}
    expected = jax.jit(Stack(theirs).apply)(source, X)
    np.testing.assert_allclose(jax.jit(Stack(ours).apply)(variables, X), expected, 1e-5)


def test_a_rename_reaches_numbered_names():
    old = {f"Block_{n}": {"bias": zeros(2) + n} for n in range(3)}
    copy = jinit.copy_from(old, rename={"Block": "layers"})
    new = jinit.reinit(KEY, {"layers": {"bias": zeros(3, 2)}}, {"**": copy})
    assert new["layers"]["bias"][:, 0].tolist() == [0, 1, 2]


def test_a_rename_may_spell_a_number_otherwise():
    old = {f"layers_{n}": {"bias": zeros(2) + n + 1} for n in range(2)}
    copy = jinit.copy_from(old, rename={"layers.0": ("layers.0", "layers.2")})
    new = jinit.reinit(KEY, {"layers": {"bias": zeros(3, 2)}}, {"**": copy})
    assert new["layers"]["bias"][:, 0].tolist() == [1, 2, 1]


def test_a_weight_that_no_layer_explains_is_not_transposed_on_a_guess():
    copy = jinit.copy_from({"fc": {"weight": zeros(3, 3)}})
    with pytest.raises(ValueError, match="another library's kernel"):
        jinit.plan({"fc": {"kernel": zeros(3, 3)}}, {"**": copy})


def test_a_stack_that_grows_as_wide_as_it_is_deep_keeps_its_axis():
    def stack(inputs):
        layers = nnx.vmap(lambda key: nnx.Linear(inputs, 2, rngs=nnx.Rngs(key)))
        return nnx.eval_shape(lambda: layers(jax.random.split(KEY, 4)))

    old = tensors({"kernel": (4, 3, 2), "bias": (4, 2)})
    new = jinit.reinit(KEY, stack(4), {"**": jinit.copy_from(old, grow=jinit.zeros)})
    np.testing.assert_array_equal(new.kernel[:, :3], old["kernel"])
