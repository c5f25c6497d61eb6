"""Inits that are awkward to take apart, from a seed. Tests compare them with `jit`.

Each piece takes a key, a width, a count and an earlier piece's matrix, and gives a
list of arrays whose first is a matrix of that width.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.random import fold_in, normal, split, uniform

PIECES: dict[str, Callable[..., list[Any]]] = {}


def piece(function: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    PIECES[function.__name__] = function
    return function


@piece
def sliced_factorization(key, width, count, earlier):
    whole = jax.nn.initializers.orthogonal()(key, (width, width))
    rows = max(width // count, 1)
    parts = [whole[start : start + rows] for start in range(0, width, rows)]
    return [earlier, *parts]


@piece
def split_draw(key, width, count, earlier):
    return jnp.split(0.02 * normal(key, (count * width, width)), count)


@piece
def shared_key(key, width, count, earlier):
    return [(n + 1) * normal(key, (width, width + n)) for n in range(count)]


@piece
def shared_scale(key, width, count, earlier):
    scale = 1 / jnp.linalg.norm(earlier + 1)
    return [scale * uniform(subkey, (width, width)) for subkey in split(key, count)]


@piece
def one_array_twice(key, width, count, earlier):
    tied = earlier + normal(key, (width, width))
    return [tied, tied, tied.T, tied[::2, 1:]]


@piece
def long_fori_loop(key, width, count, earlier):
    def step(index, carry):
        value, total = carry
        return 0.9 * value + jnp.sin(earlier + index), total + value

    start = (normal(key, (width, width)), jnp.zeros((width, width)))
    return list(lax.fori_loop(0, 16 * count, step, start))


@piece
def while_loop(key, width, count, earlier):
    def halve(carry):
        return carry[0] / 2, carry[1] + 1

    start = (earlier + 2.0**count * uniform(key, (width, width), minval=1, maxval=2), 0)
    return list(lax.while_loop(lambda carry: abs(carry[0]).max() > 1, halve, start))


@piece
def python_loop(key, width, count, earlier):
    value = earlier
    for index in range(4 * count):
        value = 0.1 * normal(fold_in(key, index), (width, width)) + 0.9 * value
    return [value]


@piece
def every_step_kept(key, width, count, earlier):
    values = [normal(key, (width, width))]
    for _ in range(count):
        values.append(jnp.tanh(values[-1] @ values[0] / width + earlier))
    return values


@piece
def scanned_layers(key, width, count, earlier):
    def layer(carry, depth):
        key, subkey = split(carry[0])
        kernel = normal(subkey, (width, width)) / depth
        product = kernel @ earlier / width
        return (key, carry[1] + product), (product[0], product[:, 0], kernel[0])

    depths = jnp.arange(1.0, count + 1)
    start = (key, jnp.zeros((width, width)))
    (key, total), stacked = lax.scan(layer, start, depths, reverse=count % 2 == 1)
    return [total, *stacked, uniform(key, (width,))]


@piece
def nested_loops(key, width, count, earlier):
    def layer(key):
        def step(_, pair):
            return jnp.cos(pair[0]) + pair[1] / 4, pair[0] / 2

        return lax.fori_loop(0, count, step, (normal(key, (width,)), earlier[0]))

    return list(lax.map(layer, split(key, width)))


@piece
def cond(key, width, count, earlier):
    def either(draw):
        return lambda key: (draw(key, (width, width)) + earlier, draw(key, (width,)))

    coin = jax.random.bernoulli(fold_in(key, 0))
    return list(lax.cond(coin, either(normal), either(uniform), key))


@piece
def vmap(key, width, count, earlier):
    def member(key):
        kernel = jax.random.truncated_normal(key, -2, 2, (width, width))
        return kernel, kernel.std(0), jnp.zeros(width)

    kernels, *rest = jax.vmap(member)(split(key, count))
    return [kernels.mean(0), kernels, *rest]


@piece
def shuffled_keys(key, width, count, earlier):
    keys = split(key, count)[jax.random.permutation(key, count)]
    return [*(normal(subkey, (width, width)) for subkey in keys), keys]


@piece
def local_64_bits(key, width, count, earlier):
    drawn = uniform(key, (width, width))
    with jax.enable_x64(True):
        large = jnp.full((2,), 2**40, jnp.int64)
        fine = jnp.sin(drawn.astype(jnp.float64) / 4 + 1e8)
        return [fine.astype(jnp.float32), large, large + jnp.arange(2), fine[0]]


def odd_init(
    seed: int, width: int, count: int, names: Sequence[str] = ()
) -> Callable[[jax.Array], dict[str, list[Any]]]:
    """The named pieces or three at random, each building on the one before."""
    chance = random.Random(seed)
    chosen = names or chance.sample(sorted(PIECES), 3)
    counts = [chance.randint(count - count // 4, count) for _ in chosen]

    def init(key: jax.Array) -> dict[str, list[Any]]:
        tree, earlier = {}, jnp.full((width, width), 0.5, jnp.float32)
        for number, name in enumerate(chosen):
            subkey = fold_in(key, number)
            tree[name] = PIECES[name](subkey, width, counts[number], earlier)
            earlier = jnp.tanh(tree[name][0])
        return tree

    return init
