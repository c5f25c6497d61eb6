"""The initializations of ViT and T5."""

import math
from collections.abc import Mapping

import numpy as np

from jinit._core.scheme import Scheme
from jinit._params.param import Param, context_of, parts
from jinit._rules.actions import ModelView, PerParam
from jinit._rules.advice import HOW_TO_READ
from jinit._rules.for_recipes import NeedsComputation
from jinit._rules.selectors import where
from jinit._schemes.basic import normal, zeros
from jinit._schemes.presets import glorot_uniform, lecun_normal
from jinit.recipes._recipe import (
    DEFAULTS,
    EMBEDDINGS,
    HEAD_KERNELS,
    KERNELS,
    Pairs,
    fans_of,
    recipe,
    whole_leaves,
)

_ATTENTION = where(projection=("query", "key", "value", "output"))
_FEED_FORWARD = where(projection=("up", "down"))
_QUERIES = where(role="kernel", projection="query")


def is_one_token(part: Param) -> bool:
    """As opposed to a table, which has a row for each position."""
    return part.layer == "token" and math.prod(part.shape) == part.fan_out


def _own_xavier(part: Param, leaves: Mapping[str, Param]) -> Scheme:
    """A stock layer's fused kernel comes with its whole shape, so ask its share."""
    shares = (p for p in parts(leaves[part.path]) if p.projection == part.projection)
    fan_in, fan_out = fans_of(next(shares, part))
    return glorot_uniform(fan_in=fan_in, fan_out=fan_out)


@recipe()
def vit() -> Pairs:
    """The Vision Transformer's initialization. It needs the model's computation.

    Attention and feed-forward kernels are Xavier-uniform, each projection by itself,
    and feed-forward biases N(1e-6). The patch kernel and any other are LeCun-normal.
    Positions are N(0.02). The class token and the head are 0.

    Returns:
        The rules.

    Examples:
        >>> net, x = nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(2)]), jnp.ones(4)
        >>> net.apply(jinit.init(key, net, x, rules=jinit.recipes.vit()), x)
        Array([0., 0.], dtype=float32)

    Reference: Dosovitskiy et al., 2021.
    """
    xavier = PerParam(_own_xavier, "Xavier uniform", survey=whole_leaves)
    return [
        (NeedsComputation(HEAD_KERNELS, "the head, the blocks and the tokens"), zeros),
        (KERNELS & (_ATTENTION | _FEED_FORWARD), xavier),
        (KERNELS, lecun_normal()),
        (EMBEDDINGS & is_one_token, zeros),
        (EMBEDDINGS, normal(0.02)),
        (where(role="bias") & _FEED_FORWARD, normal(1e-6)),
        *DEFAULTS,
    ]


def _head_size(query: Param) -> int:
    if (site := context_of(query)) and site.head_size:
        return site.head_size
    if query.layer == "attention" and query.out_axis and len(query.out_axis) == 2:
        return query.shape[query.out_axis[-1]]
    raise ValueError(f"The size of an attention head is not known. {HOW_TO_READ}")


def _widths_by_heads(scope: ModelView) -> dict[float, float]:
    """The width of the model, for each number of heads that its attention has."""
    leaves = [leaf for leaf in scope.leaves.values() if leaf.role == "kernel"]
    queries = [part for leaf in leaves for part in parts(leaf) if _QUERIES(part)]
    if not queries and not any(map(context_of, scope.leaves.values())):
        raise ValueError(
            f"Only the model's computation tells the queries here. {HOW_TO_READ}"
        )
    return {fans_of(q)[1] / _head_size(q): fans_of(q)[0] for q in queries}


def _t5_kernel(part: Param, _: object) -> Scheme:
    inputs = fans_of(part)[0] * (_head_size(part) if _QUERIES(part) else 1)
    return normal(max(inputs, 1) ** -0.5)


def _logit_factor(head: Param) -> float:
    """What the model multiplies a head's input and output by, together."""
    site, small = context_of(head), np.array([-1e-3, 1e-3])
    if site is None or site.before is None or site.after is None:
        return 1.0
    low, high = site.after(site.before(*[small] * len(site.sources)))
    return abs(float(high - low)) / 2e-3


def _t5_table(part: Param, widths: Mapping[float, float]) -> Scheme:
    width = fans_of(part)[1]
    if part.head:
        # T5 divides the input of a tied head by √width. Some models leave that to us.
        return normal(1 / max(1, _logit_factor(part) * width**0.5))
    if width in widths and width not in widths.values():
        return normal(widths[width] ** -0.5)  # relative positions: a number per head
    return normal(1.0)


@recipe()
def t5() -> Pairs:
    """T5's initialization, for attention that doesn't scale its logits.

    For width D and head size d, queries are N(1/√(D·d)), and every other kernel is
    N(1/√fan_in). Embeddings are N(1), and a table of relative positions N(1/√D). A
    tied embedding is N(1/√D), unless the model scales its logits down as T5 does.

    Returns:
        The rules.

    Examples:
        >>> layer = nnx.MultiHeadAttention(2, 8, qkv_features=4, rngs=nnx.Rngs(0))
        >>> jinit.plan(layer, jinit.recipes.t5())["query/kernel"][0].std
        0.25

    Reference: Raffel et al., 2020.
    """
    kernel = "N(1/√fan_in), for queries over √head size"
    return [
        (KERNELS, PerParam(_t5_kernel, kernel, survey=_widths_by_heads)),
        (EMBEDDINGS, PerParam(_t5_table, "N(1)", survey=_widths_by_heads)),
        *DEFAULTS,
    ]
