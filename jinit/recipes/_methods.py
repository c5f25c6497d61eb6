"""The initializations of PPO, Fixup and SIREN. Each recipe's helpers follow it.

A *part* is a parameter, or one layer, gate or projection of a leaf that holds several.
`PerParam(function, text, arguments, survey)` calls `function(part, *arguments)` for
each. A `survey` looks at the whole model once, and its result is one more argument.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping

from jinit._core.errors import Scalar, bullets, check_number
from jinit._core.scheme import Scheme
from jinit._params.param import Param
from jinit._rules.actions import ModelView, PerParam
from jinit._rules.for_recipes import NeedsComputation
from jinit._rules.selectors import SelectorLike
from jinit._schemes.basic import uniform, zeros
from jinit._schemes.orthogonal import orthogonal
from jinit._schemes.presets import he_normal
from jinit._schemes.scaling import variance_scaling
from jinit.recipes._recipe import (
    CELLS,
    DEFAULTS,
    HEAD_KERNELS,
    KERNELS,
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

_PPO_TRUNK = orthogonal(math.sqrt(2))
_PPO_POLICY = orthogonal(0.01)
_PPO_VALUE = orthogonal(1.0)
_PPO_CELL = orthogonal(1.0)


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
