"""BERT, ViT, T5 and Whisper as a JAX user would write them, with their own names."""

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def gelu(x):
    return jax.nn.gelu(x, approximate=False)


@hk.without_apply_rng
@hk.transform
def bert(tokens):
    """MiniLM in Haiku, with automatic names and without the pooler."""

    def norm(x):
        return hk.LayerNorm(-1, True, True, eps=1e-12)(x)

    positions = hk.get_parameter("positions", (512, 384), init=jnp.zeros)
    x = hk.Embed(30522, 384)(tokens) + positions[: tokens.shape[1]]
    x = norm(x + hk.Embed(2, 384)(jnp.zeros_like(tokens)))
    for _ in range(6):
        attention = hk.MultiHeadAttention(12, 32, w_init=hk.initializers.RandomNormal())
        x = norm(x + attention(x, x, x))
        x = norm(x + hk.nets.MLP([1536, 384], activation=gelu)(x))
    return x


class VitBlock(nnx.Module):
    def __init__(self, rngs):
        self.norms = nnx.List(
            nnx.LayerNorm(768, epsilon=1e-12, rngs=rngs) for _ in "ab"
        )
        self.qkv = nnx.LinearGeneral(768, (12, 3, 64), rngs=rngs)
        self.merge = nnx.LinearGeneral((12, 64), 768, axis=(-2, -1), rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.Linear(768, 3072, rngs=rngs), gelu, nnx.Linear(3072, 768, rngs=rngs)
        )

    def __call__(self, x):
        q, k, v = jnp.unstack(self.qkv(self.norms[0](x)), axis=-2)
        x += self.merge(jax.nn.dot_product_attention(q, k, v))
        return x + self.mlp(self.norms[1](x))


class Vit(nnx.Module):
    """ViT-B/16 in NNX: scanned, with a dense layer on patches, and q, k, v fused."""

    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.patches = nnx.Linear(16 * 16 * 3, 768, rngs=rngs)
        self.summary = nnx.Param(jnp.zeros(768))
        self.positions = nnx.Param(jnp.zeros((197, 768)))
        self.blocks = nnx.vmap(lambda k: VitBlock(nnx.Rngs(k)))(
            jax.random.split(key, 12)
        )
        self.norm = nnx.LayerNorm(768, epsilon=1e-12, rngs=rngs)
        self.classify = nnx.Linear(768, 1000, rngs=rngs)

    def __call__(self, images):
        tiles = images.reshape(-1, 14, 16, 14, 16, 3).swapaxes(2, 3)
        x = self.patches(tiles.reshape(len(images), 196, -1))
        summary = jnp.broadcast_to(self.summary[...], (len(x), 1, 768))
        x = jnp.concatenate([summary, x], 1) + self.positions[...]
        x = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)
        return self.classify(self.norm(x[:, 0]))


def t5_init(key):
    """T5-small as plain functions, with each half's layers in one stack."""

    def attention():
        return {name: jnp.zeros((6, 512, 8, 64)) for name in ("q", "k", "v", "o")}

    def half(attentions):
        layers = {name: attention() for name in attentions}
        layers["norms"] = jnp.ones((6, len(attentions) + 1, 512))
        layers |= {"up": jnp.zeros((6, 512, 2048)), "down": jnp.zeros((6, 2048, 512))}
        return {"layers": layers, "bias": jnp.zeros((8, 32)), "norm": jnp.ones(512)}

    halves = {"encoder": half(["self"]), "decoder": half(["self", "cross"])}
    return {"table": jnp.zeros((32128, 512)), **halves}


def t5_buckets(length, is_causal):
    ahead = np.arange(length) - np.arange(length)[:, None]
    count = 32 if is_causal else 16
    distance, exact = np.maximum(-ahead, 0) if is_causal else abs(ahead), count // 2
    far = exact + np.log(np.maximum(distance, 1) / exact) / np.log(128 / exact) * exact
    buckets = np.where(
        distance < exact, distance, np.minimum(far.astype(int), count - 1)
    )
    return buckets if is_causal else buckets + 16 * (ahead > 0)


def t5_apply(params, source, target):
    def norm(x, scale):
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * scale

    def attend(w, x, memory, bias=0):
        q = jnp.einsum("btd,dhk->bhtk", x, w["q"])
        k, v = (jnp.einsum("bsd,dhk->bhsk", memory, w[name]) for name in "kv")
        mixed = jax.nn.softmax(q @ k.mT + bias) @ v
        return jnp.einsum("bhtk,dhk->btd", mixed, w["o"])

    def run(half, tokens, memory=None):
        length, is_decoder = tokens.shape[1], memory is not None
        bias = half["bias"][:, t5_buckets(length, is_decoder)]
        if is_decoder:
            bias = jnp.where(np.tri(length, dtype=bool), bias, -jnp.inf)

        def step(x, layer):
            y = norm(x, layer["norms"][0])
            x += attend(layer["self"], y, y, bias)
            if is_decoder:
                x += attend(layer["cross"], norm(x, layer["norms"][1]), memory)
            y = norm(x, layer["norms"][-1])
            return x + jax.nn.relu(y @ layer["up"]) @ layer["down"], None

        x, _ = jax.lax.scan(step, params["table"][tokens], half["layers"])
        return norm(x, half["norm"])

    hidden = run(params["decoder"], target, run(params["encoder"], source))
    return hidden @ params["table"].T / 512**0.5


class WhisperAttention(nn.Module):
    @nn.compact
    def __call__(self, x, memory=None, is_causal=False):
        y = nn.LayerNorm(1e-5)(x)
        memory = y if memory is None else memory
        v = nn.DenseGeneral((6, 64))(memory)
        k = nn.DenseGeneral((6, 64), use_bias=False)(memory)
        q = nn.DenseGeneral((6, 64))(y)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=is_causal)
        return x + nn.DenseGeneral(384, (-2, -1))(mixed)


class Whisper(nn.Module):
    """Whisper tiny in Linen, with automatic names."""

    @nn.compact
    def __call__(self, spectrogram, tokens):
        def mlp(x):
            hidden = gelu(nn.Dense(1536)(nn.LayerNorm(1e-5)(x)))
            return x + nn.Dense(384)(hidden)

        sound = gelu(nn.Conv(384, 3)(spectrogram))
        sound = gelu(nn.Conv(384, 3, 2, padding=1)(sound))
        sound += self.param("times", nn.initializers.zeros, (1500, 384))
        for _ in range(4):
            sound = mlp(WhisperAttention()(sound))
        sound = nn.LayerNorm(1e-5)(sound)

        embed = nn.Embed(51865, 384)
        x = embed(tokens) + nn.Embed(448, 384)(jnp.arange(tokens.shape[1]))
        for _ in range(4):
            x = WhisperAttention()(x, is_causal=True)
            x = mlp(WhisperAttention()(x, sound))
        return embed.attend(nn.LayerNorm(1e-5)(x))
