"""`port` runs JAX's operations in NumPy, and must get what JAX gets."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jinit
from jinit._jax.primitives import FUNCTIONS as FUNCTIONS_IN_NUMPY
from jinit._port.graph import GraphArray
from jinit._port.jax_graph import GraphRunner, JaxGraph
from tests.port.helpers import KEY, assert_ports, floats, torch

FUNCTIONS = {
    "minimum": lambda x: x.min(1),
    "maximum": lambda x: x.max((0, 2)),
    "sums": lambda x: x.sum(1).cumsum(1),
    "transposing reshape": lambda x: jax.lax.reshape(x, (4, 6), (2, 0, 1)),
    "moves": lambda x: jnp.tile(x.transpose(2, 0, 1)[::-1, None, 1, ::2], 2),
    "joins": lambda x: jnp.pad(jnp.stack(jnp.split(x, 2, 2), 1), 1),
    "products": lambda x: jnp.einsum("bid,bjd->jbi", x, x[:, :2] ** 3),
    "outer product": lambda x: jnp.einsum("bi,bj->bij", x[..., 0], x[:, 0]),
    "integers": lambda x: (9 * x).astype(int) // 2 % 3 + ~jnp.arange(4),
    "rounding": lambda x: jax.lax.round(jnp.floor(4 * x) / 2),
    "fewer bits": lambda x: jax.lax.reduce_precision(x, 8, 7),
    "selection": lambda x: jnp.where((x > 0) & (x < 1), -x, x.clip(-0.5, 2) - 1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_graph_computes_what_jax_does(name):
    function, x = FUNCTIONS[name], floats(2, 3, 4)
    array = GraphArray(x.shape, is_data=True)
    graph = JaxGraph(jax.make_jaxpr(function)(x), [array], ["output"])
    result = GraphRunner(graph, [array], lambda _: x).value(graph.outputs["output"])
    np.testing.assert_allclose(result, jax.jit(function)(x), atol=1e-5, strict=True)


class TorchMaxout(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).amax(-1)


def test_a_minimum_is_no_port_of_a_maximum():
    net = nn.Sequential([nn.Dense(3), lambda x: x.min(-1)])
    with pytest.raises(ValueError, match="differ"):
        jinit.port(KEY, net, floats(5, 4), reference=TorchMaxout(4, 3))


@pytest.mark.parametrize("has_new_head", [False, True])
def test_the_final_check_does_not_trust_numpy(monkeypatch, has_new_head):
    monkeypatch.setitem(FUNCTIONS_IN_NUMPY, "tanh", np.sin)

    class TorchSine(torch.nn.Module):
        def forward(self, x):
            return x.sin()

    linear = torch.nn.Linear
    reference = torch.nn.Sequential(linear(4, 6), TorchSine(), linear(6, 3))
    layers, rules = [nn.Dense(6), jnp.tanh, nn.Dense(3)], {}
    if has_new_head:
        layers, rules = [*layers, nn.Dense(2)], {"layers_3/*": jinit.zeros}
    net = nn.Sequential(layers)
    with pytest.raises(ValueError, match="outputs differ"):
        jinit.port(KEY, net, floats(5, 4), reference=reference, rules=rules)


class TorchGate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w_v = torch.nn.Parameter(torch.tensor(floats(4, 6, seed=1)))
        self.w_g = torch.nn.Parameter(torch.tensor(floats(6, 3, seed=2)))

    def forward(self, x):
        return (x @ self.w_v).tanh() @ self.w_g


def test_names_that_only_look_like_a_weight_norm():
    net = nn.Sequential([nn.Dense(6, False), jnp.tanh, nn.Dense(3, False)])
    reference = TorchGate()
    port = jinit.port(KEY, net, floats(5, 4), reference=reference)
    assert_ports(port, reference, net.apply, floats(5, 4, seed=3))
