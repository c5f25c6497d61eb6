"""GPT-2 124M, ResNet-50 and Llama 70B in Flax Linen."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


class Gpt2Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += nn.MultiHeadAttention(12, name="attn")(nn.LayerNorm()(x), mask=mask)
        hidden = nn.gelu(nn.Dense(3072, name="up")(nn.LayerNorm()(x)))
        return x + nn.Dense(768, name="down")(hidden)


class Gpt2(nn.Module):
    depth: int = 12

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(50257, 768, name="wte")
        x = embed(tokens) + nn.Embed(1024, 768, name="wpe")(jnp.arange(tokens.shape[1]))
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
