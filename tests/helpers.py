"""Models and checks that several test files use."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from scipy import stats

from jinit._model.tree import Tree


def by_path(tree):
    return {
        path: np.asarray(leaf.value)
        for leaf in Tree(tree).parameters
        for path in leaf.paths
    }


def assert_drawn_from(values, distribution):
    values = np.asarray(values, float).ravel()
    low, high = distribution.support()
    assert low - 1e-6 * abs(low) <= values.min()
    assert values.max() <= high + 1e-6 * abs(high)
    error = distribution.std() / np.sqrt(values.size)
    assert values.mean() == pytest.approx(distribution.mean(), abs=4.5 * error)
    assert values.std() == pytest.approx(distribution.std(), abs=6 * error)
    assert stats.kstest(values, distribution.cdf).pvalue > 1e-4


def symmetric(bound):
    return stats.uniform(-bound, 2 * bound)


def assert_orthonormal(matrix, atol=1e-5):
    matrix = np.asarray(matrix).astype(complex)
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 1, atol=atol)


def assert_same_tree(ours, theirs, rtol=2e-6):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        if not isinstance(b, jax.Array):
            assert np.all(a == b)
            continue
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if jnp.issubdtype(a.dtype, jnp.inexact):
            assert a.weak_type == b.weak_type
            a, b = np.asarray(a).astype(complex), np.asarray(b).astype(complex)
            np.testing.assert_allclose(
                a, b, rtol=0, atol=rtol * np.abs(b).max(initial=0)
            )
        else:
            assert (a == b).all()


@contextlib.contextmanager
def compilations():
    """Counts what XLA compiles, as JAX itself reports it."""
    seen = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def scanned(module, length, axis=0, **options):
    return nn.scan(
        module,
        variable_axes={"params": axis},
        split_rngs={"params": True},
        length=length,
        **options,
    )


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x += nn.MultiHeadAttention(4, name="attn")(nn.LayerNorm(name="norm1")(x))
        hidden = nn.Dense(2 * x.shape[-1], name="up")(nn.LayerNorm(name="norm2")(x))
        return x + nn.Dense(x.shape[-1], name="down")(nn.gelu(hidden)), None


class Transformer(nn.Module):
    depth: int = 3
    width: int = 64
    scan: bool = False

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(100, self.width, name="embed")(tokens)
        if self.scan:
            x, _ = scanned(Block, self.depth)(name="blocks")(x)
        else:
            for index in range(self.depth):
                x, _ = Block(name=f"blocks_{index}")(x)
        return nn.Dense(100, name="head")(nn.LayerNorm(name="norm")(x))


class NnxBlock(nnx.Module):
    def __init__(self, width, rngs):
        self.norm1 = nnx.LayerNorm(width, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.norm2 = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 2 * width, rngs=rngs)
        self.down = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, x):
        x += self.attn(self.norm1(x))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class NnxTransformer(nnx.Module):
    def __init__(self, key, depth=3, width=64, scan=False):
        rngs = nnx.Rngs(key)
        self.scan = scan
        self.embed = nnx.Embed(100, width, rngs=rngs)
        if scan:
            keys = jax.random.split(rngs.params(), depth)
            self.blocks = nnx.vmap(lambda key: NnxBlock(width, nnx.Rngs(key)))(keys)
        else:
            self.blocks = nnx.List([NnxBlock(width, rngs) for _ in range(depth)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, 100, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        if self.scan:
            step = nnx.scan(
                lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
            )
            x = step(x, self.blocks)
        else:
            for block in self.blocks:
                x = block(x)
        return self.head(self.norm(x))


class Tied(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.embed = nnx.Embed(16, 16, rngs=rngs)
        self.bn = nnx.BatchNorm(16, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(16, 16, rngs=rngs)
        self.head.kernel = self.embed.embedding


class Mlp(nn.Module):
    depth: int = 2
    width: int = 16
    kernel_init: object = nn.linear.default_kernel_init
    activation: object = nn.relu

    @nn.compact
    def __call__(self, x):
        for _ in range(self.depth):
            x = self.activation(nn.Dense(self.width, kernel_init=self.kernel_init)(x))
        return nn.Dense(10, kernel_init=self.kernel_init, name="head")(x)


TOKENS = np.arange(16).reshape(2, 8)
