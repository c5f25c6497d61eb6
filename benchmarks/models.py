"""GPT-2 124M, ResNet-50, IMPALA's ResNet and Llama 70B in Flax Linen."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


class Gpt2Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        width = x.shape[-1]
        attention = nn.MultiHeadAttention(width // 64, name="attn")
        x += attention(nn.LayerNorm()(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * width, name="up")(nn.LayerNorm()(x)))
        return x + nn.Dense(width, name="down")(hidden)


class Gpt2(nn.Module):
    depth: int = 12
    width: int = 768
    vocabulary: int = 50257

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(self.vocabulary, self.width, name="wte")
        positions = nn.Embed(1024, self.width, name="wpe")
        x = embed(tokens) + positions(jnp.arange(tokens.shape[1]))
        mask = nn.make_causal_mask(tokens)
        for index in range(self.depth):
            x = Gpt2Block(name=f"h_{index}")(x, mask)
        return embed.attend(nn.LayerNorm()(x))


conv = functools.partial(nn.Conv, use_bias=False)
norm = functools.partial(nn.BatchNorm, use_running_average=False)


class Bottleneck(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = nn.relu(norm()(conv(self.width, (1, 1))(x)))
        y = nn.relu(norm()(conv(self.width, (3, 3), self.stride)(y)))
        y = norm(name="last_norm")(conv(4 * self.width, (1, 1))(y))
        if x.shape != y.shape:
            x = norm()(conv(4 * self.width, (1, 1), self.stride)(x))
        return nn.relu(x + y)


class ResNet50(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.relu(norm()(conv(64, (7, 7), 2)(images)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                x = Bottleneck(64 * 2**stage, 2 if stage and not block else 1)(x)
        return nn.Dense(1000)(x.mean((1, 2)))


class Impala(nn.Module):
    """The ResNet of Espeholt et al., 2018, with a policy and a value head."""

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        for width in (16, 32, 32):
            x = nn.max_pool(nn.Conv(width, (3, 3))(x), (3, 3), (2, 2), "SAME")
            for _ in range(2):
                hidden = nn.Conv(width, (3, 3))(nn.relu(x))
                x += nn.Conv(width, (3, 3))(nn.relu(hidden))
        x = nn.relu(nn.Dense(256)(nn.relu(x).reshape(len(x), -1)))
        return nn.Dense(15)(x), nn.Dense(1)(x)


def _projection(
    name: str, features: Any, axes: tuple[Any, ...], **options: Any
) -> nn.Module:
    init = nn.with_partitioning(nn.initializers.lecun_normal(), axes)
    return nn.DenseGeneral(
        features,
        use_bias=False,
        kernel_init=init,
        param_dtype=jnp.bfloat16,
        name=name,
        **options,
    )


class LlamaBlock(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        columns, rows = ("data", "model"), ("model", "data")
        y = nn.RMSNorm()(x)
        q, k, v = (
            _projection(name, heads * 128, columns)(y).reshape(*y.shape[:2], heads, 128)
            for name, heads in (("wq", 64), ("wk", 8), ("wv", 8))
        )
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += _projection("wo", 8192, rows)(mixed.reshape(x.shape))
        y = nn.RMSNorm()(x)
        gate, up = (_projection(name, 28672, columns)(y) for name in ("w1", "w3"))
        return x + _projection("w2", 8192, rows)(nn.silu(gate) * up), None


class Llama70B(nn.Module):
    """In bfloat16, partitioned over the mesh axes "data" and "model"."""

    scan: bool

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        init = nn.with_partitioning(nn.initializers.normal(1.0), ("model", "data"))
        x = nn.Embed(128256, 8192, embedding_init=init, param_dtype=jnp.bfloat16)(
            tokens
        )
        x = x.astype(jnp.float32)
        if self.scan:
            stack = nn.scan(
                LlamaBlock,
                variable_axes={"params": 0},
                split_rngs={"params": True},
                length=80,
                metadata_params={nn.PARTITION_NAME: None},
            )
            x, _ = stack(name="layers")(x)
        else:
            for index in range(80):
                x, _ = LlamaBlock(name=f"layers_{index}")(x)
        return _projection("output", 128256, ("data", "model"))(nn.RMSNorm()(x))
