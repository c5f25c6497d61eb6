"""Hand-written models. Each states the truth about a parameter where it takes it.

A model is a function `model(p, *inputs)`, and `p(name, shape, **truth)` is an array.
The `in_*` functions build it in each library.
"""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

B, T, D, F, H, KV, S, V, E = 2, 5, 12, 20, 4, 2, 6, 17, 3
TOKENS = jnp.arange(B * T).reshape(B, T)
VECTORS = jnp.ones((B, T, D))
IMAGES = jnp.ones((B, 8, 8, 3))
MODELS = {}


def model(*inputs):
    def register(function):
        MODELS[function.__name__] = (function, inputs)
        return function

    return register


def kernel(p, name, shape, fans, **truth):
    return p(name, shape, role="kernel", fan_in=fans[0], fan_out=fans[1], **truth)


def dense(p, name, x, width, **truth):
    fans = (x.shape[-1], width)
    bias = p(f"{name}_b", (width,), role="bias", fan_in=fans[0], **truth)
    return x @ kernel(p, name, fans, fans, **truth) + bias


def conv(p, name, x, width, size=3, stride=1, **truth):
    shape = (size, size, x.shape[-1], width)
    fans = (size * size * x.shape[-1], size * size * width)
    w = kernel(p, name, shape, fans, layer="conv", **truth)
    numbers = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", dimension_numbers=numbers)
    return y + p(f"{name}_b", (width,), role="bias", layer="conv", **truth)


def rms(x):
    return x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def offset_norm(p, name, x, **truth):
    truth |= {"role": "scale", "layer": "norm", "norm": "rms", "offset": 1}
    return rms(x) * (1 + p(name, x.shape[-1:], **truth))


def layer_norm(p, name, x, **truth):
    x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
    truth |= {"layer": "norm", "norm": "layer", "offset": 0}
    scale = p(name, x.shape[-1:], role="scale", **truth)
    return scale * x + p(f"{name}_b", x.shape[-1:], role="bias", **truth)


def group_norm(p, name, x, **truth):
    groups = x.reshape(*x.shape[:-1], 2, -1)
    x = jax.nn.standardize(groups, (1, 2, 4)).reshape(x.shape)
    truth |= {"layer": "norm", "norm": "group"}
    scale = p(name, x.shape[-1:], role="scale", **truth)
    return x * scale + p(f"{name}_b", x.shape[-1:], role="bias", **truth)


def rope(x):
    angles = jnp.arange(T)[:, None, None] / 100 ** jnp.linspace(0, 1, S // 2)
    a, b, cos, sin = *jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def attend(q, k, v):
    logits = jnp.einsum("bthd,bshd->bhts", q, k) / q.shape[-1] ** 0.5
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(logits), v)


@model(TOKENS)
def gemma(p, tokens):
    table = p("table", (V, D), role="embedding", layer="embed", head=True, fan_in=D)
    x = table[tokens] * D**0.5
    for n in range(2):
        at = {"depth": 2 * n}
        y = offset_norm(p, f"pre{n}", x, residual=False, **at)
        w = kernel(p, f"q{n}", (H, D, S), (D, H * S), projection="query", **at)
        q = rope(jnp.einsum("BTD,NDH->BTNH", y, w)) * S**-0.5
        w = kernel(p, f"kv{n}", (2, KV, D, S), (D, KV * S), parts=["key", "value"])
        k, v = jnp.einsum("BSD,CKDH->CBSKH", y, w)
        logits = jnp.einsum("BTKGH,BSKH->BTKGS", q.reshape(B, T, KV, -1, S), rope(k))
        mask = jnp.tri(T, dtype=bool)[:, None, None]
        weights = jax.nn.softmax(jnp.where(mask, 50 * jnp.tanh(logits / 50), -1e9))
        y = jnp.einsum("BTKGS,BSKH->BTKGH", weights, v).reshape(B, T, H, S)
        at |= {"residual": True}
        w = kernel(p, f"o{n}", (H, S, D), (H * S, D), projection="output", **at)
        x += offset_norm(p, f"post{n}", jnp.einsum("BTNH,NHD->BTD", y, w), **at)
        at = {"depth": 2 * n + 1}
        y = offset_norm(p, f"pre_ff{n}", x, **at)
        w = kernel(p, f"gating{n}", (2, F, D), (D, F), projection="up", **at)
        gates = jnp.einsum("...F,NHF->...NH", y, w)
        y = jax.nn.gelu(gates[..., 0, :]) * gates[..., 1, :]
        at |= {"residual": True}
        y = y @ kernel(p, f"down{n}", (F, D), (F, D), projection="down", **at)
        x += offset_norm(p, f"post_ff{n}", y, **at)
    x = offset_norm(p, "final", x, depth=None, head=False)
    return 30 * jnp.tanh(x @ table.T / 30)


@model(VECTORS)
def experts(p, x):
    router = kernel(p, "router", (D, E), (D, E), residual=False, depth=0)
    gates = jax.nn.softmax(x @ router)
    up = kernel(p, "up", (E, D, F), (D, F), batch_axis=(0,), projection="up")
    down = kernel(p, "down", (F, E, D), (F, D), batch_axis=(1,), residual=True)
    y = jax.nn.relu(jnp.einsum("btd,edf->btef", x, up) + p("b", (E, F), role="bias"))
    x += jnp.einsum("bte,bted->btd", gates, jnp.einsum("btef,fed->bted", y, down))

    gates = jax.nn.softmax(x @ kernel(p, "router2", (D, E), (D, E), residual=False))
    up = kernel(p, "up2", (D, F, E), (D, F), batch_axis=(2,), depth=1)
    down = kernel(p, "down2", (E, D, F), (F, D), batch_axis=(0,), residual=True)
    y = jax.nn.silu(jnp.einsum("btd,dfe->btef", x, up)) * gates[..., None]
    x += jnp.einsum("btef,edf->btd", y, down)

    router = kernel(p, "router3", (D, E), (D, E), residual=False)
    gates, chosen = lax.top_k(x @ router, 2)
    up = kernel(p, "up3", (E, D, F), (D, F), batch_axis=(0,), depth=2)
    down = kernel(p, "down3", (E, F, D), (F, D), batch_axis=(0,), residual=True)
    y = jnp.einsum("btd,btkdf->btkf", x, up[chosen])
    y = jax.nn.gelu(y + p("b3", (E, F), role="bias")[chosen])
    y = jnp.einsum("btkf,btkfd->btkd", y, down[chosen])
    x += (y * jax.nn.softmax(gates)[..., None]).sum(2)

    gates = jax.nn.softmax(x @ kernel(p, "router4", (D, E), (D, E), residual=False))
    up = kernel(p, "up4", (E, D, F), (D, F), batch_axis=(0,), depth=3)
    down = kernel(p, "down4", (E, F, D), (F, D), batch_axis=(0,), residual=True)
    return x + sum(
        gates[..., e, None] * (jnp.tanh(x @ up[e]) @ down[e]) for e in range(E)
    )


@model(VECTORS)
def ragged_experts(p, x):
    x = x.reshape(-1, D)
    chosen = jnp.argmax(x @ kernel(p, "router", (D, E), (D, E), head=False), -1)
    order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=E)
    y = lax.ragged_dot(x[order], kernel(p, "up", (E, D, F), (D, F)), sizes)
    down = kernel(p, "down", (E, F, D), (F, D), residual=True, batch_axis=(0,))
    return x + lax.ragged_dot(jax.nn.relu(y), down, sizes)[jnp.argsort(order)]


@model(IMAGES)
def vit(p, images):
    x = conv(p, "patches", images, D, 4, 4, depth=None).reshape(B, -1, D)
    token = {"role": "embedding", "layer": "token", "fan_in": D}
    x = jnp.concatenate([jnp.tile(p("cls", (1, 1, D), **token), (B, 1, 1)), x], 1)
    x += p("positions", (1, 5, D), **token)
    y = layer_norm(p, "norm1", x, depth=0)
    fused = {"parts": ["query", "key", "value"], "fan_in": D, "fan_out": D}
    y = y @ p("qkv", (D, 3 * D), role="kernel", layer="attention", **fused)
    y += p("qkv_b", (3 * D,), role="bias", **fused)
    q, k, v = y.reshape(B, -1, 3, H, D // H).transpose(2, 0, 1, 3, 4)
    y = attend(q, k, v).reshape(x.shape)
    y = dense(p, "out", y, D, projection="output", residual=True, depth=0)
    x += y * p("layer_scale", (D,), role="other", residual=True)
    y = jax.nn.gelu(dense(p, "fc1", layer_norm(p, "norm2", x), F, projection="up"))
    x += dense(p, "fc2", y, D, projection="down", residual=True, depth=1)
    logits = dense(p, "head", layer_norm(p, "norm3", x)[:, 0], 7, head=True)
    return logits * jnp.exp(p("temperature", (), role="other"))


@model(TOKENS)
def mamba(p, tokens):
    x = jnp.take(p("table", (V, D), role="embedding", head=False), tokens, 0)
    y = rms(x) * p("norm", (D,), role="scale", offset=0)
    u, z = jnp.split(y @ p("in", (D, 2 * F), role="kernel", fan_in=D), 2, -1)
    w = kernel(p, "conv", (4, 1, F), (4, 4), groups=F, layer="conv")
    u = lax.conv_general_dilated(
        u, w, (1,), [(3, 0)], None, None, ("NWC", "WIO", "NWC"), F
    )
    u = jax.nn.silu(u + p("conv_b", (F,), role="bias"))
    dt, b, c = jnp.split(
        u @ kernel(p, "x", (F, 11), (F, 11), residual=False), [3, 7], -1
    )
    dt = dt @ kernel(p, "dt", (3, F), (3, F), residual=False)
    dt = jax.nn.softplus(dt + p("dt_bias", (F,), role="other"))
    decay = jnp.exp(dt[..., None] * -jnp.exp(p("A_log", (F, 4), role="other")))
    drive = jnp.einsum("btf,btn,btf->btfn", dt, b, u)

    def step(state, now):
        state = now[0] * state + now[1]
        return state, jnp.einsum("bfn,bn->bf", state, now[2])

    steps = [each.swapaxes(0, 1) for each in (decay, drive, c)]
    y = lax.scan(step, jnp.zeros((B, F, 4)), steps)[1].swapaxes(0, 1)
    y = (y + u * p("D", (F,), role="other")) * jax.nn.silu(z)
    x += y @ kernel(p, "out", (F, D), (F, D), residual=True, depth=0)
    return x @ kernel(p, "head", (V, D), (D, V), head=True).T


@model(IMAGES, jnp.ones((B, 4)))
def unet(p, images, times):
    times = jax.nn.silu(dense(p, "time", times, D, residual=False, depth=None))

    def block(n, x, width):
        at = {"depth": n, "residual": False}
        y = jax.nn.silu(group_norm(p, f"norm{n}", x, **at))
        y = conv(p, f"first{n}", y, width, **at)
        y += dense(p, f"time{n}", times, width, **at)[:, None, None]
        y = jax.nn.silu(group_norm(p, f"mid{n}", y, **at))
        y = conv(p, f"second{n}", y, width, depth=n, residual=True)
        if x.shape != y.shape:
            x = conv(p, f"shortcut{n}", x, width, 1, residual=False)
        return x + y

    skip = block(0, conv(p, "stem", images, 4, residual=False), 4)
    x = block(1, conv(p, "down", skip, 4, 3, 2, residual=False), 6)
    up = kernel(p, "up", (2, 2, 6, 4), (6, 16), layer="conv_transpose", residual=False)
    x = lax.conv_transpose(x, up, (2, 2), "SAME")
    x = block(2, jnp.concatenate([x, skip], -1), 4)
    return conv(p, "last", jax.nn.silu(group_norm(p, "final", x)), 3, head=True)


@model(VECTORS)
def scanned(p, x):
    at = {"depths": [0, 1, 2]}
    stack = (
        p("scale", (D, 3), role="scale", batch_axis=(1,), **at).T,
        kernel(p, "up", (D, 3, F), (D, F), batch_axis=(1,), **at).swapaxes(0, 1),
        p("up_b", (3, F), role="bias", fan_in=D, batch_axis=(0,), **at),
        jnp.moveaxis(kernel(p, "down", (D, F, 3), (F, D), residual=True, **at), 2, 0),
    )

    @jax.checkpoint
    def layer(x, weights):
        scale, up, bias, down = weights
        return x + down @ jax.nn.relu((rms(x) * scale) @ up + bias), None

    return jax.jit(jax.vmap(jax.vmap(lambda x: lax.scan(layer, x, stack)[0])))(x)


@model(VECTORS)
def indexed(p, x):
    up = kernel(p, "up", (3, D, F), (D, F), depths=[0, 1, 2], projection="up")
    down = kernel(p, "down", (F, 3, D), (F, D), depths=[0, 1, 2], residual=True)
    return lax.fori_loop(0, 3, lambda n, x: x + jnp.tanh(x @ up[n]) @ down[:, n], x)


@model(VECTORS)
def neox(p, x):
    """Heads are the slow part of the fused axis, and the branches run in parallel."""
    y = layer_norm(p, "norm", x)
    w = kernel(p, "qkv", (3 * H * S, D), (D, H * S), parts=["query", "key", "value"])
    q, k, v = jnp.split((y @ w.T).reshape(B, T, H, 3 * S), 3, -1)
    mixed = jax.nn.dot_product_attention(rope(q), rope(k), v, is_causal=True)
    mixed = dense(
        p, "out", mixed.reshape(B, T, -1), D, projection="output", residual=True
    )
    y = jax.nn.gelu(dense(p, "up", y, F, projection="up", depth=1))
    return x + (mixed + dense(p, "down", y, D, projection="down", residual=True))


@model(VECTORS)
def post_norm(p, x):
    q, k, v = (
        dense(p, name, x, D, projection=name, depth=0).reshape(B, T, H, -1)
        for name in ("query", "key", "value")
    )
    y = dense(p, "out", attend(q, k, v).reshape(x.shape), D, residual=True)
    x = layer_norm(p, "norm1", x + y, residual=False, depth=None)
    gate = jax.nn.silu(dense(p, "gate", x, F, projection="up"))
    y = gate * dense(p, "up", x, F, projection="up")
    y = dense(p, "down", y, D, projection="down", residual=True, depth=1, head=False)
    return layer_norm(p, "norm2", y + x, residual=False, head=False)


@model(VECTORS)
def recurrent(p, x):
    inputs = kernel(p, "inputs", (D, F), (D, F), residual=False)
    hidden = p("hidden", (F, F), role="recurrent_kernel", fan_in=F, residual=False)
    bias = p("b", (F,), role="bias")

    def step(state, x):
        return jnp.tanh(x @ inputs + state @ hidden + bias), None

    state, _ = lax.scan(step, jnp.zeros((B, F)), x.swapaxes(0, 1))
    return dense(p, "head", state, 2, head=True)


@model(VECTORS)
def actor_critic(p, x):
    x = jnp.tanh(dense(p, "trunk", x, F, head=False))
    spread = jnp.exp(p("log_std", (3,), role="other"))
    value = dense(p, "value", x, 1, head=True)[..., 0]
    return jax.nn.log_softmax(dense(p, "policy", x, 3, head=True)), spread, value


def truths(function, inputs):
    """Each parameter's shape and what is true of it, by name, in running order."""
    found = {}

    def p(name, shape, **truth):
        found[name] = (shape, truth)
        return jnp.zeros(shape)

    jax.eval_shape(lambda: function(p, *inputs))
    return found


def _draw(key, shape, dtype=jnp.float32):
    return 0.3 * jax.random.normal(key, shape, dtype)


# Each takes a model, and a dict from its names to (stored name, shape). It gives the
# first argument of `describe` or `init`, and the keywords that it needs.


def in_list(function, leaves):
    def forward(arrays, *inputs):
        by_name = dict(zip(leaves, arrays, strict=True))
        return function(lambda name, *_, **__: by_name[name], *inputs)

    def init(key, *_):
        return [_draw(key, shape) for _, shape in leaves.values()]

    return init, {"forward": forward}


def in_linen(function, leaves):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, *inputs):
            own = {n: self.param(s, _draw, shape) for n, (s, shape) in leaves.items()}
            return function(lambda name, *_, **__: own[name], *inputs)

    return Model(), {}


def in_nnx(function, leaves):
    class Model(nnx.Module):
        def __init__(self, key, *_):
            for stored, shape in leaves.values():
                setattr(self, stored, nnx.Param(_draw(key, shape)))

        def __call__(self, *inputs):
            return function(
                lambda n, *_, **__: getattr(self, leaves[n][0])[...], *inputs
            )

    return Model, {"inputs": ...}


def in_equinox(function, leaves):
    class Model(eqx.Module):
        own: dict

        def __init__(self, key, *_):
            self.own = {stored: _draw(key, shape) for stored, shape in leaves.values()}

        def __call__(self, *inputs):
            return function(lambda n, *_, **__: self.own[leaves[n][0]], *inputs)

    return Model, {"inputs": ...}


def in_haiku(function, leaves):
    def p(name, shape, **_):
        return hk.get_parameter(
            leaves[name][0], shape, init=hk.initializers.RandomNormal()
        )

    net = hk.without_apply_rng(hk.transform(lambda *inputs: function(p, *inputs)))
    return net, {"forward": net.apply}


def built(name, library=in_linen, rename=lambda number, name: name):
    """The model, its inputs, the keywords to read it with, and its truths."""
    function, inputs = MODELS[name]
    known = truths(function, inputs)
    leaves = {
        n: (rename(i, n), shape) for i, (n, (shape, _)) in enumerate(known.items())
    }
    net, options = library(function, leaves)
    if "inputs" in options:
        options = {"inputs": inputs}
    stored = [str(n) for n in range(len(known))]
    if library is not in_list:
        stored = [each for each, _ in leaves.values()]
    return net, inputs, options, dict(zip(stored, known.items(), strict=True))
