import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from jinit._diagnostics.model import TracedModel
from tests.graph import zoo

RNG = np.random.default_rng(0)
X = RNG.normal(size=(16, 8)).astype("f4")
A, B = RNG.normal(size=(2, 8, 8)).astype("f4") / 3


def column(report, name):
    return [record[name] for record in report.records()]


def half_square(y):
    return (y**2).sum() / 2


def layer_outputs(traced):
    places = [(layer.node, layer.steps) for layer in traced.layers]
    return jax.jit(lambda arrays: traced.values(places, arrays))


def in_equinox(key):
    model = eqx.nn.MLP(
        8, 8, 8, 1, jnp.tanh, use_bias=False, use_final_bias=False, key=key
    )
    model = eqx.tree_at(lambda m: [each.weight for each in m.layers], model, [A.T, B.T])
    return model, lambda model, x: jax.vmap(model)(x), ["layers/0", "layers/1"]


def in_haiku(key):
    net = hk.transform(
        lambda x: hk.nets.MLP([8, 8], with_bias=False, activation=jnp.tanh)(x)
    )
    params = {"mlp/~/linear_0": {"w": A}, "mlp/~/linear_1": {"w": B}}
    return params, lambda p, x: net.apply(p, None, x), ["mlp/linear_0", "mlp/linear_1"]


def by_hand(key):
    return {"a": A, "b": B}, lambda p, x: jnp.tanh(x @ p["a"]) @ p["b"], ["a", "b"]


@pytest.mark.parametrize("build", [in_equinox, in_haiku, by_hand])
def test_every_library_gives_the_numbers_of_a_pass_by_hand(build, key):
    model, forward, names = build(key)
    report = jinit.diagnose(model, X, forward=forward, loss=half_square)
    output = np.tanh(X @ A) @ B
    gradient = output @ B.T / np.cosh(X @ A) ** 2
    assert column(report, "name") == names
    np.testing.assert_allclose(
        column(report, "std") + column(report, "grad_std"),
        [(X @ A).std(), output.std(), gradient.std(), output.std()],
        rtol=1e-4,
    )
    rescaled = jinit.lsuv(model, X, forward=forward)
    assert type(rescaled) is type(model)
    assert float(forward(rescaled, X).std()) == pytest.approx(1, abs=0.1)


def test_a_callable_equinox_model_has_its_units_first(key):
    conv = eqx.nn.Conv1d(16, 4, 3, key=key)
    conv = eqx.tree_at(lambda m: m.bias, conv, conv.bias.at[0].set(-9))
    model = eqx.nn.Sequential([conv, eqx.nn.Lambda(jax.nn.relu)])
    assert column(jinit.diagnose(model, np.tile(X, 3) * 3), "dead") == [0.25]


@pytest.mark.parametrize("name", zoo.MODELS)
def test_each_hand_written_kernel_table_and_norm_is_a_layer(name, key):
    _, inputs, options, truths = zoo.built(name, zoo.in_list)
    arrays = [np.ones(shape, "f4") for _, (shape, _) in truths.values()]
    traced = TracedModel(arrays, inputs, "", **options)
    roles = ("kernel", "recurrent_kernel", "embedding", "scale")
    wanted = {path for path, (_, (_, t)) in truths.items() if t.get("role") in roles}
    queries = {str(u.view.leaf) for u in traced.computation.uses if not u.node.inputs}
    assert {layer.path for layer in traced.layers} >= wanted - queries
    assert len(layer_outputs(traced).eval_shape(traced.arrays)) == len(traced.layers)


def test_a_cond_measures_the_branch_that_is_taken():
    def forward(p, x):
        return jax.lax.cond(x.std() > 9, lambda: x @ p["a"], lambda: x @ p["b"])

    report = jinit.diagnose({"a": A, "b": B}, X, forward=forward, loss=half_square)
    (record,) = report.records()
    assert record["name"] == "b"
    assert [record["std"], record["grad_std"]] == pytest.approx([(X @ B).std()] * 2)
    assert "Not measured" in str(report)


def test_a_custom_derivative_keeps_its_gradient():
    @jax.custom_vjp
    def layer(x, w):
        return x @ w

    layer.defvjp(lambda x, w: (x @ w, w), lambda w, g: (5 * g @ w.T, 0 * w))

    def forward(p, x):
        return layer(jax.checkpoint(jax.jit(jnp.dot))(x, p["a"]), p["b"])

    report = jinit.diagnose({"a": A, "b": B}, X, forward=forward, loss=half_square)
    output = X @ A @ B
    expected = [5 * (output @ B.T).std(), output.std()]
    np.testing.assert_allclose(column(report, "grad_std"), expected, rtol=1e-4)


def test_only_what_the_loss_reads_is_measured():
    def forward(p, x):
        return x @ p["a"], {"state": jnp.log(x @ p["b"] * 1e6)}

    params = {"a": A, "b": B}
    report = jinit.diagnose(params, X, forward=forward, loss=lambda y: y[0].mean())
    assert report.ok
    assert column(report, "name") == ["a"]


def test_a_batch_norm_over_a_named_axis(key):
    net = nn.Sequential([nn.Dense(8), nn.BatchNorm(False, axis_name="batch")])
    variables = jinit.init(key, net, X[0])

    def forward(variables, x):
        def one(x):
            return net.apply(variables, x, mutable="batch_stats")[0]

        return jax.vmap(one, axis_name="batch")(x)

    report = jinit.diagnose(net, variables, X, forward=forward)
    assert report.ok
    assert column(report, "layer") == ["dense", "norm"]
    assert column(report, "std")[1] == pytest.approx(1, abs=1e-3)
    with pytest.raises(TypeError, match="among the inputs"):
        jinit.diagnose(variables, X, forward=forward, rngs=key)
    # Where nothing binds the name, the batch that was passed is the whole batch.
    unbound = jinit.diagnose(net, variables, X)
    np.testing.assert_allclose(column(unbound, "std"), column(report, "std"), rtol=1e-4)


class Gaussian:
    """No pytree, as some libraries' distributions."""

    def __init__(self, mean, scale):
        self.mean, self.scale = mean, scale


@pytest.mark.parametrize("loss", [None, lambda y: half_square(y.mean + y.scale)])
def test_the_arrays_of_a_returned_object_are_the_output(loss):
    def forward(p, x):
        return Gaussian(x @ p["a"], jax.nn.softplus(x @ p["b"]))

    report = jinit.diagnose({"a": A, "b": B}, X, forward=forward, loss=loss)
    assert report.ok, report.verdict
    expected = [(X @ A).std(), (X @ B).std()]
    np.testing.assert_allclose(column(report, "std"), expected, rtol=1e-4)


HIDDEN = 4 * X @ A + np.array([-40, -40, 0, 0, 0, 0, 0, 0], "f4")
SPELLINGS = {
    "where": (lambda y: jnp.where(y > 0, y, 0), "dead", 0.25),
    "mask": (lambda y: y * (y > 0), "dead", 0.25),
    "abs": (lambda y: (y + abs(y)) / 2, "dead", 0.25),
    "exp": (lambda y: 1 / (1 + jnp.exp(-y / 2)), "saturated", abs(HIDDEN) > 10.6),
    "shifted": (lambda y: 3 * jnp.tanh(y - 1), "saturated", abs(HIDDEN - 1) > 2.65),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_dead_and_saturated_units_under_any_spelling(name):
    activation, field, expected = SPELLINGS[name]
    params = {"up": {"w": 4 * A, "b": (HIDDEN - 4 * X @ A)[0]}, "down": B}

    def forward(p, x):
        return activation(x @ p["up"]["w"] + p["up"]["b"]) @ p["down"]

    report = jinit.diagnose(params, X, forward=forward)
    assert column(report, field)[0] == pytest.approx(np.mean(expected))


def test_a_spectral_norms_iteration_is_no_layer(key):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.SpectralNorm(nn.Dense(8, use_bias=False))(x, update_stats=False)

    variables = jinit.init(key, Net(), X)
    traced = TracedModel(Net(), (variables, X), "")
    (output,) = layer_outputs(traced)(traced.arrays)
    np.testing.assert_allclose(output, Net().apply(variables, X), atol=1e-5)


@pytest.mark.slow
def test_explicitly_sharded_arrays():
    params, forward, _ = by_hand(None)
    explicit = (jax.sharding.AxisType.Explicit,) * 2
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), explicit, devices=jax.devices("cpu")[:4]
    )
    with jax.set_mesh(mesh):
        params["b"] = jax.device_put(B, jax.P(None, "model"))
        x = jax.device_put(X, jax.P("data"))
        report = jinit.diagnose(params, x, forward=forward)
    assert report.ok
    assert column(report, "std")[1] == pytest.approx((np.tanh(X @ A) @ B).std(), 1e-4)


def flax_cell(cell):
    def build(key):
        model = cell(8, 8, rngs=nnx.Rngs(key))
        state = (X, X) if "LSTM" in cell.__name__ else X
        return model, lambda model, x: model(state, x)[1]

    return build


def haiku_cell(cell):
    def build(key):
        state = hk.LSTMState(X, X) if cell is hk.LSTM else X
        net = hk.transform(lambda x: cell(8)(x, state)[0])
        return net.init(key, X), lambda p, x: net.apply(p, None, x)

    return build


@pytest.mark.parametrize(
    "build",
    [
        *map(flax_cell, [nnx.LSTMCell, nnx.GRUCell, nnx.SimpleCell]),
        *map(haiku_cell, [hk.LSTM, hk.GRU]),
        lambda key: (eqx.nn.GRUCell(8, 8, key=key), lambda m, x: jax.vmap(m)(x, x)),
    ],
)
def test_a_cell_is_one_layer_whose_output_is_its_state(build, key):
    model, forward = build(key)
    traced = TracedModel(model, (X,), "", forward=lambda m, x: 2 * forward(m, x))
    (output,) = layer_outputs(traced)(traced.arrays)
    np.testing.assert_allclose(output.std(), forward(model, X).std(), rtol=1e-5)


def test_returned_state_and_inputs_are_no_results(key):
    def body(x):
        return hk.Linear(8)(hk.BatchNorm(True, True, 0.9)(hk.Linear(8)(x), True)), x

    net = hk.without_apply_rng(hk.transform_with_state(body))
    params, state = jax.tree.map(
        lambda x: np.full(x.shape, 0.5 if x.ndim else 0, x.dtype),
        jax.eval_shape(net.init, key, X),
    )
    # Noise sent into the averages would give each unit a gradient of its own.
    report = jinit.diagnose(params, state, X, forward=net.apply)
    assert "units of linear_1 are copies" in report.verdict


def test_a_weighted_sum_beside_the_input_is_a_result():
    def forward(p, x):
        return 0.5 * x + jnp.stack([x @ p["a"], x]).sum(0), x @ p["b"]

    report = jinit.diagnose({"a": A, "b": B}, X, forward=forward)
    assert column(report, "name") == ["a", "b"]


def test_a_large_layer_has_the_statistics_of_all_its_values():
    x = np.random.default_rng(1).normal(size=(4095, 8)).astype("f4")
    kernel = np.random.default_rng(2).normal(size=(8, 257)).astype("f4")
    x[-1] = np.nan
    report = jinit.diagnose({"w": kernel}, x, forward=lambda p, x: x @ p["w"])
    assert column(report, "nonfinite") == [257]
    np.testing.assert_allclose(column(report, "std"), np.nanstd(x @ kernel), rtol=1e-4)


def test_a_regression_whose_bias_is_a_single_number():
    params = {"w": A[0], "b": np.float32(3)}
    report = jinit.diagnose(params, X, forward=lambda p, x: x @ p["w"] + p["b"])
    np.testing.assert_allclose(column(report, "mean"), (X @ A[0] + 3).mean(), rtol=1e-4)
