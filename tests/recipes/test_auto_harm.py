"""`auto` does no harm: it follows sizes, and keeps what it doesn't know."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

import jinit
from tests.graph import zoo
from tests.helpers import by_path
from tests.recipes.test_auto import AUTO, KEY, noise, planned, rms, started

WIDTH = 32
X = noise(64, WIDTH)


def output_size(forward, shapes, *inputs):
    plan = planned(forward, shapes, *inputs)
    assert not any("unknown" in parts[0].reason for parts in plan.values())
    tree = {name: np.ones(shape, "float32") for name, shape in shapes.items()}
    return rms(jax.jit(forward)(plan.apply(KEY, tree), *inputs))


def square(*names, depth=()):
    return dict.fromkeys(names, (*depth, WIDTH, WIDTH))


@pytest.mark.parametrize("norm", [zoo.rms, lambda h: h])
@pytest.mark.parametrize(
    "join", [lambda h, y: (h + y) / 2**0.5, lambda h, y: h + 0.1 * (y - h)]
)
def test_branches_fill_up_a_stream_that_shrinks(join, norm):
    def forward(p, x):
        def block(n, h):
            up, down = jnp.take(p["up"], n, 0), jnp.take(p["down"], n, 0)
            return join(h, nn.relu(norm(h) @ up) @ down)

        return lax.fori_loop(0, 24, block, x) @ p["head"]

    shapes = square("up", "down", depth=(24,)) | square("head")
    # At this width, chance alone moves the size of 24 blocks by a factor of 2.
    assert 0.35 / 3 < output_size(forward, shapes, X) < 0.35 * 3


@pytest.mark.parametrize("norm", [zoo.rms, lambda h: h])
@pytest.mark.parametrize("is_over_inputs", [False, True])
def test_one_block_that_runs_50_times(norm, is_over_inputs):
    def forward(p, x):
        def block(h, condition):
            y = norm(h) if condition is None else norm(h) * condition
            return h + nn.relu(y @ p["up"]) @ p["down"], None

        conditions = jnp.ones((50, 1, 1)) + 0 * x[:50, :1, None]
        h, _ = lax.scan(block, x, conditions if is_over_inputs else None, 50)
        return h @ p["head"]

    assert 0.2 < output_size(forward, square("up", "down", "head"), X) < 0.6


IDS = np.repeat(np.arange(4), 16)
MEANS = {
    "segments": lambda h, ids: jax.ops.segment_sum(h, IDS, 4) / 16,
    "counted segments": lambda h, ids: (
        jax.ops.segment_sum(h, ids, 4) / jax.ops.segment_sum(jnp.ones((64, 1)), ids, 4)
    ),
    "matrix": lambda h, ids: np.eye(4)[IDS].T / 16 @ h,
    "masked": lambda h, ids: (h * (ids > 0)[:, None]).sum(0) / (ids > 0).sum(),
}


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_is_a_mean(name):
    def forward(p, x, ids):
        return MEANS[name](nn.relu(x @ p["a"]), ids) @ p["b"]

    plan = planned(forward, square("a", "b"), X, IDS)
    assert plan["b"][0].std == pytest.approx(0.35 * (2 / WIDTH) ** 0.5, rel=1e-3)


def test_a_mask_from_the_inputs_keeps_the_size():
    def forward(p, x, done):
        return jnp.where(done[:, None], 0.0, nn.relu(x @ p["a"])) @ p["b"]

    assert 0.25 < output_size(forward, square("a", "b"), X, np.arange(64) < 4) < 0.45


def test_a_tied_table_follows_a_division_of_the_logits():
    def net(_, tokens):
        table = nn.Embed(1000, 64, name="table")
        x = table(tokens) + np.sin(np.arange(8 * 64).reshape(8, 64))
        x += nn.Dense(64)(nn.relu(nn.Dense(64)(nn.LayerNorm()(x))))
        return table.attend(nn.LayerNorm()(x)) / 8

    tokens = np.arange(32).reshape(4, 8)
    model, variables = started(net, tokens)
    assert rms(by_path(variables)["table/embedding"]) > 0.3
    assert 0.2 < rms(model.apply(variables, tokens)) < 0.7


@pytest.mark.parametrize("is_fused", [False, True])
def test_what_feeds_an_exponential_starts_small(is_fused):
    def encoded(p, x):
        if is_fused:
            return jnp.split(x @ p["a"], 2, -1)
        return (x @ p["a"])[:, :16], (x @ p["b"])[:, :16]

    def forward(p, x):
        mean, log_variance = encoded(p, x)
        z = mean + jnp.exp(0.5 * log_variance) * jax.random.normal(KEY, mean.shape)
        return z @ p["c"]

    shapes = square("a", "b") | {"c": (16, WIDTH)}
    tree = {name: np.ones(shape, "float32") for name, shape in shapes.items()}
    params = planned(forward, shapes, X).apply(KEY, tree)
    assert rms(encoded(params, X)[1]) < 0.5
    assert 0.25 < rms(forward(params, X)) < 0.5


def test_the_plan_knows_that_a_norm_sets_the_logits():
    def forward(p, x):
        logits = zoo.rms(x @ p["q"]) @ zoo.rms(x @ p["k"]).T / WIDTH**0.5
        return x + nn.softmax(logits) @ (x @ p["v"])

    reason = planned(forward, square(*"qkv"), X)["q"][0].reason
    assert reason.endswith("normed, logits at std 1")


def test_a_table_of_relative_positions_starts_small():
    def forward(p, x):
        offsets = np.arange(64)[:, None] - np.arange(64) + 64
        logits = x @ p["q"] @ (x @ p["k"]).T + p["table"][offsets][..., 0]
        return x + nn.softmax(logits) @ (x @ p["v"])

    plan = planned(forward, square(*"qkv") | {"table": (128, 1)}, X)
    assert plan["table"][0].std == pytest.approx(0.1)


def test_excitation_gates_make_no_plain_stack():
    def net(_, x):
        for _ in range(6):
            x = nn.relu(nn.LayerNorm()(nn.Conv(8, (3, 3))(x)))
            gate = nn.Dense(8)(nn.relu(nn.Dense(4)(x.mean((1, 2)))))
            x = x * nn.sigmoid(gate)[:, None, None]
        return nn.Dense(2)(x)

    values = by_path(started(net, noise(1, 4, 4, 8))[1])
    assert all(values[f"Conv_{n}/kernel"].all() for n in range(6))


class OnPurpose(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        given = 3 * np.sin(np.arange(400.0)).reshape(50, 8)
        x = nn.Embed(50, 8, embedding_init=lambda *_: jnp.asarray(given))(tokens)
        x = nn.Dense(8, name="first")(x)
        x += nn.Dense(8, kernel_init=nn.initializers.zeros, name="shut")(nn.relu(x))
        x += nn.LayerNorm(scale_init=nn.initializers.zeros)(nn.Dense(8)(x))
        return nn.Dense(4, bias_init=nn.initializers.constant(-10.0), name="head")(x)


def test_what_the_author_set_on_purpose_stays():
    tokens = np.arange(50)
    own = by_path(OnPurpose().init(KEY, tokens))
    ours = by_path(jinit.init(KEY, OnPurpose(), tokens, rules=AUTO))
    for path in ("Embed_0/embedding", "shut/kernel", "LayerNorm_0/scale", "head/bias"):
        np.testing.assert_array_equal(ours[path], own[path])
    # The layer after the table makes up for the table's size.
    assert 0.7 < rms(ours["Embed_0/embedding"] @ ours["first/kernel"]) < 1.4


def test_a_placeholder_has_chosen_nothing():
    def build(key):
        return {"a": jnp.ones((8, 8)), "b": jnp.ones((8, 8)), "bias": jnp.ones(8)}

    def forward(p, x):
        return nn.relu(x @ p["a"] + p["bias"]) @ p["b"]

    params = jinit.init(KEY, build, inputs=(noise(8),), forward=forward, rules=AUTO)
    assert params["a"].std() > 0.1
    assert not params["bias"].any()


def test_an_unknown_size_keeps_the_authors_values_up_to_the_next_norm():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = jnp.fft.fft(nn.Dense(8, name="a")(x)).real
            x = nn.Dense(8, name="c")(nn.relu(nn.Dense(8, name="b")(x)))
            return nn.Dense(8, name="d")(nn.LayerNorm()(x))

    own = Net().init(KEY, X)
    plan = jinit.plan(own, AUTO, layers=jinit.describe(Net(), X))
    parts = [plan[f"{name}/kernel"][0] for name in "abcd"]
    assert ["unknown" in part.reason for part in parts] == [False, True, True, False]
    assert [part.changes for part in parts] == [True, False, False, True]


def test_a_tied_table_is_not_drowned_by_fixed_positions():
    def forward(p, tokens):
        x = p["table"][tokens] + np.sin(np.arange(8 * 256).reshape(8, 256))
        return zoo.rms(x) @ p["table"].T

    (part,) = planned(forward, {"table": (1000, 256)}, np.arange(8))["table"]
    assert "unknown" in part.reason


def test_pickled_layers_give_the_same_plan():
    net, inputs, _, _ = zoo.built("gemma")
    shapes, layers = (
        jax.eval_shape(net.init, KEY, *inputs),
        jinit.describe(net, *inputs),
    )
    again = pickle.loads(pickle.dumps(layers))
    plans = [jinit.plan(shapes, AUTO, layers=each) for each in (layers, again)]
    assert str(plans[0]) == str(plans[1])


DIFFERENCES = {
    "leaky": lambda h: h - 0.99 * jnp.roll(h, 1, 0),
    "steps": lambda h: h[1:] - h[:-1],
    "second": lambda h: h[2:] + h[:-2] - 2 * h[1:-1],
    "edges": lambda h: h[IDS] - h[np.arange(64)[::-1]],
    "pairs": lambda h: h[:, None] - h[None],
    "trend": lambda h: h - 0.95 * nn.avg_pool(h, (9,), padding="SAME"),
    "shifted": lambda h: (h + 3) - 0.99 * h[::-1] - 3,
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_signal_does_not_cancel_its_own_other_entries(name):
    def forward(p, x):
        return DIFFERENCES[name](x @ p["a"]) @ p["b"]

    assert 0.2 < output_size(forward, square("a", "b"), X) < 0.5


def test_a_quotient_whose_divisor_may_vanish_has_no_size():
    def forward(p, x):
        # RWKV's running average, with a sum of weights that grows in each step.
        def step(sums, entries):
            weight, value = jnp.exp(entries[0]), entries[1]
            total, count = 0.9 * sums[0] + weight * value, 0.9 * sums[1] + weight
            return (total, count), total / count

        start = (jnp.zeros(WIDTH), jnp.zeros(WIDTH))
        return lax.scan(step, start, (x @ p["k"], x @ p["v"]))[1] @ p["head"]

    def plain_quotient(p, x):
        return (x @ p["v"]) / (x @ p["k"]) @ p["head"]

    for function in (forward, plain_quotient):
        (head,) = planned(function, square("k", "v", "head"), X)["head"]
        assert "unknown" in head.reason


@pytest.mark.parametrize("factor", [1, 20])
def test_a_norm_of_the_inputs_sets_their_size(factor):
    def forward(p, x):
        return factor * (x / jnp.linalg.norm(x, axis=-1, keepdims=True)) @ p["a"]

    assert 0.3 < output_size(forward, square("a"), 50 * X) < 0.4


def test_a_first_branch_has_its_norm_too():
    def forward(p, x):
        for name in "abc":
            x += zoo.rms(x) @ p[name]
        return x

    plan = planned(forward, square(*"abc"), X)
    assert plan["a"][0].std == pytest.approx(plan["c"][0].std)


def test_logits_behind_an_unknown_operation_are_unknown():
    def rotated(h):
        pairs = lax.complex(h[:, ::2], h[:, 1::2]) * np.exp(1j * np.arange(64))[:, None]
        return jnp.concatenate([pairs.real, pairs.imag], -1)

    def forward(p, x):
        logits = rotated(x @ p["q"]) @ rotated(x @ p["k"]).T
        return x + nn.softmax(logits) @ (x @ p["v"])

    assert "logits unknown" in planned(forward, square(*"qkv"), X)["q"][0].reason


def test_an_adapter_at_zero_leaves_the_size_known():
    def build(key):
        rngs = nnx.Rngs(key)
        adapted = nnx.LoRALinear(WIDTH, WIDTH, lora_rank=2, rngs=rngs)
        return nnx.Sequential(adapted, nn.relu, nnx.Linear(WIDTH, WIDTH, rngs=rngs))

    model = jinit.init(KEY, build, inputs=(X,), rules=AUTO)
    assert 0.28 < rms(model(X)) < 0.42


@pytest.mark.parametrize(
    "wave", [lambda h: jnp.sin(30 * h), lambda h: jnp.cos(2 * np.pi * h)]
)
def test_the_authors_frequencies_stay(wave):
    def net(_, x):
        return nn.Dense(3)(wave(nn.Dense(8, name="first")(x)))

    model, ours = started(net, X)
    own = by_path(model.init(KEY, X))["first/kernel"]
    np.testing.assert_allclose(by_path(ours)["first/kernel"], own, rtol=1e-5)


def test_a_large_scale_stays_and_is_made_up_for():
    def net(_, x):
        norm = nn.RMSNorm(scale_init=nn.initializers.constant(20.0), name="norm")
        return nn.Dense(WIDTH)(norm(nn.Dense(WIDTH)(x)))

    model, variables = started(net, X)
    np.testing.assert_array_equal(by_path(variables)["norm/scale"], 20)
    assert 0.3 < rms(model.apply(variables, X)) < 0.4


def test_a_factorization_with_a_table_of_biases_starts_small():
    def forward(p, ids):
        return (p["users"][ids] * p["items"][ids]).sum(-1) + p["offsets"][ids, 0]

    shapes = {"users": (64, WIDTH), "items": (64, WIDTH), "offsets": (64, 1)}
    assert output_size(forward, shapes, np.arange(64)) < 0.5


def test_a_flow_of_many_couplings_stays_finite():
    def forward(p, x):
        for number in range(12):
            kept, changed = jnp.split(x, 2, -1)
            hidden = nn.relu(kept @ p["up"][number])
            log_scale, shift = jnp.split(hidden @ p["down"][number], 2, -1)
            x = jnp.concatenate([changed * jnp.exp(log_scale) + shift, kept], -1)
        return x

    shapes = {"up": (12, WIDTH // 2, WIDTH)} | square("down", depth=(12,))
    assert 0.8 < output_size(forward, shapes, X) < 1.5


def test_an_associative_scan_does_not_double_the_signal():
    def forward(p, x):
        def combine(earlier, later):
            return earlier[0] * later[0], later[0] * earlier[1] + later[1]

        decays = jnp.full(x.shape, 0.5)
        return lax.associative_scan(combine, (decays, x @ p["a"]))[1] @ p["b"]

    assert 0.18 < output_size(forward, square("a", "b"), X) < 0.5


def test_a_softmax_before_a_kernel_is_not_amplified():
    def forward(p, x):
        return nn.softmax(10 * zoo.rms(x @ p["keys"])) @ p["values"]

    (part,) = planned(forward, square("keys", "values"), X)["values"]
    assert "unknown" in part.reason
    assert part.std == pytest.approx(WIDTH**-0.5, rel=1e-4)


@pytest.mark.parametrize("use", [jnp.tanh, lambda w: jnp.fft.fft(w).real])
def test_a_matrix_that_cannot_be_placed_stays(use, key):
    params = {"mixer": jax.random.normal(key, (2, 4, 4)), "last": jnp.eye(4)}

    def forward(params, x):
        return (x @ use(params["mixer"])).sum(0) @ params["last"]

    how = {"inputs": (jnp.ones((3, 4)),), "forward": forward}
    (part,) = jinit.plan(params, jinit.recipes.auto(), **how)["mixer"]
    assert not part.changes
    assert "unknown" in part.reason


def test_a_gate_before_a_norm_is_no_carry_gate(key):
    class Excited(nn.Module):
        @nn.compact
        def __call__(self, x):
            hidden = nn.Dense(8)(x)
            gate = nn.sigmoid(nn.Dense(8, name="gate")(hidden))
            return nn.Dense(2)(nn.LayerNorm()(hidden * gate))

    rules = jinit.recipes.auto()
    variables = jinit.init(key, Excited(), jnp.ones((2, 8)), rules=rules)
    assert not variables["params"]["gate"]["bias"].any()
