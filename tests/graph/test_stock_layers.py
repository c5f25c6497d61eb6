"""With classes and names hidden, the computation says what the adapters say."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jinit
from jinit._model.describe import observe
from tests.helpers import NnxTransformer, Transformer
from tests.params.test_fans import LAYERS

KEY, TOKENS = jax.random.key(0), jnp.zeros((2, 5), int)
FIELDS = "role layer norm in_axis out_axis batch_axis groups fan_in fan_out".split()


def disagreements(model, *args, x, forward, fields=FIELDS):
    """The model's parameters are handed over as a bare list."""
    observed = observe(model, args, None, None)
    known, tree = observed.layers, observed.tree

    def of_list(arrays, x):
        given = dict(zip(tree.parameters, arrays, strict=True))
        values = [given.get(n, np.ones(n.shape, n.dtype)) for n in tree.leaves]
        return forward(tree.skeleton.fill(values), x)

    read = jinit.describe([leaf.value for leaf in tree.parameters], x, forward=of_list)
    return [
        (leaf.path, field, getattr(ours, field), getattr(known[leaf.path], field))
        for leaf, ours in zip(tree.parameters, read.values(), strict=True)
        for field in fields
        if getattr(ours, field) != getattr(known[leaf.path], field)
    ]


def in_linen(net, x, **options):
    def forward(variables, x):
        return net.apply(variables, x, mutable="batch_stats")[0]

    return disagreements(net, x, x=x, forward=forward, **options)


def call(model, x):
    return nnx.clone(model)(x) if isinstance(model, nnx.Module) else model(x)


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "local"])
def test_flax_kernels(name):
    shape, layer, build = LAYERS[name]
    x = jnp.ones(shape)
    assert not in_linen(layer, x)
    assert not disagreements(lambda key: build(nnx.Rngs(key)), x=x, forward=call)


@pytest.mark.parametrize(
    "norm",
    [
        nn.LayerNorm(),
        nn.LayerNorm(use_fast_variance=False, use_scale=False),
        nn.RMSNorm(),
        nn.GroupNorm(2),
        nn.InstanceNorm(),
        nn.BatchNorm(True),
        nn.BatchNorm(False),
    ],
    ids=lambda norm: type(norm).__name__,
)
def test_flax_norms(norm):
    assert not in_linen(nn.Sequential([nn.Conv(6, (3,)), norm]), jnp.ones((2, 5, 4)))


@pytest.mark.parametrize("scan", [False, True])
def test_flax_transformers(scan):
    assert not in_linen(Transformer(2, 8, scan), TOKENS)
    assert not disagreements(NnxTransformer, 2, 8, scan, x=TOKENS, forward=call)


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.SimpleCell])
def test_flax_cells(cell):
    fields = ["role", "in_axis", "out_axis", "fan_in", "fan_out"]
    assert not in_linen(nn.RNN(cell(6)), jnp.ones((2, 5, 4)), fields=fields)


EQUINOX = {
    "linear": ((4,), lambda key: eqx.nn.MLP(4, 3, 6, 2, key=key)),
    "conv": ((4, 8, 8), lambda key: eqx.nn.Conv2d(4, 6, 3, groups=2, key=key)),
    "transposed": ((4, 8), lambda key: eqx.nn.ConvTranspose1d(4, 6, 4, 2, key=key)),
    "layer_norm": ((4,), lambda key: eqx.nn.LayerNorm(4)),
    "rms_norm": ((4,), lambda key: eqx.nn.RMSNorm(4)),
    "group_norm": ((4, 3), lambda key: eqx.nn.GroupNorm(2, 4)),
}


@pytest.mark.parametrize("name", EQUINOX)
def test_equinox(name):
    shape, build = EQUINOX[name]
    assert not disagreements(build, x=jnp.ones(shape), forward=call)
    batch = jnp.ones((2, *shape))
    assert not disagreements(build, x=batch, forward=lambda m, x: jax.vmap(m)(x))


def test_equinox_attention():
    def build(key):
        attention = eqx.nn.MultiheadAttention(2, 8, use_query_bias=True, key=key)
        return eqx.nn.Embedding(9, 8, key=key), attention

    def forward(model, tokens):
        x = jax.vmap(model[0])(tokens)
        return model[1](x, x, x)

    fields = [*FIELDS, "projection"]
    assert not disagreements(build, x=TOKENS[0], forward=forward, fields=fields)


@pytest.mark.parametrize("is_training", [False, True])
def test_haiku(is_training):
    def function(tokens):
        x = hk.Conv1D(8, 3, feature_group_count=2)(hk.Embed(9, 4)(tokens))
        x = hk.GroupNorm(2)(hk.DepthwiseConv1D(2, 3)(hk.LayerNorm(-1, True, True)(x)))
        norm = hk.BatchNorm(True, True, 0.9)
        x = norm(hk.Conv1DTranspose(6, 4, 2)(x), is_training or hk.running_init())
        init = hk.initializers.RandomNormal()
        x = hk.MultiHeadAttention(2, 3, w_init=init)(x, x, hk.RMSNorm(-1)(x))
        return hk.layer_stack(3)(lambda x: hk.Linear(6)(jnp.tanh(x)))(x)

    net = hk.transform_with_state(function)
    assert not disagreements(
        net, TOKENS, x=TOKENS, forward=lambda tree, x: net.apply(*tree, KEY, x)[0]
    )
