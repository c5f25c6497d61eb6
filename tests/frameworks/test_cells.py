"""Gates, checked by what the real cell does once one gate is forced."""

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from scipy.special import expit

import jinit
from jinit import where
from tests.helpers import assert_orthonormal
from tests.params.test_fans import blank

X, STATE = np.ones((1, 2, 3), "f4"), np.full((1, 2, 4), 0.5, "f4")


def forcing(**biases):
    forced = [
        (where(role="bias", gate=gate), jinit.constant(value))
        for gate, value in biases.items()
    ]
    return [*forced, ("**", jinit.zeros)]


def step(cell, carry, rules, described):
    key = jax.random.key(0)
    if isinstance(cell, nn.Module):
        layers = jinit.describe(cell, carry, X) if described else None
        variables = jinit.reinit(key, blank(cell.init, carry, X), rules, layers=layers)
        return cell.apply(variables, carry, X)
    cell = blank(lambda key: cell(3, 4, rngs=nnx.Rngs(key)))
    if described:
        return jinit.reinit(key, cell, rules)(carry, X)
    graph, state = nnx.split(cell)
    return nnx.merge(graph, jinit.reinit(key, state, rules))(carry, X)


@pytest.mark.parametrize("described", [True, False])
@pytest.mark.parametrize(
    "cell",
    [
        nn.LSTMCell(4),
        nn.OptimizedLSTMCell(4),
        nn.ConvLSTMCell(4, (3,)),
        nnx.LSTMCell,
        nnx.OptimizedLSTMCell,
    ],
)
def test_lstm_gates(cell, described):
    biases = {"input": 0.1, "forget": 0.7, "cell": -0.4, "output": 1.3}
    (c, h), _ = step(cell, (STATE, STATE), forcing(**biases), described)
    is_conv = isinstance(cell, nn.ConvLSTMCell)
    i, f, g, o = ((1 + is_conv) * value for value in biases.values())
    expected = expit(f + is_conv) * 0.5 + expit(i) * np.tanh(g)
    np.testing.assert_allclose(c, expected, rtol=1e-5)
    np.testing.assert_allclose(h, expit(o) * np.tanh(expected), rtol=1e-5)


@pytest.mark.parametrize("described", [True, False])
@pytest.mark.parametrize("cell", [nn.GRUCell(4), nnx.GRUCell])
def test_gru_gates(cell, described):
    h, _ = step(cell, STATE, forcing(reset=-30.0, update=0.7, new=-0.4), described)
    z = expit(0.7)
    np.testing.assert_allclose(h, (1 - z) * np.tanh(-0.4) + z * 0.5, rtol=1e-5)


def test_orthogonal_per_gate_and_per_layer(key):
    def stack(key):
        return nnx.vmap(lambda k: nnx.GRUCell(5, 8, rngs=nnx.Rngs(k)))(
            jax.random.split(key, 2)
        )

    rules = {where(role="recurrent_kernel"): "orthogonal"}
    cells = jinit.reinit(key, blank(stack), rules)
    gates = (
        np.asarray(cells.dense_h.kernel[...])
        .reshape(2, 8, 3, 8)
        .swapaxes(1, 2)
        .reshape(6, 8, 8)
    )
    assert_orthonormal(gates)
    assert len({float(gate[0, 0]) for gate in gates}) == 6


@pytest.mark.slow
def test_a_rule_for_one_gate_changes_no_other(key):
    cell = nnx.OptimizedLSTMCell(3, 4, rngs=nnx.Rngs(0))
    every = jinit.reinit(key, cell, {"**": jinit.normal()}).dense_h.kernel[...]
    one = jinit.reinit(
        key, cell, {where(gate="forget"): jinit.normal()}
    ).dense_h.kernel[...]
    np.testing.assert_array_equal(
        one, cell.dense_h.kernel[...].at[:, 4:8].set(every[:, 4:8])
    )


def test_a_cell_inside_rnn_is_no_stack():
    layers = jinit.describe(nn.RNN(nn.SimpleCell(4)), X)
    found = {
        path: (p.layer, p.role, p.fan_in, p.batch_axis) for path, p in layers.items()
    }
    assert found == {
        "cell/i/kernel": ("rnn", "kernel", 3, ()),
        "cell/i/bias": ("rnn", "bias", 3, ()),
        "cell/h/kernel": ("rnn", "recurrent_kernel", 4, ()),
    }


@pytest.mark.parametrize(
    "init",
    [
        jinit.blocks(["zeros", "ones", "zeros", "zeros"]),
        jinit.constant(np.repeat([0, 1, 0, 0], 4)),
    ],
)
def test_a_scheme_that_spans_the_gates(init, key):
    cell = blank(lambda key: nnx.OptimizedLSTMCell(3, 4, rngs=nnx.Rngs(key)))
    np.testing.assert_array_equal(
        jinit.reinit(key, cell, {"**/bias": init}).dense_h.bias[...], init(key, (16,))
    )
    with pytest.raises(ValueError, match=r"holds 4 gates.*where\(gate="):
        jinit.plan(cell, {"**/bias": jinit.blocks([init] * 2)})
