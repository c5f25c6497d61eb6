"""A model is read by what it computes, and not by how that is written."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jinit
from jinit._graph.curves import GRID, Curve
from tests.graph.zoo import rms

X = jnp.ones((6, 8))
KEY = jax.random.key(0)


def read(forward, names, *inputs):
    """The layers of a function of square matrices."""
    shapes = dict.fromkeys(names, jax.ShapeDtypeStruct((8, 8), "float32"))
    return jinit.describe(shapes, *(inputs or [X]), forward=forward)


JOINS = {
    "scatter": lambda h, y: h.at[:].add(y),
    "scatter by rows": lambda h, y: h.at[jnp.arange(len(h))].add(y),
    "stack": lambda h, y: jnp.stack([h, y]).sum(0),
    "weighted stack": lambda h, y: jnp.tensordot(np.ones(2), jnp.stack([h, y]), 1),
    "mean of a stack": lambda h, y: 2 * jnp.stack([y, h], -1).mean(-1),
    "double negative": lambda h, y: h - (-y),
    "detour": lambda h, y: 2 * h + (y - h),
}


@pytest.mark.parametrize("name", JOINS)
def test_a_join_is_a_linear_form(name):
    def stds(join):
        def forward(p, h):
            for up, down in ("ab", "cd"):
                h = join(h, nn.relu(rms(h) @ p[up]) @ p[down])
            return h @ p["e"]

        layers = read(forward, "abcde")
        assert [layers[name].depth for name in "abcde"] == [0, 0, 1, 1, None]
        assert [name for name in layers if layers[name].residual] == ["b", "d"]
        shapes = dict.fromkeys("abcde", jax.ShapeDtypeStruct((8, 8), "float32"))
        plan = jinit.plan(shapes, jinit.recipes.auto(), layers=layers)
        return [parts[0].std for parts in plan.values()]

    assert stds(JOINS[name]) == pytest.approx(stds(lambda h, y: h + y))


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: 3 * x + 1, "linear"),
        (lambda x: np.where(x > 0, x, 0), "relu"),
        (lambda x: (x + abs(x)) / 2, "relu"),
        (lambda x: x * (1 + np.tanh(x)), "rectifier"),
        (lambda x: np.logaddexp(x, 0), "softplus"),
        (lambda x: 30 * np.tanh(x / 30), "tanh"),
        (lambda x: np.clip(x / 6 + 0.5, 0, 1), "sigmoid"),
        (lambda x: 2 ** (x / 2), "exponential"),
        (lambda x: (x + 1e-5) ** -0.5, "root"),
        (np.sin, "other"),
    ],
)
def test_a_function_is_known_by_its_values(function, kind):
    with np.errstate(all="ignore"):
        assert Curve(function(GRID)).kind == kind


@pytest.mark.parametrize(
    ("norm", "kind"),
    [
        (lambda h: h / jnp.sqrt(jnp.einsum("td,td->t", h, h) / 8)[:, None], "rms"),
        (lambda h: h * jnp.exp(-0.5 * jnp.log(h**2 @ np.full((8, 1), 1 / 8))), "rms"),
        (lambda h: (h - h.mean(-1)[:, None]) / (h.std(-1)[:, None] + 1e-6), "layer"),
        (lambda h: (h - h.mean(0)) * (h.var(0) + 1e-5) ** -0.5, "batch"),
        (lambda h: h * nn.sigmoid(h.mean(-1, keepdims=True)), None),
    ],
)
def test_a_norm_ignores_its_inputs_scale(norm, kind):
    params = {"w": jnp.ones((8, 8)), "g": jnp.ones(8)}
    layers = jinit.describe(params, X, forward=lambda p, x: norm(x @ p["w"]) * p["g"])
    assert layers["g"].norm == kind


def test_the_mean_that_a_norm_takes_makes_no_kernel_of_a_scale():
    net = nn.Sequential([nn.Dense(8), nn.LayerNorm(use_bias=False), nn.LayerNorm()])
    arrays, structure = jax.tree.flatten(jax.eval_shape(net.init, KEY, X))

    def forward(arrays, x):
        return net.apply(jax.tree.unflatten(structure, arrays), x)

    roles = [
        param.role for param in jinit.describe(arrays, X, forward=forward).values()
    ]
    assert roles == ["bias", "kernel", "scale", "bias", "scale"]


@pytest.mark.parametrize("end", [nn.softmax, nn.log_softmax, nn.sigmoid])
def test_a_head_may_end_in_a_softmax(end):
    assert read(lambda p, x: end(nn.relu(x @ p["a"]) @ p["b"]), "ab")["b"].head


def while_loop(start, stop, body, carry):
    def step(state):
        return state[0] + 1, body(state[0], state[1])

    return lax.while_loop(lambda state: state[0] < stop, step, (start, carry))[1]


@pytest.mark.parametrize(
    ("loop", "steps"),
    [
        (lax.fori_loop, 7),
        (lax.fori_loop, 20_000),
        (while_loop, 7),
        pytest.param(while_loop, 20_000, marks=pytest.mark.slow),
    ],
)
def test_a_loop_counts_its_steps(loop, steps):
    def forward(p, x):
        return loop(0, steps, lambda _, h: h + nn.relu(h @ p["a"]) @ p["b"], x)

    if loop is while_loop and steps > 100:
        # Counting would mean running it.
        shapes = dict.fromkeys("ab", jax.ShapeDtypeStruct((8, 8), "float32"))
        plan = jinit.plan(shapes, jinit.recipes.auto(), layers=read(forward, "ab"))
        assert "unknown" in plan["b"][0].reason
    else:
        assert read(forward, "ab")["b"].calls == steps


def test_complex_parameters_hide_no_other_layer():
    def forward(p, x):
        state = (x @ p["a"]) @ (p["re"] + 1j * p["im"])
        return (x + state.real @ p["b"]) @ p["c"]

    layers = read(forward, ["a", "re", "im", "b", "c"])
    assert layers["b"].residual
    assert layers["c"].head


class SynchronizedBlock(nn.Module):
    axis_name: str | None

    @nn.compact
    def __call__(self, x):
        def layer(x):
            return nn.BatchNorm(False, axis_name=self.axis_name)(nn.Dense(4)(x))

        return nn.Dense(2)(nn.relu(layer(nn.relu(layer(x))) + layer(x)))


def test_a_synchronized_norm_is_a_norm():
    named, plain = SynchronizedBlock("batch"), SynchronizedBlock(None)
    layers = jinit.describe(named, X)
    assert layers == jinit.describe(plain, X)
    assert layers["BatchNorm_1/scale"].residual


@pytest.mark.slow
def test_diagnose_takes_a_synchronized_norm():
    named, plain = SynchronizedBlock("batch"), SynchronizedBlock(None)
    x, variables = jax.random.normal(KEY, (16, 8)), plain.init(KEY, X)
    reports = [jinit.diagnose(net, variables, x) for net in (named, plain)]
    assert reports[0].verdict == reports[1].verdict


def test_a_mask_is_no_stream():
    def forward(p, x, mask):
        for q, k, v in ("abc", "def"):
            x += nn.softmax(x @ p[q] @ (x @ p[k]).T + mask) @ (x @ p[v])
        return x

    layers = read(forward, "abcdef", X, jnp.zeros((6, 6)))
    assert [name for name in layers if layers[name].residual] == ["c", "f"]
    assert [layers[name].depth for name in "abcdef"] == [0, 0, 0, 1, 1, 1]


class Masked(eqx.Module):
    frozen: eqx.nn.Linear
    trained: eqx.nn.Linear
    mask: jax.Array

    def __init__(self, key):
        self.frozen = eqx.nn.Linear(8, 8, key=key)
        self.trained = eqx.nn.Linear(8, 8, key=key)
        self.mask = jnp.tri(6)

    def __call__(self, x):
        x = lax.stop_gradient(jax.vmap(self.frozen)(x))
        return x + lax.stop_gradient(self.mask) @ jax.vmap(self.trained)(x)


@pytest.mark.parametrize("recipe", [jinit.recipes.auto, jinit.recipes.gpt2])
def test_what_cannot_learn_stays(recipe):
    model, own = jinit.init(KEY, Masked, inputs=(X,), rules=recipe()), Masked(KEY)
    np.testing.assert_array_equal(model.mask, own.mask)
    np.testing.assert_allclose(model.frozen.weight, own.frozen.weight, rtol=1e-6)
    assert not model.trained.bias.any()


def test_a_forward_pass_that_fails_gives_its_cause():
    def build(key):
        return eqx.nn.Sequential([eqx.nn.Linear(8, 8, key=key), eqx.nn.Dropout()])

    with pytest.raises(ValueError, match="Dropout requires a key"):
        jinit.init(KEY, build, inputs=(X[0],), rules=jinit.recipes.auto())


def test_nested_skips_are_branches():
    def forward(p, x):
        skips = []
        for name in "abc":
            skips.append(x)
            x = nn.relu(x @ p[name])
        for name in "def":
            x = skips.pop() + nn.relu(x) @ p[name]
        return x

    layers = read(forward, "abcdef")
    assert [layers[name].depth for name in "abcdef"] == [2, 1, 0, 0, 1, 2]


class Normal:
    def __init__(self, mean):
        self.mean = mean


def test_diagnose_measures_the_arrays_in_an_object():
    params = {"w": jax.random.normal(KEY, (8, 8)) / 8**0.5}
    x = jax.random.normal(jax.random.key(1), (32, 8))
    for loss in (None, lambda normal: jnp.mean(normal.mean**2)):
        report = jinit.diagnose(
            params, x, forward=lambda p, x: Normal(x @ p["w"]), loss=loss
        )
        assert report.ok


def test_a_row_of_the_plan_is_true_of_each_of_its_layers():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.RMSNorm(name="norm_0")(x)
            return x + nn.Dense(8)(nn.RMSNorm(name="norm_1")(x))

    shapes, layers = jax.eval_shape(Net().init, KEY, X), jinit.describe(Net(), X)
    rows = str(jinit.plan(shapes, jinit.recipes.auto(), layers=layers)).splitlines()
    assert ["depth 0" in row for row in rows if row.startswith("norm_")] == [
        False,
        True,
    ]


def test_a_sum_of_log_determinants_is_no_stream():
    def forward(p, x):
        log_determinant = 0
        x = x @ p["a"]
        for name in "bcde":
            log_scale = jnp.tanh(x @ p[name])
            x = x[:, ::-1] * jnp.exp(log_scale)
            log_determinant += log_scale.sum(-1)
        return x, log_determinant

    assert {layer.depth for layer in read(forward, "abcde").values()} == {None}


def test_a_cell_that_uses_its_kernel_in_two_parts_has_no_branch():
    @hk.transform
    def net(x):
        cell = hk.GRU(8)
        return hk.dynamic_unroll(cell, x, cell.initial_state(None))[0]

    layers = jinit.describe(net, X, forward=lambda p, x: net.apply(p, None, x))
    assert {layer.depth for layer in layers.values()} == {None}


@pytest.mark.parametrize(
    "distances",
    [
        lambda z, codes: jnp.sum((z[:, None] - codes) ** 2, -1),
        lambda z, codes: jnp.sum(codes**2, -1) - 2 * z @ codes.T,
    ],
)
def test_a_codebook_is_a_table(distances):
    def forward(p, x):
        z = x @ p["a"]
        return p["b"][distances(z, p["b"]).argmin(1)] - z

    codebook = read(forward, "ab")["b"]
    assert (codebook.role, codebook.guessed) == ("embedding", False)


def test_a_log_std_beside_the_mean_is_no_token():
    def forward(p, x):
        return jnp.concatenate([x @ p["a"], jnp.tile(p["b"], (len(x), 1))], -1)

    params = {"a": jnp.ones((8, 4)), "b": jnp.zeros(4)}
    assert jinit.describe(params, X, forward=forward)["b"].role == "other"
