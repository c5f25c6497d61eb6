"""The initializations of well-known architectures."""

import math
from collections.abc import Callable
from types import EllipsisType

from jinit._core.errors import Scalar, check_count, check_flag
from jinit._core.scheme import Scheme
from jinit._params.param import Param
from jinit._rules.actions import ActionLike, PerParam
from jinit._rules.advice import HOW_TO_READ
from jinit._rules.for_recipes import NeedsComputation
from jinit._rules.selectors import Selector, SelectorLike, where
from jinit._schemes.basic import normal, truncated_normal, zeros
from jinit._schemes.presets import he_normal
from jinit.recipes._depth import branch_count, depth_finder, layer_of_branch
from jinit.recipes._recipe import (
    DEFAULTS,
    EMBEDDINGS,
    KERNELS,
    NORM_SCALES,
    RESIDUAL_KERNELS,
    WEIGHTS,
    Pairs,
    chosen,
    fans_of,
    optional_selector,
    recipe,
)


@recipe()
def bert(stddev: Scalar = 0.02, truncated: bool = False) -> Pairs:
    """Kernels and embeddings from N(stddev).

    Args:
        stddev: The std before any cut.
        truncated: Whether to cut at ±2 sigma, as the original does.

    Returns:
        The rules.

    Examples:
        >>> jinit.recipes.bert()[-2]
        Rule(where(role='bias'), zeros, optional=True, fallback=True)
    """
    check_flag("truncated", truncated)
    return [
        (WEIGHTS, truncated_normal(stddev) if truncated else normal(stddev)),
        *DEFAULTS,
    ]


def _residual(given: SelectorLike | None) -> Selector:
    if given is None:
        return NeedsComputation(RESIDUAL_KERNELS, "the residual kernels", "residual=")
    return chosen("residual", given, KERNELS)


def _over_branches(part: Param, stddev: Scalar, branches: int) -> Scheme:
    if not branches:
        raise ValueError(
            f"No residual branch is known. Give the recipe num_layers=. {HOW_TO_READ}"
        )
    return normal(stddev / math.sqrt(branches))


@recipe(residual=optional_selector)
def gpt2(
    num_layers: int | None = None,
    *,
    residual: SelectorLike | None = None,
    stddev: Scalar = 0.02,
) -> Pairs:
    """As `bert`, with `stddev / sqrt(B)` for the residual kernels of B branches.

    What is left out is read from the model's computation.

    Args:
        num_layers: How many blocks the model has, of two branches each.
        residual: Selects the kernels that write to the residual stream.
        stddev: The std of all other kernels, and of embeddings.

    Returns:
        The rules.

    Examples:
        >>> def forward(w, x):
        ...     for n in range(4):
        ...         x += jax.nn.gelu(x @ w["up"][n]) @ w["down"][n]
        ...     return x
        >>> w = {"up": jnp.zeros((4, 2, 8)), "down": jnp.zeros((4, 8, 2))}
        >>> layers = jinit.describe(w, jnp.ones((1, 2)), forward=forward)
        >>> plan = jinit.plan(w, jinit.recipes.gpt2(), layers=layers)
        >>> plan["up"][0].std, plan["down"][0].std
        (0.02, 0.01)
    """
    plain = normal(stddev)
    scaled: ActionLike = PerParam(
        _over_branches, f"N({stddev}/√branches)", (stddev,), branch_count
    )
    if num_layers is not None:
        check_count("num_layers", num_layers)
        scaled = normal(stddev / math.sqrt(2 * num_layers))
    return [(_residual(residual), scaled), (WEIGHTS, plain), *DEFAULTS]


def _by_depth(part: Param, depth: Callable[[Param], int]) -> Scheme:
    return normal(0.02 / math.sqrt(2 * (depth(part) + 1)))


BY_DEPTH = PerParam(_by_depth, "N(0.02/√(2(layer + 1)))", survey=depth_finder)
_BY_BRANCH = PerParam(_by_depth, BY_DEPTH.text, (layer_of_branch,))


def _llama_head(part: Param) -> Scheme:
    width = fans_of(part)[0]
    return truncated_normal(width**-0.5, lower=-3, upper=3)


@recipe(residual=optional_selector, head=optional_selector)
def llama(
    *,
    residual: SelectorLike | None = None,
    head: SelectorLike | EllipsisType | None = ...,
) -> Pairs:
    """Llama as torchtitan initializes it: N(0.02), and N(1) for the embedding.

    What is left out is read from the model's computation. An embedding that is also
    the head is drawn as the head.

    Args:
        residual: Selects the kernels that write to the residual stream. In layer l,
            from 0, they get `0.02 / sqrt(2 * (l + 1))`. l is the number in the path,
            or the place in the stack. Left out, every two branches make a layer.
        head: Selects the output kernel, which gets `1 / sqrt(width)` cut at ±3 sigma.
            None if there is no such kernel.

    Returns:
        The rules.

    Examples:
        >>> layers = {"layers": [{"down": jnp.zeros((8, 4))}] * 2}
        >>> plan = jinit.plan(layers, jinit.recipes.llama(residual="**", head=None))
        >>> plan["layers/1/down"][0].std
        0.01
    """
    heads: Selector = EMBEDDINGS & where(head=True)
    if head is ...:
        heads = NeedsComputation(
            WEIGHTS & where(head=True), "the head", "head=, or head=None"
        )
    elif head is not None:
        heads = chosen("head", head, WEIGHTS)
    return [
        (_residual(residual), _BY_BRANCH if residual is None else BY_DEPTH),
        (heads, PerParam(_llama_head, "N(1/√width) within ±3σ")),
        (EMBEDDINGS, normal(1.0)),
        (KERNELS, normal(0.02)),
        *DEFAULTS,
    ]


@recipe(last_norm=optional_selector)
def resnet(*, last_norm: SelectorLike | None = None) -> Pairs:
    """Convolutions from N(sqrt(2 / fan_out)). Dense kernels stay as they are.

    The fan out is the true one. torchvision's ignores groups, and so is larger.

    Args:
        last_norm: Selects the last norm of each residual branch, whose scale starts at
            0 so that the block starts as the identity (Goyal et al., 2017).

    Returns:
        The rules.

    Examples:
        >>> conv = nnx.Conv(4, 8, (5, 5), rngs=nnx.Rngs(0))
        >>> round(jinit.plan(conv, jinit.recipes.resnet())["kernel"][0].std, 3)
        0.1
    """
    convolutions = where(role="kernel", layer=("conv", "conv_transpose"))
    rules: Pairs = [
        (convolutions | is_ambiguous_kernel, he_normal(mode="fan_out", truncated=False))
    ]
    if last_norm is not None:
        rules.append((chosen("last_norm", last_norm, NORM_SCALES), zeros))
    return [*rules, *DEFAULTS]


def is_ambiguous_kernel(part: Param) -> bool:
    """Might be a convolution, so it must raise rather than be passed over."""
    return part.role == "kernel" and part.fan_in is None and len(part.shape) > 2
