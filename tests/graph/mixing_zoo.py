"""More models for the zoo: sparse experts, other mixers, and weights in disguise."""

import jax
import jax.numpy as jnp
from jax import lax

from tests.graph.zoo import VECTORS, D, E, F, dense, kernel, layer_norm, model

UP = {"projection": "up", "depth": 0}
DOWN = {"projection": "down", "residual": True, "depth": 0}
NEITHER = {"projection": None, "residual": False}


def experts(p, count=E):
    up = kernel(p, "up", (count, D, F), (D, F), **UP)
    down = kernel(p, "down", (count, F, D), (F, D), **DOWN)
    return kernel(p, "router", (D, count), (D, count), **NEITHER), up, down


@model(VECTORS[0])
def more_gathered_experts_than_units(p, x):
    router, up, down = experts(p, F + 1)
    shares, chosen = lax.top_k(jax.nn.softmax(x @ router), 2)
    y = jax.nn.gelu(jnp.einsum("td,tkdf->tkf", x, up[chosen]))
    y = jnp.einsum("tkf,tkfd->tkd", y, down[chosen])
    return x + jnp.einsum("tkd,tk->td", y, shares)


@model(VECTORS[0])
def experts_with_a_capacity(p, x):
    router, up, down = experts(p)
    shares = jax.nn.softmax(x @ router)
    chosen = jax.nn.one_hot(shares.argmax(-1), E)
    dispatch = chosen[..., None] * jax.nn.one_hot(jnp.cumsum(chosen, 0).astype(int), 4)
    y = jax.nn.relu(jnp.einsum("tec,td->ecd", dispatch, x) @ up) @ down
    return x + jnp.einsum("tec,ecd->td", dispatch * shares[..., None], y)


@model(VECTORS[0])
def sorted_experts(p, x):
    router, up, down = experts(p)
    chosen = (x @ router).argmax(-1)
    order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=E)
    y = lax.ragged_dot(jax.nn.gelu(lax.ragged_dot(x[order], up, sizes)), down, sizes)
    return x + y[jnp.argsort(order)]


@model(VECTORS[0])
def linear_attention(p, x):
    q, k, v = (dense(p, name, x, D, **NEITHER) for name in "qkv")
    y = jax.nn.elu(q) @ (jax.nn.elu(k).T @ v)
    return x + dense(p, "o", y, D, projection=None, residual=True)


@model(VECTORS[0])
def rwkv(p, x):
    y = layer_norm(p, "norm", x)
    mix = p("mix", (D,), role="other", offset=0)
    y = y * mix + jnp.roll(y, 1, 0) * (1 - mix)
    k, v = (y @ kernel(p, name, (D, D), (D, D), **NEITHER) for name in "kv")
    first, decay = p("first", (D,), role="other"), p("decay", (D,), role="other")

    def step(state, inputs):
        (total, weight), (k, v) = state, inputs
        now, kept = jnp.exp(first + k), jnp.exp(-jnp.exp(decay))
        state = kept * total + jnp.exp(k) * v, kept * weight + jnp.exp(k)
        return state, (total + now * v) / (weight + now)

    _, y = lax.scan(step, (jnp.zeros(D), jnp.zeros(D)), (k, v))
    return x + dense(p, "o", y, D, projection=None, residual=True)


@model(VECTORS[0])
def products_and_sums(p, x):
    def linear(name, x, width, **truth):
        w = kernel(p, name, (width, x.shape[-1]), (x.shape[-1], width), **truth)
        return (w * x[:, None]).sum(-1) + p(f"{name}_b", (width,), role="bias")

    q, k, v = (linear(n, x, F, projection=n) for n in ("query", "key", "value"))
    weights = jax.nn.softmax((q[:, None] * k).sum(-1))
    y = (weights[..., None] * v).sum(1)
    x += linear("out", y, D, projection="output", residual=True)
    return (x[0, :, None] * kernel(p, "head", (D, 3), (D, 3), head=True)).mean(0)


@model(VECTORS[0])
def experts_behind_a_switch(p, x):
    router, up, down = experts(p)
    cases = [lambda x, n=n: jax.nn.relu(x @ up[n]) @ down[n] for n in range(E)]
    chosen = (x @ router).argmax(-1)
    return x + jax.vmap(lambda n, x: lax.switch(n, cases, x))(chosen, x)


@model(VECTORS[0])
def joined_when_it_runs(p, x):
    names = ("query", "key", "value")
    w = jnp.hstack([kernel(p, n, (D, F), (D, F), projection=n) for n in names])
    b = jnp.hstack([p(f"{n}_b", (F,), role="bias", projection=n) for n in names])
    q, k, v = jnp.split(x @ w + b, 3, -1)
    return x + dense(p, "o", jax.nn.softmax(q @ k.T) @ v, D, projection="output")


@model(VECTORS[0], jax.random.PRNGKey(0))
def noisy(p, x, key):
    def noise(size):
        normal = jax.random.normal(key, (size,))
        return jnp.sign(normal) * jnp.sqrt(abs(normal))

    spread = p("w_sigma", (D, F), role="other") * jnp.outer(noise(D), noise(F))
    x = x @ (kernel(p, "w", (D, F), (D, F)) + spread)
    x += p("b", (F,), role="bias") + p("b_sigma", (F,), role="other") * noise(F)
    x = jax.nn.standardize(x) * jax.nn.softplus(p("raw_gain", (F,), role="other"))
    spread = jax.nn.softplus(p("rho", (F, 3), role="other"))
    mean = kernel(p, "head", (F, 3), (F, 3), head=True)
    return x @ (mean + spread * jax.random.normal(key, (F, 3)))
