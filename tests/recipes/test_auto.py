"""What `auto` promises, measured through the real layers."""

import math
import pickle

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from tests.graph import zoo
from tests.helpers import by_path

AUTO = jinit.recipes.auto()
KEY = jax.random.key(0)


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def rms(x):
    return float(np.sqrt(np.mean(np.square(x))))


def started(function, *inputs):
    """A Linen model made of `function(module, *inputs)`, and its start."""

    class Net(nn.Module):
        @nn.compact
        def __call__(self, *inputs):
            return function(self, *inputs)

    return Net(), jinit.init(KEY, Net(), *inputs, rules=AUTO)


def outputs(function, *inputs):
    net, variables = started(function, *inputs)
    return jax.jit(net.apply)(variables, *inputs)


def weight(module, name, *shape):
    return module.param(name, nn.initializers.normal(7.0), shape)


def planned(function, shapes, *inputs):
    """The plan for a plain function of a dict of arrays."""
    tree = {name: jax.ShapeDtypeStruct(s, "float32") for name, s in shapes.items()}
    layers = jinit.describe(tree, *inputs, forward=function)
    return jinit.plan(tree, AUTO, layers=layers)


def drawn(function, shapes, *inputs):
    """The start of a plain function of a dict of arrays."""
    tree = {name: np.ones(shape, "f4") for name, shape in shapes.items()}
    return planned(function, shapes, *inputs).apply(KEY, jax.device_put(tree))


def stack(activation, depth, width):
    """A scanned plain stack, as a function, and its start."""

    def forward(p, x):
        def step(x, kernel):
            return activation(x) @ kernel, None

        last = jax.lax.scan(step, x @ p["first"], p["rest"])[0]
        return activation(last) @ p["head"]

    shapes = {"first": (width, width), "rest": (depth, width, width)}
    shapes["head"] = (width, 10)
    return forward, drawn(forward, shapes, noise(1, width))


@pytest.mark.parametrize(
    "activation", [nn.relu, nn.gelu, nn.elu, nn.softplus, nn.tanh, nn.sigmoid]
)
@pytest.mark.parametrize("depth", [3, 24])
def test_signal_and_gradient_keep_their_size(activation, depth):
    forward, params = stack(activation, depth, 128)

    @jax.jit
    def logits_and_gradient(params, x):
        logits, back = jax.vjp(lambda x: forward(params, x), x)
        return logits, *back(noise(64, 10))

    logits, gradient = logits_and_gradient(params, noise(64, 128))
    assert 0.2 < rms(logits) < 0.5
    # Changes of the input move the logits about as much as the logits vary.
    assert 0.2 < rms(gradient) * math.sqrt(128 / 10) < 0.7


def test_a_shallow_network_gets_the_classic_gains():
    def forward(p, x):
        return jnp.tanh(jax.nn.relu(x / 255 @ p["a"]) @ p["b"]) @ p["c"] @ p["d"]

    plan = planned(forward, dict.fromkeys("abcd", (50, 50)), noise(1, 50))
    gains = [plan[name][0].std * 50**0.5 for name in "abc"]
    assert gains == pytest.approx([1, 2**0.5, jinit.gain("tanh")], rel=1e-4)


def test_deep_stacks_are_orthogonal():
    for kernel in stack(nn.tanh, 12, 16)[1]["rest"]:
        singular = np.linalg.svd(kernel, compute_uv=False)
        np.testing.assert_allclose(singular, singular[0], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("width", [8, 9])
def test_a_very_deep_convolutional_stack_starts_as_an_isometry(width):
    def net(_, x):
        x = nn.Conv(width, (3,), 2)(x)
        for _ in range(11):
            x = nn.Conv(width, (3,))(nn.silu(x))
        return nn.Dense(2)(nn.silu(x))

    x = noise(4, 6, 3)
    model, variables = started(net, x)
    _, state = model.apply(variables, x, capture_intermediates=True)
    first, last = (
        state["intermediates"][name]["__call__"][0][..., :8]
        for name in ("Conv_0", "Conv_10")
    )
    np.testing.assert_allclose(*(np.sum(y**2, -1) for y in (first, last)), 1e-3)
    # With a stride, the centre tap alone would skip inputs.
    assert np.all(variables["params"]["Conv_0"]["kernel"])


@pytest.mark.parametrize(
    "between",
    [
        lambda x: nn.avg_pool(nn.relu(x), (4,), (4,)),
        lambda x: nn.relu(x).mean(1),
        lambda x: nn.relu(x).sum(1),
        lambda x: nn.relu(x - x.mean(-1, keepdims=True)),
        lambda x: (nn.softmax(x, 1) * x).sum(1),
        lambda x: nn.glu(x),
        lambda x: nn.relu(x) ** 2,
        lambda x: jnp.sin(30 * x),
        lambda x: nn.relu(x / 8),
    ],
)
def test_a_kernel_makes_up_for_what_feeds_it(between):
    def forward(p, x):
        hidden = between(x @ p["a"])
        return hidden @ p["b"][: hidden.shape[-1]]

    x = np.repeat(noise(64, 1, 64), 8, 1)
    inner = jax.eval_shape(between, x).shape[-1]
    shapes = {"a": (64, 64), "b": (inner, 64)}
    params = drawn(forward, shapes, x)
    assert 0.22 < rms(jax.jit(forward)(params, x)) < 0.45


def test_fixed_multipliers_are_undone():
    def forward(p, ids):
        x = p["table"][ids] * 8
        x = jax.nn.relu(x @ (p["a"] / 8))
        return jax.nn.relu(x @ p["b"] / 8 + p["bias"]) @ p["c"]

    shapes = {**dict.fromkeys(["table", *"abc"], (64, 64)), "bias": (64,)}
    plan = planned(forward, shapes, np.arange(4))
    stds = [plan[name][0].std for name in ("table", "a", "b")]
    assert stds == pytest.approx([1 / 8, 1, 2**0.5], rel=1e-4)


@pytest.mark.parametrize("norm", ["none", "before", "last"])
@pytest.mark.parametrize("is_shared", [False, True])
def test_many_branches_leave_the_stream_its_size(norm, is_shared):
    def forward(p, x):
        def block(x, p):
            y = zoo.rms(x) * p["scale"] if norm == "before" else x
            y = jax.nn.relu(y @ p["up"]) @ p["down"]
            return x + (zoo.rms(y) * p["scale"] if norm == "last" else y), None

        if is_shared:
            for _ in range(4):
                x = block(x, p)[0]
            return x
        return jax.lax.scan(block, x, p)[0]

    lead = () if is_shared else (64,)
    shapes = {"up": (*lead, 32, 32), "down": (*lead, 32, 32), "scale": (*lead, 32)}
    if norm == "none":
        del shapes["scale"]
    x = noise(64, 32)
    params = drawn(forward, shapes, x)
    assert 1 < rms(jax.jit(forward)(params, x)) < (2.5 if is_shared else 1.6)


@pytest.mark.parametrize("factor", [1, 1 / 8, 1 / 64])
@pytest.mark.parametrize("where", ["query", "key", "logits"])
@pytest.mark.parametrize("is_fused", [False, True])
def test_attention_logits_start_small_whatever_scales_them(factor, where, is_fused):
    def parts(p, x):
        if is_fused:
            q, k, v = jnp.split(x @ p["w"], 3, -1)
        else:
            q, k, v = (x @ p[name] for name in "abc")
        on = {"query": 1, "key": 1, "logits": 1, where: factor}
        return (q * on["query"]) @ (k * on["key"]).T * on["logits"], v

    def forward(p, x):
        logits, v = parts(p, x)
        return x + jax.nn.softmax(logits) @ v @ p["o"]

    shapes = {"w": (64, 192)} if is_fused else dict.fromkeys("abc", (64, 64))
    shapes["o"] = (64, 64)
    x = noise(50, 64)
    params = jax.device_get(drawn(forward, shapes, x))
    assert rms(parts(params, x)[0]) == pytest.approx(0.5, rel=0.15)


@pytest.mark.parametrize("factor", [1, 16])
@pytest.mark.parametrize("branches", [0, 1])
def test_a_tied_head_starts_at_the_loss_of_a_guess(factor, branches):
    def net(module, tokens):
        table = nn.Embed(100, 256)
        x = table(tokens) * factor + weight(module, "places", 32, 256)
        for _ in range(branches):
            x += nn.Dense(256)(nn.gelu(nn.Dense(256)(nn.RMSNorm()(x))))
        return table.attend(nn.RMSNorm()(x))

    tokens = np.random.default_rng(0).integers(100, size=(4, 33))
    logits = outputs(net, tokens[:, :-1])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    assert float(loss.mean()) == pytest.approx(math.log(100), abs=0.15)
    assert rms(logits) > 0.05


@pytest.mark.parametrize("names", ["az", "za"])
def test_a_tie_between_two_layers_is_read_under_either_path(names):
    def build(key):
        table = eqx.nn.Embedding(100, 256, key=key)
        head = eqx.nn.Linear(256, 100, use_bias=False, key=key)
        return eqx.nn.Shared(
            dict(zip(names, (table, head), strict=True)),
            lambda layers: layers[names[1]].weight,
            lambda layers: layers[names[0]].weight,
        )

    def forward(model, token):
        table, head = map(model().get, names)
        return head(zoo.rms(table(token)))

    model = jinit.init(KEY, build, inputs=(jnp.int32(3),), forward=forward, rules=AUTO)
    assert 1.5 < forward(model, 3).max() < math.log(100)


# These multiply their signal by a parameter that is drawn, or by another signal.
WITH_UNKNOWN_SIZES = """mamba vit squeeze_and_excite channels_first
    custom_derivatives_and_branches linear_attention rwkv noisy
    experts_with_a_capacity""".split()


@pytest.mark.parametrize("name", zoo.MODELS)
def test_hand_written_models_are_placed_and_own_vectors_stay(name):
    net, inputs, _, truths = zoo.built(name)
    shapes = jax.eval_shape(net.init, KEY, *inputs)
    plan = jinit.plan(shapes, AUTO, layers=jinit.describe(net, *inputs))
    for path, (_, (_, truth)) in truths.items():
        (part, *_) = plan[path]
        if "role" in truth and "unknown" not in part.reason:
            assert part.changes == (truth["role"] != "other"), path
        assert all(not part.changes or part.std < 4 for part in plan[path])
    has_unknowns = any("unknown" in parts[0].reason for parts in plan.values())
    assert has_unknowns == (name in WITH_UNKNOWN_SIZES)


@pytest.mark.slow
def test_every_library_gets_the_same_choices():
    def stds(tree, **options):
        plan = jinit.plan(tree, AUTO, layers=jinit.describe(tree, x, **options))
        return sorted(part.std for parts in plan.values() for part in parts)

    def haiku(x):
        return hk.nets.MLP([8] * 11 + [3], activation=jax.nn.gelu)(x)

    x, rngs = noise(8), nnx.Rngs(0)
    net = hk.without_apply_rng(hk.transform(haiku))
    expected = stds(jax.eval_shape(net.init, KEY, x), forward=net.apply)
    assert stds(eqx.nn.MLP(8, 3, 8, 11, jax.nn.gelu, key=KEY)) == expected
    layers = [f for _ in range(11) for f in (nnx.Linear(8, 8, rngs=rngs), nnx.gelu)]
    assert stds(nnx.Sequential(*layers, nnx.Linear(8, 3, rngs=rngs))) == expected


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("order", ["ifgo", "gofi"])
def test_a_hand_written_cell_remembers(order, shift):
    def net(module, x):
        inputs = nn.Dense(32, name="inputs")(x)
        hidden, second = weight(module, "u", 8, 32), weight(module, "v", 32)

        def step(state, x):
            h, c = state
            pieces = jnp.split(x + (h @ hidden + second), 4, -1)
            i, f, g, o = (pieces[order.index(gate)] for gate in "ifgo")
            c = nn.sigmoid(f + shift) * c + nn.sigmoid(i) * jnp.tanh(g)
            return (nn.sigmoid(o) * jnp.tanh(c), c), None

        return nn.Dense(2)(jax.lax.scan(step, (jnp.zeros(8),) * 2, inputs)[0][0])

    params = started(net, noise(5, 3))[1]["params"]
    biases = (params["inputs"]["bias"] + params["v"]).reshape(4, 8)
    np.testing.assert_array_equal(
        biases.T, [[(g == "f") * (1 - shift) for g in order]] * 8
    )
    for gate in np.split(params["u"], 4, 1):
        np.testing.assert_allclose(gate.T @ gate, np.eye(8), atol=1e-5)


def test_a_stock_cell_remembers():
    values = by_path(started(lambda _, x: nn.RNN(nn.LSTMCell(4))(x), noise(1, 3, 2))[1])
    (forget,) = (value for path, value in values.items() if "hf/bias" in path)
    (kernel,) = (value for path, value in values.items() if "hg/kernel" in path)
    np.testing.assert_array_equal(forget, 1)
    np.testing.assert_allclose(kernel.T @ kernel, np.eye(4), atol=1e-5)


def test_a_highway_carries_its_input():
    def net(_, x):
        x = first = nn.Dense(32)(x)
        for _ in range(12):
            gate = nn.sigmoid(nn.Dense(32)(x))
            x = gate * nn.relu(nn.Dense(32)(x)) + (1 - gate) * x
        return first, x

    first, last = outputs(net, noise(64, 32))
    assert np.corrcoef(first.ravel(), last.ravel())[0, 1] > 0.7


def test_a_stack_of_gated_units_keeps_each_examples_size():
    def net(_, x):
        for _ in range(6):
            x = nn.Dense(64)(x) * nn.silu(nn.Dense(64)(x))
        return nn.Dense(64)(x)

    sizes = np.sqrt(np.mean(outputs(net, noise(64, 64)) ** 2, -1))
    assert sizes.min() > 0.15
    assert sizes.max() < 0.7


def test_gates_that_are_split_after_their_sigmoid_count_as_gates():
    def net(_, x):
        a, b = jnp.split(nn.sigmoid(nn.Dense(128)(x)), 2, -1)
        return nn.Dense(64)(a * nn.Dense(64)(x) + b * nn.Dense(64)(x))

    assert rms(outputs(net, noise(64, 64))) == pytest.approx(0.35, rel=0.15)


def test_tables_alone_give_a_small_first_output():
    def net(_, ids):
        return jnp.sum(nn.Embed(50, 64)(ids) * nn.Embed(50, 64)(ids), -1)

    assert 0.05 < rms(outputs(net, np.arange(50))) < 0.35


def test_the_plan_says_why():
    def forward(p, x):
        return (x + jax.nn.relu(x @ p["a"]) @ p["b"]) @ p["c"]

    plan = planned(forward, dict.fromkeys("abc", (4, 4)), noise(4))
    lines = str(plan).splitlines()
    assert "why" in lines[0]
    reasons = ["keeps the size", "1/1 branches, no norm", "small first output"]
    assert [plan[name][0].reason for name in "abc"] == reasons
    assert all(map(str.__contains__, lines[2:5], reasons))


def test_a_function_without_a_size_leaves_a_gain_of_1():
    def forward(p, x):
        return jnp.log(x @ p["a"]) @ p["b"]

    (part,) = planned(forward, dict.fromkeys("ab", (4, 4)), noise(4))["b"]
    assert (part.std, part.reason) == (0.5, "input size unknown: gain 1")


def test_without_a_computation_it_asks_for_inputs():
    with pytest.raises(ValueError, match=r"recipes.auto .* Pass inputs"):
        jinit.init(KEY, lambda key: nnx.Linear(2, 2, rngs=nnx.Rngs(key)), rules=AUTO)


def test_it_is_saved_as_its_call(tmp_path):
    jinit.save_rules(AUTO, tmp_path / "rules.yaml")
    assert "auto" in (tmp_path / "rules.yaml").read_text()
    assert jinit.load_rules(tmp_path / "rules.yaml") == AUTO
    assert pickle.loads(pickle.dumps(AUTO)) == AUTO


@pytest.mark.slow
def test_a_deep_network_trains():
    forward, params = stack(nn.gelu, 30, 32)
    x = noise(128, 32)
    labels, optimizer = x[:, :10].argmax(-1), optax.sgd(0.005, 0.9)

    def loss(params):
        logits = forward(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(carry, _):
        params, state = carry
        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(gradients, state)
        return (optax.apply_updates(params, updates), state), value

    losses = jax.lax.scan(step, (params, optimizer.init(params)), length=150)[1]
    assert float(losses[0]) == pytest.approx(math.log(10), abs=0.15)
    assert losses[-1] < 0.5
