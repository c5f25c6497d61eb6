"""Ports that agree on the example, and would still be wrong."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jinit

torch = pytest.importorskip("torch")

KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((3, 4), "f4")


class TheirEncoder(torch.nn.Module):
    def __init__(self, returned):
        super().__init__()
        torch.manual_seed(0)
        self.mu, self.logvar = torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)
        self.returned = returned

    def forward(self, x):
        return self.returned(self.mu(x), self.logvar(x))


def port_encoder(ours, theirs):
    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, x):
            return ours(lambda name: nn.Dense(2, name=name)(x))

    reference = TheirEncoder(theirs)
    return jinit.port(KEY, Encoder(), X, reference=reference), reference


def as_tuple(mu, logvar):
    return mu, logvar


def as_dict(mu, logvar):
    return {"mu": mu, "logvar": logvar}


@pytest.mark.parametrize(
    "ours",
    [lambda head: as_dict(head("mu"), head("logvar")), lambda head: head("logvar")],
)
def test_heads_that_could_trade_places_are_refused(ours):
    with pytest.raises(ValueError, match="both fit, with different weights"):
        port_encoder(ours, as_tuple)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda head: (head("mu"), head("logvar")), as_tuple),
        (lambda head: {"logvar": head("logvar")}, as_dict),
        (
            lambda head: {"mean": head("mu"), "deviation": jnp.exp(head("logvar"))},
            lambda mu, logvar: (mu, logvar.exp()),
        ),
    ],
)
def test_order_keys_or_values_tell_heads_apart(ours, theirs):
    port, reference = port_encoder(ours, theirs)
    for name, layer in port.tree["params"].items():
        expected = getattr(reference, name).weight.detach().T
        np.testing.assert_array_equal(layer["kernel"], expected)


def test_outputs_with_one_key_must_agree():
    with pytest.raises(ValueError, match="differ in the outputs"):
        port_encoder(
            lambda head: {"mu": jnp.exp(head("mu"))},
            lambda mu, logvar: {"mu": mu, "scale": logvar.exp()},
        )


def test_a_function_on_the_wrong_head_does_not_swap_the_heads():
    with pytest.raises(ValueError, match="only if two heads of one shape trade places"):
        port_encoder(
            lambda head: (jnp.exp(head("mu")), head("logvar")),
            lambda mu, logvar: (mu, logvar.exp()),
        )


def test_an_epsilon_that_the_example_hides_is_refused():
    torch.manual_seed(0)
    reference = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Linear(4, 2))
    net = nn.Sequential([nn.LayerNorm(), nn.Dense(2)])
    with pytest.raises(ValueError, match="epsilon: ours is 1e-06"):
        jinit.port(KEY, net, 10 * X, reference=reference)
    port = jinit.port(KEY, net, 10 * X, reference=reference, tolerance=0.01)
    assert port.error < 1e-5


def mlp(activation):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 6), activation, torch.nn.Linear(6, 2))


def test_a_cap_that_the_example_stays_below_is_refused():
    net = nn.Sequential([nn.Dense(6), nn.relu, nn.Dense(2)])
    with pytest.raises(ValueError, match="ours is relu, and the reference's relu6"):
        jinit.port(KEY, net, X, reference=mlp(torch.nn.ReLU6()))


def test_a_layer_of_another_width_is_named_on_both_sides():
    net = nn.Sequential([nn.Dense(7), nn.relu, nn.Dense(2)])
    message = r"layers_0/kernel \(4, 7\)\. Its next layer is 0\.weight \(6, 4\)"
    with pytest.raises(ValueError, match=message):
        jinit.port(KEY, net, X, reference=mlp(torch.nn.ReLU()))
