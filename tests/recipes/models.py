"""Models of stock layers, with their attention written by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp

VOCABULARY, WIDTH, HEADS = 200, 48, 4
TOKENS = jax.random.randint(jax.random.key(3), (4, 9), 0, VOCABULARY)


class Block(nn.Module):
    is_fused: bool = False
    joins: str = "in turn"

    def attention(self, x):
        if self.is_fused:
            projected = jnp.split(nn.Dense(3 * WIDTH, name="qkv")(x), 3, -1)
        else:
            projected = [nn.Dense(WIDTH, name=name)(x) for name in "qkv"]
        q, k, v = (each.reshape(*x.shape[:2], HEADS, -1) for each in projected)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return nn.Dense(WIDTH, name="o")(mixed.reshape(x.shape))

    def mlp(self, x):
        return nn.Dense(WIDTH, name="down")(nn.gelu(nn.Dense(96, name="up")(x)))

    @nn.compact
    def __call__(self, x, _=None):
        y = nn.RMSNorm()(x)
        if self.joins == "in parallel":
            return x + self.attention(y) + self.mlp(y), None
        if self.joins == "as one sum":
            return x + (self.attention(y) + self.mlp(y)), None
        x += self.attention(y)
        return x + self.mlp(nn.RMSNorm()(x)), None


class Language(nn.Module):
    is_fused: bool = False
    joins: str = "in turn"
    stack: str = "looped"
    is_tied: bool = False
    before_head: float = 1.0
    after_head: float = 1.0

    @nn.compact
    def __call__(self, tokens):
        embed, options = (
            nn.Embed(VOCABULARY, WIDTH, name="embed"),
            (self.is_fused, self.joins),
        )
        x = embed(tokens)
        if self.stack == "scanned":
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(Block, length=3, **axes)(*options, name="blocks")(x, None)
        elif self.stack == "shared":
            block = Block(*options, name="blocks")
            x = block(block(block(x)[0])[0])[0]
        else:
            # The names give no number, and sort against the running order.
            for name in ("zebra", "mole", "ant"):
                x, _ = Block(*options, name=name)(x)
        x = nn.RMSNorm()(x) * self.before_head
        head = embed.attend if self.is_tied else nn.Dense(VOCABULARY, name="head")
        return head(x) * self.after_head
