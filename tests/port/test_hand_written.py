"""Models whose two sides are built in different ways."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jinit
from tests.port.helpers import KEY, assert_ports, floats, tokens, torch, trained

pytestmark = pytest.mark.slow
zeros = nn.initializers.zeros


class InTorch(torch.nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


class InLinen(nn.Module):
    function: object

    @nn.compact
    def __call__(self, x):
        return self.function(self, x)


def linears(count, inputs, outputs, bias=True):
    return torch.nn.ModuleList(
        torch.nn.Linear(inputs, outputs, bias) for _ in range(count)
    )


def parameter(*shape):
    return torch.nn.Parameter(torch.zeros(shape))


def check(ours, reference, make=floats, shape=(2, 5, 8)):
    net = InLinen(ours)
    port = jinit.port(KEY, net, make(*shape), reference=trained(reference))
    assert_ports(port, reference, net.apply, make(*shape, seed=1))


def test_a_layer_for_each_head():
    def theirs(self, x):
        heads = []
        for key, query, value in zip(self.k, self.q, self.v, strict=True):
            k, q = key(x), query(x)
            heads.append((q @ k.mT / 2).softmax(-1) @ value(x))
        return self.out(torch.cat(heads, -1))

    layers = {name: linears(2, 8, 4) for name in "kqv"}
    reference = InTorch(theirs, out=torch.nn.Linear(8, 8), **layers)
    check(lambda _, x: nn.MultiHeadDotProductAttention(2)(x), reference)


def test_grouped_queries_in_one_kernel_and_complex_rotary_pairs():
    angles = np.float32(np.arange(5)[:, None, None] * [1, 0.3])

    def theirs(self, x):
        def rotated(heads):
            pairs = torch.view_as_complex(heads.unflatten(-1, (-1, 2, 2)))
            turns = torch.polar(torch.ones(5, 1, 2), torch.tensor(angles))
            return torch.view_as_real(pairs * turns).flatten(-2).transpose(1, 2)

        q, k, v = self.fused(x).split([8, 4, 4], -1)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            rotated(q), rotated(k), v[:, None], enable_gqa=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))

    def ours(_, x):
        def rotated(heads):
            a, b = jnp.split(heads, 2, -1)
            cos, sin = np.cos(angles), np.sin(angles)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

        v, k = jnp.unstack(nn.DenseGeneral((2, 1, 4))(x), axis=2)
        q = nn.DenseGeneral((2, 4))(x)
        mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v)
        return nn.DenseGeneral(8, (-2, -1))(mixed)

    layers = {"fused": torch.nn.Linear(8, 16), "out": torch.nn.Linear(8, 8)}
    check(ours, InTorch(theirs, **layers))


def test_learned_queries_and_bare_parameters():
    def theirs(self, x):
        queries = self.queries.expand(len(x), -1, -1)
        return self.gain * self.attention(queries, x, x)[0] @ self.projection

    def ours(self, x):
        queries = jnp.tile(self.param("latents", zeros, (3, 8)), (len(x), 1, 1))
        pooled = nn.MultiHeadDotProductAttention(2)(queries, x)
        pooled += pooled * self.param("gain", zeros, (8,))
        return jnp.einsum("btd,ed->bte", pooled, self.param("out", zeros, (8, 8)))

    reference = InTorch(
        theirs,
        queries=parameter(1, 3, 8),
        attention=torch.nn.MultiheadAttention(8, 2, batch_first=True),
        gain=parameter(8),
        projection=parameter(8, 8),
    )
    check(ours, reference)


def test_two_norms_of_one_input_and_a_layer_that_runs_twice():
    def theirs(self, x):
        for _ in range(2):
            x = self.dense[0](self.first(x)).tanh() + self.dense[1](self.second(x))
        return x

    def ours(_, x):
        norms, dense = [nn.LayerNorm(1e-5) for _ in "ab"], [nn.Dense(8) for _ in "ab"]
        for _ in range(2):
            x = dense[0](norms[0](x)) + jnp.tanh(dense[1](norms[1](x)))
        return x

    norms = {name: torch.nn.LayerNorm(8) for name in ("first", "second")}
    check(ours, InTorch(theirs, dense=linears(2, 8, 8), **norms))


def embedding_reference():
    def theirs(self, tokens):
        return self.head(8**0.5 * self.table(tokens) + self.places[: tokens.shape[1]])

    layers = {"table": torch.nn.Embedding(20, 8), "head": torch.nn.Linear(8, 3)}
    return InTorch(theirs, places=parameter(20, 8), **layers)


def embedded(self, tokens):
    places = nn.Embed(20, 8)(jnp.arange(tokens.shape[1]))
    return nn.Dense(3)(places + 8**0.5 * nn.Dense(8, False)(nn.one_hot(tokens, 20)))


def test_a_table_as_a_product_with_one_hot_rows():
    check(embedded, embedding_reference(), tokens, (2, 5))


def test_a_missing_scale_on_the_embedding():
    def ours(self, tokens):
        x = nn.Embed(20, 8)(tokens) + self.param("places", zeros, (20, 8))[:5]
        return nn.Dense(3)(x)

    with pytest.raises(ValueError, match=r"by 1, and the reference by 2\.828"):
        check(ours, embedding_reference(), tokens, (2, 5))


def test_a_model_in_bfloat16():
    reference = trained(torch.nn.Sequential(*linears(2, 8, 8)))
    net = nn.Sequential([nn.Dense(8, dtype=jnp.bfloat16) for _ in "ab"])
    with pytest.raises(ValueError, match="16 bits"):
        jinit.port(KEY, net, floats(4, 8), reference=reference)
    port = jinit.port(KEY, net, floats(4, 8), reference=reference, tolerance=0.05)
    kernel = port.tree["params"]["layers_1"]["kernel"]
    np.testing.assert_array_equal(kernel, reference[1].weight.detach().T)
