"""More models for the zoo: other habits of writing the same layers."""

import jax
import jax.numpy as jnp
from jax import lax

from tests.graph.zoo import (
    IMAGES,
    TOKENS,
    VECTORS,
    B,
    D,
    E,
    F,
    H,
    S,
    T,
    V,
    attend,
    conv,
    dense,
    kernel,
    layer_norm,
    model,
    rms,
)


def heads(x):
    return x.reshape(B, -1, H, x.shape[-1] // H)


@model(TOKENS)
def nano_gpt(p, tokens):
    table = p("wte", (V, D), role="embedding", layer="embed", head=True)
    x = table[tokens] + p("wpe", (9, D), role="embedding", layer="token", fan_in=D)[:T]
    y = layer_norm(p, "ln", x)
    y = y @ p("c_attn", (D, 3 * D), parts=["query", "key", "value"], fan_out=D)
    mixed = []
    for q, k, v in zip(
        *(jnp.split(each, H, -1) for each in jnp.split(y, 3, -1)), strict=True
    ):
        scores = q @ k.swapaxes(1, 2) / jnp.sqrt(q.shape[-1]) + (1 - jnp.tri(T)) * -1e9
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        mixed.append(weights / weights.sum(-1, keepdims=True) @ v)
    y = dense(
        p, "c_proj", jnp.concatenate(mixed, -1), D, projection="output", residual=True
    )
    kept = jax.random.bernoulli(jax.random.key(0), 0.9, y.shape)
    x += jnp.where(kept, y / 0.9, 0)
    a, b = jnp.split(x @ p("fc", (D, 2 * F), parts=["up", "up"], fan_out=F), 2, -1)
    x += 0.5 * dense(p, "proj", jax.nn.silu(a) * b, D, projection="down", residual=True)
    return x[:, -1] @ table.T + p("logit_bias", (V,), role="bias", head=True)


@model(TOKENS)
def grouped_and_fused(p, tokens):
    table = p("table", (D, V), role="embedding", in_axis=(1,), fan_in=D)
    x = (jax.nn.one_hot(tokens, V) @ table.T).astype(jnp.bfloat16)
    w = p("qkv", (D, (H + 4) * S), parts=["query", "key", "value"], fan_in=D)
    y = (x @ w.astype(x.dtype)).reshape(B, T, H + 4, S)
    q, k, v = y[:, :, :H], y[:, :, H : H + 2], y[:, :, H + 2 :]
    q = rms(q) * p("q_norm", (S,), role="scale", residual=False, depth=0)
    k = rms(k) * p("k_norm", (S,), role="scale", residual=False, depth=0)
    y = attend(q, jnp.repeat(k, 2, 2), jnp.repeat(v, 2, 2))
    out = kernel(p, "out", (D, H, S), (H * S, D), projection="output", residual=True)
    return x + jnp.tensordot(y, out, ((2, 3), (1, 2)))


@model(VECTORS, VECTORS)
def cross_attention(p, x, memory):
    k = dense(p, "k", memory, D, projection="key", depth=0)
    v = dense(p, "v", memory, D, projection="value", depth=0)
    q = dense(p, "q", x, D, projection="query", depth=0)
    scores = jnp.einsum("bshd,bthd->bhts", heads(k), heads(q))
    offsets = jnp.arange(T)[:, None] - jnp.arange(T) + T
    scores += p("relative", (2 * T, H), role="embedding")[offsets].transpose(2, 0, 1)
    y = jnp.einsum("bshd,bhts->bthd", heads(v), jax.nn.softmax(scores)).reshape(x.shape)
    y = dense(p, "o", y, D, projection="output", residual=True)
    return x + jnp.tanh(p("gate", (), role="other")) * y


@model(VECTORS)
def perceiver(p, x):
    latents = p("latents", (3, D), role="embedding", layer="token")
    latents = jnp.broadcast_to(latents, (B, 3, D))
    q = dense(p, "q", layer_norm(p, "norm", latents), D, projection="query")
    k, v = jnp.split(x @ p("kv", (D, 2 * D), parts=["key", "value"]), 2, -1)
    y = attend(heads(q), heads(k), heads(v)).reshape(latents.shape)
    latents += dense(p, "o", y, D, projection="output", residual=True)
    return dense(p, "head", latents.mean(1), 2, head=True)


@model(VECTORS)
def attention_pooling(p, x):
    x = jax.nn.relu(dense(p, "stem", x, D))
    probe = p("probe", (1, 1, D), role="embedding", layer="token")
    q = dense(p, "q", jnp.tile(probe, (B, 1, 1)), D, projection="query")
    k, v = (
        dense(p, "k", x, D, projection="key"),
        dense(p, "v", x, D, projection="value"),
    )
    return dense(
        p,
        "o",
        attend(heads(q), heads(k), heads(v)).reshape(B, D),
        D,
        projection="output",
    )


@model(VECTORS, jnp.ones((B, D)))
def dit(p, x, condition):
    modulation = dense(
        p, "ada", jax.nn.silu(condition), 3 * D, residual=False, head=False
    )
    shift, scale, gate = jnp.split(modulation[:, None], 3, -1)
    y = jax.nn.standardize(x) * (1 + scale) + shift
    y = jax.nn.gelu(dense(p, "up", y, F, projection="up", depth=0))
    x += gate * dense(p, "down", y, D, projection="down", depth=0, residual=True)
    shift, scale = jnp.split(
        dense(p, "ada2", condition, 2 * D, head=False)[:, None], 2, -1
    )
    return dense(p, "head", jax.nn.standardize(x) * (1 + scale) + shift, 4, head=True)


@model(VECTORS)
def mixer(p, x):
    y = layer_norm(p, "norm", x).swapaxes(1, 2)
    y = jax.nn.gelu(dense(p, "tokens_up", y, F, projection="up"))
    x += dense(p, "tokens_down", y, T, projection="down", residual=True).swapaxes(1, 2)
    up = kernel(p, "up", (F, T), (T, F), depth=1)
    y = jnp.einsum("ft,btd->bfd", up, x) + p("up_b", (F, 1), role="bias")
    return x + kernel(p, "down", (T, F), (F, T), residual=True) @ jax.nn.relu(y)


@model(IMAGES)
def squeeze_and_excite(p, x):
    x = conv(p, "stem", x, D, residual=False)
    slope = p("slope", (D,), role="other")
    y = conv(p, "first", jnp.where(x > 0, x, slope * x), D, residual=False, depth=0)
    y = conv(p, "second", jax.nn.relu(y), D, residual=True, depth=0)
    s = jax.nn.relu(dense(p, "squeeze", y.mean((1, 2)), 3, residual=False, depth=0))
    s = jax.nn.sigmoid(dense(p, "excite", s, D, residual=False, depth=0))
    x = jax.nn.relu(x + y * s[:, None, None])
    y = conv(p, "third", x, F, 1, 2, residual=False, depth=1)
    y = conv(p, "fourth", jax.nn.relu(y), F, residual=True, depth=1)
    x = jnp.pad(x[:, ::2, ::2], [(0, 0)] * 3 + [(0, F - D)]) + y
    return dense(p, "head", x.reshape(B, -1), 5, head=True)


@model(IMAGES.transpose(0, 3, 1, 2))
def channels_first(p, x):
    w = kernel(p, "conv", (D, 3, 3, 3), (27, 9 * D), in_axis=(1,), out_axis=(0,))
    x = lax.conv(x, w, (1, 1), "SAME") + p("b", (D,), role="bias")[:, None, None]
    mean, var = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)
    scale = p("gamma", (1, D, 1, 1), role="scale", norm="batch")
    x = scale * (x - mean) / jnp.sqrt(var + 1e-5) + p("beta", (1, D, 1, 1), role="bias")
    w = kernel(p, "standardized", (D, D, 3, 3), (9 * D, 9 * D), residual=False)
    w = jax.nn.standardize(w, (1, 2, 3)) * p("gain", (D, 1, 1, 1))
    y = lax.conv(jax.nn.relu(x), w, (1, 1), "SAME")
    y = lax.conv(
        jax.nn.relu(y),
        kernel(p, "last", (D, D, 1, 1), (D, D), residual=True),
        (1, 1),
        "SAME",
    )
    return x + 0.2 * p("skip_gain", (), role="other") * y


@model(VECTORS)
def adapted(p, x):
    def layer(name, x, width, **truth):
        fans = x.shape[-1], width
        a = p(f"{name}_a", (fans[0], 2), residual=False)
        b = p(f"{name}_b", (2, width))
        return x @ kernel(p, name, fans, fans, **truth) + x @ a @ b

    y = jax.nn.gelu(layer("up", x, F, residual=False, depth=0))
    x += layer("down", y, D, residual=True, depth=0)
    a, b = p("a", (D, 2), role="other"), p("b", (2, 3), role="other")
    return x @ (kernel(p, "head", (D, 3), (D, 3), head=True) + a @ b)


@model(VECTORS)
def ensemble(p, x):
    first = kernel(p, "first", (E, D, F), (D, F), batch_axis=(0,))
    bias = p("first_b", (E, F), role="bias")
    last = kernel(p, "last", (E, F, 1), (F, 1), batch_axis=(0,), head=True)
    return jax.vmap(lambda w, b, u: jax.nn.relu(x @ w + b) @ u)(first, bias, last)


@model(VECTORS)
def lstm(p, x):
    fused = p("w", (D + F, 4 * F), fan_in=D + F, residual=False)
    bias = p("b", (4 * F,), role="bias")

    def step(state, x):
        i, f, g, o = jnp.split(jnp.concatenate([x, state[0]], -1) @ fused + bias, 4, -1)
        cell = jax.nn.sigmoid(f + 1) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
        return (hidden, cell), hidden

    _, y = lax.scan(step, (jnp.zeros((B, F)),) * 2, x.swapaxes(0, 1))
    return y[-1] @ p("readout", (F,), role="kernel", fan_in=F, fan_out=1, head=True)


@model(VECTORS)
def graph_network(p, x):
    x = x.reshape(-1, D)
    senders = jnp.arange(len(x))
    adjacency = jnp.tri(len(x))
    x = jax.nn.relu(
        adjacency @ (x @ kernel(p, "gcn", (D, D), (D, D))) + p("b", (D,), role="bias")
    )
    messages = jax.nn.relu(dense(p, "edge", x[senders], F, residual=False, depth=0))
    summed = jax.ops.segment_sum(messages, senders[::-1], len(x))
    x += dense(p, "node", jnp.concatenate([x, summed], -1), D, residual=True, depth=0)
    return dense(p, "head", x.sum(0), 1, head=True)


@model(VECTORS)
def two_towers(p, x):
    def unit(x):
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True)

    a = unit(
        dense(
            p, "a", jnp.tanh(dense(p, "a0", x[:, 0], F, head=False)), D, projection=None
        )
    )
    b = unit(
        dense(
            p, "b", jnp.tanh(dense(p, "b0", x[:, 1], F, head=False)), D, projection=None
        )
    )
    return a @ b.T * jnp.exp(p("temperature", (), role="other")) + p(
        "shift", (), role="other"
    )


@model(VECTORS)
def highway_and_dense_skips(p, x):
    gate = jax.nn.sigmoid(dense(p, "gate", x, D, residual=False))
    x = gate * jnp.tanh(dense(p, "candidate", x, D)) + (1 - gate) * x
    x = jnp.concatenate([x, jax.nn.relu(dense(p, "grown", x, 4, residual=False))], -1)
    x = dense(p, "left", x, D, residual=False) + dense(p, "right", x, D, residual=False)
    x += jax.nn.relu(dense(p, "single", x, D, residual=True, head=False))
    return jax.nn.sigmoid(dense(p, "head", x, 1, head=True))


@model(VECTORS)
def custom_derivatives_and_branches(p, x):
    @jax.custom_vjp
    def product(x, w):
        return x @ w

    product.defvjp(lambda x, w: (x @ w, w), lambda w, g: (g @ w.T, w))
    w = kernel(p, "quantized", (D, F), (D, F))
    x = product(x, w + lax.stop_gradient(jnp.round(w) - w))
    a, b = (kernel(p, name, (F, D), (F, D), head=True) for name in "ab")
    a = a * jnp.tri(F, D)
    return lax.cond(x.sum() > 0, lambda: x @ a, lambda: x @ b)


@model(VECTORS)
def shared_layers(p, x):
    up = kernel(p, "up", (D, F), (D, F), projection="up")
    down = kernel(p, "down", (F, D), (F, D), residual=True, projection="down")
    for _ in range(3):
        x += jax.nn.relu(x @ up) @ down
    return x


@model(VECTORS)
def bilinear(p, x):
    x = jnp.tanh(dense(p, "stem", x, F))
    return jnp.einsum("bti,ijk,btj->btk", x, p("bilinear", (F, F, 3), role="kernel"), x)


@model(VECTORS, VECTORS)
def conditioned(p, x, condition):
    condition = jnp.tanh(dense(p, "condition", condition + x, D, residual=False))
    for n in range(3):
        y = dense(p, f"up{n}", x, D, residual=False, depth=n) + condition
        x += dense(p, f"down{n}", jnp.tanh(y), D, residual=True, depth=n)
    return x
