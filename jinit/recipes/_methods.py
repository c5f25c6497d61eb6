"""Initializations that belong to a method: PPO, Fixup and SIREN."""

import math
from collections import defaultdict
from collections.abc import Mapping

from jinit._core.errors import Scalar, bullets, check_number
from jinit._core.scheme import Scheme
from jinit._params.param import Param, context_of, spec_of
from jinit._rules.actions import ModelView, PerParam
from jinit._rules.for_recipes import NeedsComputation
from jinit._rules.selectors import SelectorLike, where
from jinit._schemes.basic import uniform, zeros
from jinit._schemes.orthogonal import orthogonal
from jinit._schemes.presets import he_normal
from jinit._schemes.scaling import variance_scaling
from jinit.recipes._depth import branch_count
from jinit.recipes._recipe import (
    DEFAULTS,
    HEAD_KERNELS,
    KERNELS,
    RESIDUAL_KERNELS,
    WEIGHTS,
    Pairs,
    chosen,
    fans_of,
    optional_selector,
    recipe,
    width_of,
    within_inverse_root,
)

_POLICY, _VALUE, _TRUNK = orthogonal(0.01), orthogonal(1.0), orthogonal(math.sqrt(2))
_CELLS = where(layer=("lstm", "gru", "rnn"))


def _head_widths(scope: ModelView) -> dict[str, int]:
    return {part.path: width_of(part) for part in scope.matched if part.head}


def _by_head(part: Param, widths: Mapping[str, int]) -> Scheme:
    if widths and not part.head:
        return _VALUE if _CELLS(part) else _TRUNK
    if len(widths) == 2 and list(widths.values()).count(1) == 1:
        return _VALUE if widths[part.path] == 1 else _POLICY
    heads = [f"{path}, of width {width}" for path, width in widths.items()]
    raise ValueError(
        "Select a head by policy= or value=. That can be left out only for two heads, "
        "of which one has a single output. The heads are:"
        + bullets(heads or ["none found"], 10)
    )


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
    if policy is None and value is None:
        every = NeedsComputation(KERNELS, "the heads", "policy= and value=")
        text = "orthogonal: √2, policy 0.01, value and cells 1"
        return [(every, PerParam(_by_head, text, survey=_head_widths)), *DEFAULTS]
    given: Pairs = []
    found: Pairs = []
    for name, own, draw in (("policy", policy, _POLICY), ("value", value, _VALUE)):
        if own is None:
            found.append(
                (NeedsComputation(HEAD_KERNELS, f"the {name} head", f"{name}="), draw)
            )
        else:
            given.append((chosen(name, own, KERNELS), draw))
    return [*given, *found, (KERNELS & _CELLS, _VALUE), (KERNELS, _TRUNK), *DEFAULTS]


def _branch_factors(scope: ModelView) -> dict[int | None, float]:
    """For each branch of m kernels, the factor B^(-1/(m - 1)) on their variance."""
    kernels: dict[int | None, set[object]] = defaultdict(set)
    for part in filter(KERNELS, scope.parts):
        if part.depth is not None and (site := context_of(part)):
            # The experts of one leaf are at one level, and so count once.
            kernels[part.depth].add((part.path, spec_of(part).share, site.level))
    count = max(branch_count(scope), 1)
    return {n: count ** (-1 / max(len(own) - 1, 1)) for n, own in kernels.items()}


def _inside_branch(part: Param, factors: Mapping[int | None, float]) -> Scheme:
    return variance_scaling(2 * factors[part.depth], "fan_in", "normal")


def is_in_a_branch(part: Param) -> bool:
    return part.depth is not None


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
    scaled = PerParam(_inside_branch, "He/B^(1/(2m - 2))", survey=_branch_factors)
    return [
        (
            NeedsComputation(
                RESIDUAL_KERNELS | HEAD_KERNELS, "the branches and the head"
            ),
            zeros,
        ),
        (KERNELS & is_in_a_branch, scaled),
        (WEIGHTS, he_normal(truncated=False)),
        *DEFAULTS,
    ]


def _sine_kernel(part: Param, omega: Scalar) -> Scheme:
    inputs, site = max(fans_of(part)[0], 1), context_of(part)
    is_first = site is not None and site.level == 1
    bound = 1 / inputs if is_first else math.sqrt(6 / inputs) / omega
    return uniform(low=-bound, high=bound)


def _sine_bias(part: Param) -> Scheme:
    return within_inverse_root(fans_of(part)[0])


def is_a_kernels_bias(part: Param) -> bool:
    return part.role == "bias" and part.layer != "norm" and part.fan_in is not None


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
    kernel = PerParam(_sine_kernel, "U(±√(6/fan_in)/ω), first U(±1/fan_in)", (omega,))
    return [
        (NeedsComputation(KERNELS, "which layer is the first"), kernel),
        (is_a_kernels_bias, PerParam(_sine_bias, "U(±1/√fan_in)")),
        *DEFAULTS,
    ]
