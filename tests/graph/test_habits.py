import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jinit
from jinit._params.param import spec_of

X = jnp.ones((5, 8))


def test_blocks_side_by_side_count_as_two_branches():
    def forward(w, x):
        attended = jax.nn.softmax(x @ w[0] @ (x @ w[1]).T) @ (x @ w[2])
        return x + (attended @ w[3] + jax.nn.gelu(x @ w[4]) @ w[5])

    params = [jnp.ones((8, 8)) for _ in range(6)]
    layers = jinit.describe(params, X, forward=forward)
    assert (layers["3"].depth, layers["5"].depth) == (0, 1)
    plan = jinit.plan(params, jinit.recipes.gpt2(), layers=layers)
    assert plan["5"][0].std == pytest.approx(0.02 / 2**0.5)


@pytest.mark.parametrize("function", [jnp.exp, jax.nn.softplus, lambda g: 1 + g])
def test_a_magnitude_behind_a_function_is_marked(function):
    def forward(p, x):
        return x @ (function(p["g"]) * p["v"] / jnp.linalg.norm(p["v"], axis=0))

    params = {"g": jnp.zeros(3), "v": jnp.ones((8, 3))}
    layers = jinit.describe(params, X, forward=forward)
    assert layers["v"].role == "kernel"
    assert not spec_of(layers["g"]).magnitude.is_direct


def test_a_decoder_is_read_from_the_inputs_of_its_init():
    class Decoder(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x + nn.SelfAttention(2, decode=True, name="attention")(x)

    assert jinit.describe(Decoder(), X[None])["attention/out/kernel"].residual


def test_named_axes_need_no_binding():
    class Synchronized(nn.Module):
        @nn.compact
        def __call__(self, x):
            norm = nn.BatchNorm(False, axis_name=("hosts", "devices"), name="norm")
            return x + norm(nn.Dense(8)(x))

    assert jinit.describe(Synchronized(), X)["norm/scale"].residual


def test_a_head_is_found_inside_an_object_that_is_no_pytree():
    class Categorical:
        def __init__(self, logits):
            self.logits, self.itself = logits, self

    def forward(p, x):
        return Categorical(x @ p["policy"]), x @ p["value"]

    params = {"policy": jnp.ones((8, 3)), "value": jnp.ones((8, 1))}
    layers = jinit.describe(params, X, forward=forward)
    plan = jinit.plan(params, jinit.recipes.ppo(), layers=layers)
    assert plan["policy"][0].action == jinit.orthogonal(0.01)


def test_experts_stacked_along_their_inputs_are_not_read():
    def forward(w, x):
        return x[None].repeat(4, 0) @ w[0].reshape(4, 8, 3)

    assert jinit.describe([jnp.ones((32, 3))], X, forward=forward)["0"].guessed
