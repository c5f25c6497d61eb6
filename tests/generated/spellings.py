"""The ways to write each operation. All spellings of one compute the same function.

`SPELLINGS[operation][name]` is a function, and the first name is the usual spelling.
To test another spelling, add it here.
"""

import math
import random

import jax
import jax.numpy as jnp
from jax import lax

from tests.generated.designs import LENGTH, WIDTH

EPSILON = 1e-6
MASKED_LOGIT = -1e9
KEYS_PER_BLOCK = 4


def _flat_product(h, kernel):
    rows = h.reshape(-1, h.shape[-1]) @ kernel
    return rows.reshape(*h.shape[:-1], -1)


def _gelu_by_tanh(h):
    inner = math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)
    return 0.5 * h * (1 + jnp.tanh(inner))


def _gelu_by_sigmoid(h):
    inner = math.sqrt(8 / math.pi) * h * (1 + 0.044715 * h * h)
    return h * jax.nn.sigmoid(inner)


def _halves_by_reshape(h):
    pair = h.reshape(*h.shape[:-1], 2, -1)
    return pair[..., 0, :], pair[..., 1, :]


def _halves_by_slices(h):
    middle = h.shape[-1] // 2
    return h[..., :middle], h[..., middle:]


def _feature_mean(h):
    return jnp.mean(h, -1, keepdims=True)


def _rms_norm_by_einsum(h):
    mean_square = jnp.einsum("...d,...d->...", h, h) / h.shape[-1]
    return h * lax.rsqrt(mean_square + EPSILON)[..., None]


def _rms_norm_by_length(h):
    width = h.shape[-1]
    squared_length = jnp.sum(jnp.square(h), -1, keepdims=True)
    return math.sqrt(width) * h / jnp.sqrt(squared_length + width * EPSILON)


def _rms_norm_by_linalg(h):
    size = jnp.linalg.norm(h, axis=-1, keepdims=True) / math.sqrt(h.shape[-1])
    return h / jnp.sqrt(size**2 + EPSILON)


def _layer_norm_by_var(h):
    variance = jnp.var(h, -1, keepdims=True)
    return (h - _feature_mean(h)) / jnp.sqrt(variance + EPSILON)


def _layer_norm_by_moments(h):
    mean = _feature_mean(h)
    factor = lax.rsqrt(_feature_mean(h * h) - mean * mean + EPSILON)
    return h * factor - mean * factor


def _softmax_by_hand(logits):
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _log_softmax_by_hand(logits):
    shifted = logits - lax.stop_gradient(logits.max(-1, keepdims=True))
    return shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))


def _log_softmax_by_logsumexp(logits):
    return logits - jax.nn.logsumexp(logits, -1, keepdims=True)


# Queries, keys and values are (batch, token, head, feature), and `allowed` is None or
# (batch, 1, query, key). `spell` gives the chosen spelling of an inner operation.


def _attention_logits(spell, query, key, allowed, scale):
    logits = spell("attention_logits")(query, key, scale)
    if allowed is None:
        return logits
    return spell("mask")(allowed, logits)


def _attention_by_softmax(spell, query, key, value, allowed, scale):
    weights = spell("softmax")(_attention_logits(spell, query, key, allowed, scale))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value)


def _attention_divided_late(spell, query, key, value, allowed, scale):
    logits = _attention_logits(spell, query, key, allowed, scale)
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    mixed = weights @ value.swapaxes(1, 2)
    return (mixed / weights.sum(-1, keepdims=True)).swapaxes(1, 2)


def _attention_online(spell, query, key, value, allowed, scale):
    """Flash attention: a scan over blocks of keys, with a running maximum and sum."""

    def add_block(carry, start):
        peak, total, mixed = carry
        block_key = lax.dynamic_slice_in_dim(key, start, KEYS_PER_BLOCK, 1)
        block_value = lax.dynamic_slice_in_dim(value, start, KEYS_PER_BLOCK, 1)
        block_allowed = None
        if allowed is not None:
            block_allowed = lax.dynamic_slice_in_dim(allowed, start, KEYS_PER_BLOCK, 3)
        logits = _attention_logits(spell, query, block_key, block_allowed, scale)
        new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
        decay = jnp.exp(peak - new_peak)
        weights = jnp.exp(logits - new_peak)
        total = decay * total + weights.sum(-1, keepdims=True)
        mixed = decay * mixed + jnp.einsum("bhqk,bkhd->bhqd", weights, block_value)
        return (new_peak, total, mixed), None

    batch, length, heads, width = query.shape
    peak = jnp.full((batch, heads, length, 1), -jnp.inf)
    carry = (peak, jnp.zeros_like(peak), jnp.zeros((batch, heads, length, width)))
    starts = jnp.arange(0, length, KEYS_PER_BLOCK)
    (_, total, mixed), _ = lax.scan(add_block, carry, starts)
    return (mixed / total).swapaxes(1, 2)


def _attention_stock(spell, query, key, value, allowed, scale):
    return jax.nn.dot_product_attention(query, key, value, mask=allowed, scale=scale)


def _dot_products(query, key):
    return jnp.einsum("bqhd,bkhd->bhqk", query, key)


def _logits_by_matmul(query, key, scale):
    return query.transpose(0, 2, 1, 3) @ key.transpose(0, 2, 3, 1) / (1 / scale)


def _token_sum_by_segments(h):
    batch, length, width = h.shape
    segments = jnp.repeat(jnp.arange(batch), length)
    return jax.ops.segment_sum(h.reshape(-1, width), segments, batch)


def _token_sum_by_window(h):
    return lax.reduce_window(h, 0.0, lax.add, (1, LENGTH, 1), (1, 1, 1), "VALID")[:, 0]


def _token_max_by_window(h):
    window = (1, LENGTH, 1)
    return lax.reduce_window(h, -jnp.inf, lax.max, window, (1, 1, 1), "VALID")[:, 0]


# A loop runs `h = block(h, layer(stacked, index))` for `depth` steps. For shared
# weights, `block` holds them and `stacked` is empty.


def _layer(stacked, index):
    return {name: stack[index] for name, stack in stacked.items()}


def _python_loop(block, h, stacked, depth):
    for index in range(depth):
        h = block(h, _layer(stacked, index))
    return h


def _scan_over_weights(block, h, stacked, depth):
    def step(h, weights):
        return block(h, weights), None

    return lax.scan(step, h, stacked, length=depth)[0]


def _scan_with_remat(block, h, stacked, depth):
    return _scan_over_weights(jax.checkpoint(block), h, stacked, depth)


def _scan_over_indices(block, h, stacked, depth):
    def step(h, index):
        return block(h, _layer(stacked, index)), None

    return lax.scan(step, h, jnp.arange(depth))[0]


def _fori_loop(block, h, stacked, depth):
    def step(index, h):
        weights = {name: jnp.take(stack, index, 0) for name, stack in stacked.items()}
        return block(h, weights)

    return lax.fori_loop(0, depth, step, h)


def _while_loop(block, h, stacked, depth):
    def step(carry):
        index, h = carry
        return index + 1, block(h, _layer(stacked, index))

    return lax.while_loop(lambda carry: carry[0] < depth, step, (0, h))[1]


SPELLINGS = {
    "product": {
        "matmul": lambda h, kernel: h @ kernel,
        "einsum": lambda h, kernel: jnp.einsum("io,...i->...o", kernel, h),
        "transposed": lambda h, kernel: (kernel.T @ h.mT).mT,
        "flattened": _flat_product,
        "vmap": lambda h, kernel: jax.vmap(lambda rows: rows @ kernel)(h),
    },
    "lookup": {
        "index": lambda table, tokens: table[tokens],
        "take": lambda table, tokens: jnp.take(table, tokens, axis=0),
        "vmap": lambda table, tokens: jax.vmap(lambda row: table[row])(tokens),
        "one_hot": lambda table, tokens: jax.nn.one_hot(tokens, len(table)) @ table,
    },
    "tied_head": {
        "transpose": lambda h, table: h @ table.T,
        "einsum": lambda h, table: jnp.einsum("...d,vd->...v", h, table),
        "inner": jnp.inner,
    },
    "divide": {
        "divide": lambda h, divisor: h / divisor,
        "multiply": lambda h, divisor: (1 / divisor) * h,
        "rsqrt": lambda h, divisor: h * lax.rsqrt(divisor**2),
    },
    # Joins of the stream `h` and a branch's output `y`.
    "sum": {
        "add": lambda h, y: h + y,
        "swapped": lambda h, y: y + h,
        "subtract": lambda h, y: h - (-y),
        "scatter": lambda h, y: h.at[:].add(y),
        "indexed": lambda h, y: h.at[..., jnp.arange(WIDTH)].add(y),
        "stack": lambda h, y: jnp.stack([h, y]).sum(0),
        "builtin": lambda h, y: sum([h, y]),
    },
    "small_branch": {
        "multiply": lambda h, y: h + 0.2 * y,
        "divide": lambda h, y: y / 5 + h,
        "outside": lambda h, y: 0.2 * (5 * h + y),
        "scatter": lambda h, y: h.at[:].add(0.2 * y),
    },
    "scaled_sum": {
        "divide": lambda h, y: (h + y) / math.sqrt(2),
        "traced_root": lambda h, y: (h + y) / jnp.sqrt(2.0),
        "apart": lambda h, y: math.sqrt(0.5) * h + math.sqrt(0.5) * y,
        "stack": lambda h, y: jnp.stack([h, y], -1).mean(-1) * math.sqrt(2),
    },
    "interpolation": {
        "weighted": lambda h, y: 0.9 * h + 0.1 * y,
        "step": lambda h, y: h + 0.1 * (y - h),
        "step_back": lambda h, y: y - 0.9 * (y - h),
        "stack": lambda h, y: jnp.stack([h, y], -1) @ jnp.array([0.9, 0.1]),
    },
    "highway": {
        "weighted": lambda h, y, gate: gate * y + (1 - gate) * h,
        "step": lambda h, y, gate: h + gate * (y - h),
    },
    "relu": {
        "stock": jax.nn.relu,
        "maximum": lambda h: jnp.maximum(0, h),
        "where": lambda h: jnp.where(h > 0, h, 0),
        "mask": lambda h: h * (h > 0),
        "abs": lambda h: (h + jnp.abs(h)) / 2,
        "clip": lambda h: jnp.clip(h, min=0),
    },
    "leaky_relu": {
        "stock": lambda h: jax.nn.leaky_relu(h, 0.2),
        "maximum": lambda h: jnp.maximum(h, 0.2 * h),
        "two_relus": lambda h: jax.nn.relu(h) - 0.2 * jax.nn.relu(-h),
    },
    "gelu": {"stock": jax.nn.gelu, "tanh": _gelu_by_tanh, "sigmoid": _gelu_by_sigmoid},
    "silu": {
        "stock": jax.nn.silu,
        "sigmoid": lambda h: jax.nn.sigmoid(h) * h,
        "exp": lambda h: h / (1 + jnp.exp(-h)),
    },
    "elu": {
        "stock": jax.nn.elu,
        "two_sides": lambda h: jnp.maximum(h, 0) + jnp.expm1(jnp.minimum(h, 0)),
    },
    "tanh": {"stock": jnp.tanh, "sigmoid": lambda h: 2 * jax.nn.sigmoid(2 * h) - 1},
    "sigmoid": {
        "stock": jax.nn.sigmoid,
        "exp": lambda h: 1 / (1 + jnp.exp(-h)),
        "tanh": lambda h: 0.5 + 0.5 * jnp.tanh(h / 2),
    },
    "gating": {
        "multiply": lambda gate, value: gate * value,
        "swapped": lambda gate, value: value * gate,
        "einsum": lambda gate, value: jnp.einsum("...d,...d->...d", gate, value),
    },
    "halves": {
        "split": lambda h: jnp.split(h, 2, -1),
        "slices": _halves_by_slices,
        "reshape": _halves_by_reshape,
    },
    "rms": {
        "rsqrt": lambda h: h * lax.rsqrt(_feature_mean(h**2) + EPSILON),
        "divide": lambda h: h / jnp.sqrt(_feature_mean(h * h) + EPSILON),
        "power": lambda h: (_feature_mean(h**2) + EPSILON) ** -0.5 * h,
        "einsum": _rms_norm_by_einsum,
        "length": _rms_norm_by_length,
        "linalg": _rms_norm_by_linalg,
    },
    "layer": {
        "var": _layer_norm_by_var,
        "stock": lambda h: jax.nn.standardize(h, epsilon=EPSILON),
        "moments": _layer_norm_by_moments,
        "einsum": lambda h: _rms_norm_by_einsum(h - _feature_mean(h)),
    },
    "offset_scale": {
        "one_plus": lambda h, scale: h * (1 + scale),
        "plus_one": lambda h, scale: (scale + 1.0) * h,
        "expanded": lambda h, scale: h + h * scale,
    },
    "attention": {
        "softmax": _attention_by_softmax,
        "divided_late": _attention_divided_late,
        "online": _attention_online,
        "stock": _attention_stock,
    },
    "attention_logits": {
        "scale_logits": lambda query, key, scale: _dot_products(query, key) * scale,
        "scale_query": lambda query, key, scale: _dot_products(query * scale, key),
        "scale_both": lambda query, key, scale: _dot_products(
            query * math.sqrt(scale), key * math.sqrt(scale)
        ),
        "matmul": _logits_by_matmul,
    },
    "mask": {
        "where": lambda allowed, logits: jnp.where(allowed, logits, MASKED_LOGIT),
        "add": lambda allowed, logits: logits + jnp.where(allowed, 0, MASKED_LOGIT),
        "arithmetic": lambda allowed, logits: logits + (1.0 - allowed) * MASKED_LOGIT,
        "infinity": lambda allowed, logits: jnp.where(~allowed, -jnp.inf, logits),
    },
    "softmax": {
        "stock": jax.nn.softmax,
        "by_hand": _softmax_by_hand,
        "logsumexp": lambda logits: jnp.exp(_log_softmax_by_logsumexp(logits)),
    },
    "log_softmax": {
        "stock": jax.nn.log_softmax,
        "by_hand": _log_softmax_by_hand,
        "logsumexp": _log_softmax_by_logsumexp,
    },
    "soft_cap": {
        "tanh": lambda logits: 30 * jnp.tanh(logits / 30),
        "multiply": lambda logits: jnp.tanh(logits * (1 / 30)) * 30,
    },
    # Poolings over the tokens of (batch, token, feature).
    "mean_pooling": {
        "mean": lambda h: h.mean(1),
        "sum": lambda h: (h / LENGTH).sum(1),
        "product": lambda h: jnp.full(LENGTH, 1 / LENGTH) @ h,
        "segments": lambda h: _token_sum_by_segments(h) / LENGTH,
        "window": lambda h: _token_sum_by_window(h) / LENGTH,
    },
    "sum_pooling": {
        "sum": lambda h: h.sum(1),
        "mean": lambda h: h.mean(1) * LENGTH,
        "product": lambda h: jnp.einsum("btd,t->bd", h, jnp.ones(LENGTH)),
        "segments": _token_sum_by_segments,
    },
    "max_pooling": {
        "max": lambda h: h.max(1),
        "min": lambda h: -(-h).min(1),
        "window": _token_max_by_window,
    },
    "first_pooling": {
        "index": lambda h: h[:, 0],
        "take": lambda h: jnp.take(h, 0, axis=1),
        "product": lambda h: jax.nn.one_hot(0, LENGTH) @ h,
    },
    "loop": {
        "python": _python_loop,
        "scan": _scan_over_weights,
        "scan_with_remat": _scan_with_remat,
        "scan_over_indices": _scan_over_indices,
        "fori_loop": _fori_loop,
        "while_loop": _while_loop,
    },
}


def draw_spelling(seed):
    """Maps each operation to the name of one of its spellings."""
    spelling = {}
    for operation, functions in SPELLINGS.items():
        # With a generator for each operation, a new one leaves the others as they were.
        rng = random.Random(f"{operation} {seed}")
        spelling[operation] = rng.choice(list(functions))
    return spelling
