"""The initializations of well-known models and papers. A recipe's helpers follow it.

A *part* is a parameter, or one layer, gate or projection of a leaf that holds several.
`PerParam(function, text, arguments, survey)` calls `function(part, *arguments)` for
each. A `survey` looks at the whole model once, and its result is one more argument.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from types import EllipsisType

from jinit._core.errors import (
    Scalar,
    bullets,
    check_count,
    check_flag,
    check_number,
    is_integer,
)
from jinit._core.scheme import Scheme
from jinit._jax.tracers import is_traced
from jinit._params.param import Param
from jinit._rules.actions import ActionLike, ModelView, PerParam
from jinit._rules.advice import HOW_TO_READ, NeedsComputation
from jinit._rules.selectors import Selector, SelectorLike, where
from jinit._schemes.basic import normal, truncated_normal, uniform, zeros
from jinit._schemes.orthogonal import orthogonal
from jinit._schemes.presets import glorot_uniform, he_normal, lecun_normal
from jinit._schemes.scaling import variance_scaling
from jinit.recipes._recipe import (
    BIASES,
    CELLS,
    DEFAULTS,
    EMBEDDINGS,
    HEAD_KERNELS,
    KERNELS,
    NORM_SCALES,
    QUERIES,
    RESIDUAL_KERNELS,
    WEIGHTS,
    Pairs,
    branch_count,
    fans_of,
    must_match,
    optional_selector,
    recipe,
    width_of,
    within_inverse_root,
)

_ATTENTION = where(projection=("query", "key", "value", "output"))
_FEED_FORWARD = where(projection=("up", "down"))
_PPO_TRUNK = orthogonal(math.sqrt(2))
_PPO_POLICY = orthogonal(0.01)
_PPO_VALUE = orthogonal(1.0)
_PPO_CELL = orthogonal(1.0)


@recipe()
def bert(stddev: Scalar = 0.02, truncated: bool = False) -> Pairs:
    """Kernels and embeddings from N(stddev).

    Args:
        stddev: The std before any cut, at most 1.
        truncated: Whether to cut at ±2 sigma, as the original does.

    Returns:
        The rules.

    Examples:
        >>> jinit.recipes.bert()[-2]
        Rule(where(role='bias'), zeros, optional=True, fallback=True)
    """
    check_flag("truncated", truncated)
    check_number("stddev", stddev, at_least=0)
    # gpt2(12) means 12 layers, so bert(12) is an easy slip.
    if not is_traced(stddev) and (stddev > 1 or (is_integer(stddev) and stddev)):
        raise ValueError(
            f"stddev={stddev} is the weights' standard deviation, usually 0.02. This "
            "recipe needs no number of layers: write bert()."
        )
    init = truncated_normal(stddev) if truncated else normal(stddev)
    return [(WEIGHTS, init), *DEFAULTS]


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

    residuals: Selector = NeedsComputation(
        RESIDUAL_KERNELS, "the residual kernels", instead="residual="
    )
    if residual is not None:
        residuals = must_match("residual", residual, KERNELS)

    scaled: ActionLike = PerParam(
        _gpt2_residual, f"N({stddev}/√branches)", (stddev,), survey=branch_count
    )
    if num_layers is not None:
        check_count("num_layers", num_layers)
        scaled = normal(stddev / math.sqrt(2 * num_layers))

    return [(residuals, scaled), (WEIGHTS, plain), *DEFAULTS]


def _gpt2_residual(part: Param, stddev: Scalar, branches: int) -> Scheme:
    """N(stddev/√branches), which keeps the stream's size the same at any depth."""
    if not branches:
        raise ValueError(
            f"No residual branch is known. Give the recipe num_layers=. {HOW_TO_READ}"
        )
    return normal(stddev / math.sqrt(branches))


@recipe(residual=optional_selector, head=optional_selector)
def llama(
    *,
    residual: SelectorLike | None = None,
    head: SelectorLike | EllipsisType | None = ...,
) -> Pairs:
    """Llama as torchtitan 0.1 to 0.3 start it: N(0.02), and N(1) for the embedding.

    It needs the model's computation, in which every two branches make a layer. An
    embedding that is also the head is drawn as the head.

    Args:
        residual: Selects the kernels that get `0.02 / sqrt(2 * (l + 1))` in layer l,
            from 0. By default, those that write to the residual stream. The ungated up
            projection of a gated unit such as SwiGLU gets the same in either case.
        head: Selects the output kernel, which gets `1 / sqrt(width)` cut at ±3 sigma.
            By default, the computation tells. None if there is no such kernel.

    Returns:
        The rules.

    Examples:
        >>> def forward(w, x):
        ...     for n in range(4):
        ...         x += jax.nn.silu(x @ w["up"][n]) @ w["down"][n]
        ...     return x
        >>> w = {"up": jnp.zeros((4, 2, 8)), "down": jnp.zeros((4, 8, 2))}
        >>> layers = jinit.describe(w, jnp.ones((1, 2)), forward=forward)
        >>> plan = jinit.plan(w, jinit.recipes.llama(), layers=layers)
        >>> [round(part.std, 3) for part in plan["down"]]
        [0.014, 0.014, 0.01, 0.01]
    """
    residuals = RESIDUAL_KERNELS
    if residual is not None:
        residuals = must_match("residual", residual, KERNELS)

    if head is ...:
        heads = WEIGHTS & where(head=True)
    elif head is None:
        heads = EMBEDDINGS & where(head=True)
    else:
        heads = must_match("head", head, WEIGHTS)

    text = "in a gated unit N(0.02/√(2(layer + 1)))"
    return [
        (residuals, PerParam(_llama_residual, "N(0.02/√(2(layer + 1)))")),
        (heads, PerParam(_llama_head, "N(1/√width) within ±3σ")),
        (KERNELS & is_a_linear_up, PerParam(_llama_up, text, survey=_gated_branches)),
        (EMBEDDINGS, normal(1.0)),
        (NeedsComputation(KERNELS, "the layers' numbers"), normal(0.02)),
        *DEFAULTS,
    ]


def _llama_residual(part: Param) -> Scheme:
    """A normal that narrows with the number of the kernel's layer."""
    if part.depth is None:
        raise ValueError(
            "This kernel is in no residual branch, so it has no layer number. Leave it "
            "out of residual=, or pass param.replace(depth=...) in layers=."
        )
    layer = part.depth // 2
    return normal(0.02 / math.sqrt(2 * (layer + 1)))


def is_a_linear_up(part: Param) -> bool:
    """Whether it is an up projection whose output passes no nonlinearity."""
    return part.projection == "up" and not part.activated


def _gated_branches(model: ModelView) -> set[int | None]:
    """The branches with an activated up projection, which a linear one is gated by."""
    return {part.depth for part in model.parts if part.activated}


def _llama_up(part: Param, gated_branches: set[int | None]) -> Scheme:
    """Beside a gate, a linear up projection narrows as the residual kernels do."""
    return _llama_residual(part) if part.depth in gated_branches else normal(0.02)


def _llama_head(part: Param) -> Scheme:
    """N(1/√width), cut at three standard deviations."""
    width, _ = fans_of(part)
    return truncated_normal(width**-0.5, lower=-3, upper=3)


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
    heads = NeedsComputation(HEAD_KERNELS, "the head, the blocks and the tokens")
    return [
        (heads, zeros),
        (KERNELS & (_ATTENTION | _FEED_FORWARD), glorot_uniform()),
        (KERNELS, lecun_normal()),
        (EMBEDDINGS & is_one_token, zeros),
        (EMBEDDINGS, normal(0.02)),
        (BIASES & _FEED_FORWARD, normal(1e-6)),
        *DEFAULTS,
    ]


def is_one_token(part: Param) -> bool:
    """Whether it is a single learned token, rather than a row for each position."""
    return part.layer == "token" and math.prod(part.shape) == part.fan_out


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
    text = "N(1/√fan_in), for queries over √head size"
    return [
        (KERNELS, PerParam(_t5_kernel, text, survey=_queries_are_known)),
        (EMBEDDINGS, PerParam(_t5_embedding, "N(1)", survey=_width_by_head_count)),
        *DEFAULTS,
    ]


def _queries_are_known(model: ModelView) -> bool:
    """Whether the computation was read, or else stock layers show the queries."""
    return any(part.traced or QUERIES(part) for part in model.parts)


def _t5_kernel(part: Param, queries_are_known: bool) -> Scheme:
    """N(1/√fan_in). A query also takes the 1/√d that T5's attention leaves out."""
    if not queries_are_known:
        raise ValueError(
            f"Only the model's computation tells the queries here. {HOW_TO_READ}"
        )
    divisor, _ = fans_of(part)
    if QUERIES(part):
        divisor *= _known_head_size(part)
    return normal(max(divisor, 1) ** -0.5)


def _known_head_size(query: Param) -> int:
    """The query's head size, or an error that says how to make it known."""
    if query.head_size is None:
        raise ValueError(f"The size of an attention head is not known. {HOW_TO_READ}")
    return query.head_size


def _width_by_head_count(model: ModelView) -> dict[float, float]:
    """The width of the model, for each number of heads that its attention has."""
    widths = {}
    for query in filter(QUERIES, model.parts):
        width, outputs = fans_of(query)
        widths[outputs / _known_head_size(query)] = width
    return widths


def _t5_embedding(part: Param, width_by_head_count: Mapping[float, float]) -> Scheme:
    """N(1), except for a tied head and for a table of relative positions."""
    _, columns = fans_of(part)
    if part.head:
        # T5 divides the input of a tied head by √width. If this model doesn't, the
        # table must be that much smaller.
        return normal(1 / max(1, part.output_multiplier * columns**0.5))
    # A table of relative positions has a column for each attention head.
    if columns in width_by_head_count and columns not in width_by_head_count.values():
        return normal(width_by_head_count[columns] ** -0.5)
    return normal(1.0)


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
    by_fan_out = he_normal(mode="fan_out", truncated=False)
    pairs: Pairs = [(convolutions | is_ambiguous_kernel, by_fan_out)]
    if last_norm is not None:
        pairs.append((must_match("last_norm", last_norm, NORM_SCALES), zeros))
    return [*pairs, *DEFAULTS]


def is_ambiguous_kernel(part: Param) -> bool:
    """Whether its axes are unknown, and it might be a convolution's kernel.

    `resnet` selects these so that the scheme raises, rather than skip them in silence.
    """
    return part.role == "kernel" and part.fan_in is None and len(part.shape) > 2


@recipe(policy=optional_selector, value=optional_selector)
def ppo(
    *, policy: SelectorLike | None = None, value: SelectorLike | None = None
) -> Pairs:
    """Orthogonal kernels for an actor and a critic, so that the policy starts uniform.

    The scale is √2 in the trunk, 0.01 in the policy head, and 1 in the value head and
    in cells. Of two heads, the one with a single output is the value. If one of the
    arguments is given, all other heads are of the other kind. Embeddings stay.

    Args:
        policy: Selects the kernels of the policy head.
        value: Selects the kernels of the value head.

    Returns:
        The rules.

    Examples:
        >>> heads = {"pi": jnp.zeros((4, 4)), "v": jnp.zeros((4, 1))}
        >>> rules = jinit.recipes.ppo(policy="pi", value="v")
        >>> jinit.plan(heads, rules)["pi"][0].action
        orthogonal(scale=0.01)
    """
    # A kind of head that isn't selected takes all the heads that remain.
    heads: Pairs
    if policy is not None and value is not None:
        heads = [
            (must_match("policy", policy, KERNELS), _PPO_POLICY),
            (must_match("value", value, KERNELS), _PPO_VALUE),
        ]
    elif policy is not None:
        heads = [
            (must_match("policy", policy, KERNELS), _PPO_POLICY),
            (NeedsComputation(HEAD_KERNELS, "the value head", "value="), _PPO_VALUE),
        ]
    elif value is not None:
        heads = [
            (must_match("value", value, KERNELS), _PPO_VALUE),
            (NeedsComputation(HEAD_KERNELS, "the policy head", "policy="), _PPO_POLICY),
        ]
    else:
        kernels = NeedsComputation(KERNELS, "the heads", "policy= and value=")
        text = "orthogonal: √2, policy 0.01, value and cells 1"
        return [(kernels, PerParam(_ppo_kernel, text, survey=_head_widths)), *DEFAULTS]
    return [*heads, (KERNELS & CELLS, _PPO_CELL), (KERNELS, _PPO_TRUNK), *DEFAULTS]


def _head_widths(model: ModelView) -> dict[str, int]:
    """The number of outputs of each head, by the path of its kernel."""
    return {part.path: width_of(part) for part in model.parts if HEAD_KERNELS(part)}


def _ppo_kernel(part: Param, head_widths: Mapping[str, int]) -> Scheme:
    """A kernel's scheme, where only their widths tell the two heads apart."""
    if head_widths and not part.head:
        return _PPO_CELL if CELLS(part) else _PPO_TRUNK
    widths = list(head_widths.values())
    if len(widths) == 2 and widths.count(1) == 1:
        return _PPO_VALUE if head_widths[part.path] == 1 else _PPO_POLICY
    heads = [f"{path}, of width {width}" for path, width in head_widths.items()]
    raise ValueError(
        "Select a head by policy= or value=. That can be left out only for two heads, "
        "of which one has a single output. The heads are:"
        + bullets(heads or ["none found"], 10)
    )


@recipe()
def fixup() -> Pairs:
    """Lets a deep residual network train without norms. It needs the computation.

    Residual kernels and the head are 0. Of B branches, one with m kernels has the
    others He-normal times B^(-1/(2m - 2)). All other weights are He-normal. Fixup's
    scalar multipliers and biases are the model's own, and stay.

    Returns:
        The rules.

    Examples:
        >>> def forward(w, x):
        ...     return x + jax.nn.relu(x @ w[0]) @ w[1]
        >>> w, x = [jnp.ones((2, 2)), jnp.ones((2, 2))], jnp.ones((1, 2))
        >>> layers = jinit.describe(w, x, forward=forward)
        >>> forward(jinit.reinit(key, w, jinit.recipes.fixup(), layers=layers), x)
        Array([[1., 1.]], dtype=float32)

    Reference: Zhang et al., 2019.
    """
    ends = NeedsComputation(
        RESIDUAL_KERNELS | HEAD_KERNELS, "the branches and the head"
    )
    scaled = PerParam(_fixup_kernel, "He/B^(1/(2m - 2))", survey=_variance_factors)
    return [
        (ends, zeros),
        (KERNELS & is_in_a_branch, scaled),
        (WEIGHTS, he_normal(truncated=False)),
        *DEFAULTS,
    ]


def is_in_a_branch(part: Param) -> bool:
    """Whether it is in a residual branch."""
    return part.depth is not None


def _fixup_kernel(part: Param, factors: Mapping[int | None, float]) -> Scheme:
    """He-normal, with the variance scaled by the factor of the kernel's branch."""
    return variance_scaling(2 * factors[part.depth], "fan_in", "normal")


def _variance_factors(model: ModelView) -> dict[int | None, float]:
    """B^(-1/(m - 1)) for each of the B branches, where m counts its kernels."""
    branches = max(branch_count(model), 1)
    kernels_by_depth = defaultdict(set)
    for _, layer in itertools.groupby(
        model.parts, lambda part: (part.path, part.index)
    ):
        for number, part in enumerate(filter(KERNELS, layer)):
            # Each fused projection is a kernel, but a cell's gates are one together.
            # So are the experts of one leaf, which run side by side at one level.
            piece = 0 if part.gate else number
            kernels_by_depth[part.depth].add((part.path, piece, part.level))
    return {
        depth: branches ** (-1 / max(len(kernels) - 1, 1))
        for depth, kernels in kernels_by_depth.items()
    }


@recipe()
def siren(omega: Scalar = 30) -> Pairs:
    """For layers `sin(omega * (x @ kernel + bias))`. It needs the computation.

    A kernel that no other comes before is U(±1/fan_in), and the others are
    U(±√(6/fan_in)/omega). Biases are U(±1/√fan_in).

    Args:
        omega: The factor inside the sines after the first layer.

    Returns:
        The rules.

    Examples:
        >>> net = nn.Sequential([nn.Dense(6), lambda y: jnp.sin(30 * y), nn.Dense(1)])
        >>> variables = jinit.init(key, net, jnp.ones(2), rules=jinit.recipes.siren())
        >>> bool(abs(variables["params"]["layers_2"]["kernel"]).max() < 1 / 30)
        True

    Reference: Sitzmann et al., 2020.
    """
    check_number("omega", omega, above=0)
    kernels = NeedsComputation(KERNELS, "which layer is the first")
    text = "U(±√(6/fan_in)/ω), first U(±1/fan_in)"
    return [
        (kernels, PerParam(_siren_kernel, text, (omega,))),
        (is_a_kernels_bias, PerParam(_siren_bias, "U(±1/√fan_in)")),
        *DEFAULTS,
    ]


def _siren_kernel(part: Param, omega: Scalar) -> Scheme:
    """U(±1/fan_in) in the first layer, and U(±√(6/fan_in)/omega) in the others."""
    fan_in = max(fans_of(part)[0], 1)
    bound = 1 / fan_in if part.level == 1 else math.sqrt(6 / fan_in) / omega
    return uniform(low=-bound, high=bound)


def _siren_bias(part: Param) -> Scheme:
    """U(±1/√fan_in), as PyTorch's linear layer leaves it."""
    fan_in, _ = fans_of(part)
    return within_inverse_root(fan_in)


def is_a_kernels_bias(part: Param) -> bool:
    """Whether it is the bias of a layer with known fans, rather than of a norm."""
    return part.role == "bias" and part.layer != "norm" and part.fan_in is not None
