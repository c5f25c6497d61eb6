"""Small networks as plain functions, and a way to tell what recycling must change."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jinit
from tests.helpers import by_path

RNG = np.random.default_rng(0)
VECTORS = RNG.standard_normal((8, 3), np.float32)
IMAGES = RNG.standard_normal((4, 4, 4, 2), np.float32)


def random_params(**shapes):
    """A kernel and a bias for each name. The bias has the size of the last axis."""
    rng = np.random.default_rng(1)
    return {
        name: {
            "w": rng.standard_normal(shape, np.float32) / 2,
            "b": rng.uniform(1, 2, shape[-1]).astype(np.float32),
        }
        for name, shape in shapes.items()
    }


def dense(layer, x):
    return x @ layer["w"] + layer["b"]


def conv(layer, x, groups=1):
    numbers = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(
        x, layer["w"], (1, 1), "SAME", None, None, numbers, groups
    )
    return y + layer["b"]


def recycled(tree, masks, *inputs, **options):
    """`tree` after `recycle`, with the wiring read from a forward pass."""
    rules = jinit.recipes.recycle(masks, jinit.constant(0.1))
    return jinit.reinit(jax.random.key(5), tree, rules, inputs=inputs, **options)


def shaken(tree):
    """A model whose biases and norms are not at their start, as after training."""
    rules = [
        jinit.Rule(jinit.where(role=role), jinit.uniform(low=1, high=2), optional=True)
        for role in ("bias", "scale")
    ]
    return jinit.reinit(jax.random.key(3), tree, rules)


def changed(old, new):
    """By path, where two models' parameters differ. Equal leaves are left out."""
    old, new = by_path(old), by_path(new)
    masks = {path: old[path] != new[path] for path in old}
    return {path: mask for path, mask in masks.items() if mask.any()}


def pool(x):
    window = (1, 2, 2, 1)
    return lax.reduce_window(x, -jnp.inf, lax.max, window, window, "VALID")
