"""A ViT and a DiT for images of 8 by 8, with the starts of their authors' code.

ViT is from Dosovitskiy et al. (2021), and DiT from Peebles and Xie (2023).
"""

import functools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

WIDTH = 32
HEADS = 2
PATCH = 2
GRID = 8 // PATCH

XAVIER = nn.initializers.xavier_uniform()
SMALL = nn.initializers.normal(0.02)
ZEROS = nn.initializers.zeros


def attention(h):
    return nn.MultiHeadDotProductAttention(HEADS, kernel_init=XAVIER)(h)


def feed_forward(h, bias_init):
    dense = functools.partial(nn.Dense, kernel_init=XAVIER, bias_init=bias_init)
    hidden = nn.gelu(dense(4 * WIDTH)(h))
    return dense(WIDTH)(hidden)


class ViT(nn.Module):
    """The class token and the head start at zero."""

    classes: int
    depth: int

    @nn.compact
    def __call__(self, images):
        h = nn.Conv(WIDTH, (PATCH, PATCH), strides=PATCH, padding="VALID")(images)
        h = h.reshape(len(images), -1, WIDTH)
        class_token = self.param("class_token", ZEROS, (1, 1, WIDTH))
        h = jnp.concatenate([jnp.tile(class_token, (len(images), 1, 1)), h], axis=1)
        h += self.param("positions", SMALL, (1, *h.shape[1:]))
        for _ in range(self.depth):
            h += attention(nn.LayerNorm()(h))
            h += feed_forward(nn.LayerNorm()(h), nn.initializers.normal(1e-6))
        return nn.Dense(self.classes, kernel_init=ZEROS)(nn.LayerNorm()(h)[:, 0])


def sinusoids(positions, width):
    frequencies = 10_000 ** -np.linspace(0, 1, width // 2, endpoint=False)
    angles = positions[:, None] * frequencies
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)


def modulations(condition, count):
    """`count` vectors for each image, from a layer that starts at zero."""
    vectors = nn.Dense(count * WIDTH, kernel_init=ZEROS)(nn.silu(condition))
    return jnp.split(vectors[:, None], count, axis=-1)


def modulated_norm(h, shift, scale):
    return nn.LayerNorm(use_bias=False, use_scale=False)(h) * (1 + scale) + shift


class DiT(nn.Module):
    """Predicts an image's noise. Its modulations and its last layer start at zero."""

    classes: int
    depth: int

    @nn.compact
    def __call__(self, images, steps, labels):
        patches = images.reshape(-1, GRID, PATCH, GRID, PATCH).swapaxes(2, 3)
        patches = patches.reshape(-1, GRID * GRID, PATCH * PATCH)
        rows, columns = np.divmod(np.arange(GRID * GRID), GRID)
        positions = [sinusoids(rows, WIDTH // 2), sinusoids(columns, WIDTH // 2)]
        h = nn.Dense(WIDTH, kernel_init=XAVIER)(patches) + jnp.hstack(positions)

        condition = nn.Dense(WIDTH, kernel_init=SMALL)(sinusoids(steps, 64))
        condition = nn.Dense(WIDTH, kernel_init=SMALL)(nn.silu(condition))
        condition += nn.Embed(self.classes, WIDTH, embedding_init=SMALL)(labels)

        for _ in range(self.depth):
            vectors = modulations(condition, 6)
            shift, scale, gate = vectors[:3]
            h += gate * attention(modulated_norm(h, shift, scale))
            shift, scale, gate = vectors[3:]
            h += gate * feed_forward(modulated_norm(h, shift, scale), ZEROS)

        h = modulated_norm(h, *modulations(condition, 2))
        patches = nn.Dense(PATCH * PATCH, kernel_init=ZEROS)(h)
        patches = patches.reshape(-1, GRID, GRID, PATCH, PATCH).swapaxes(2, 3)
        return patches.reshape(images.shape)
