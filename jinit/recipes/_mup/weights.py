"""muP's initial values.

The *base* is the narrow model, and m is how many times as many inputs a weight has in
the wide one. The *readout* is the output layer.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jinit._core.errors import check_flag, check_number
from jinit._core.geometry import Shape
from jinit._core.scheme import Scheme
from jinit._params.param import Param
from jinit._rules.actions import ModelView, PerParam
from jinit._rules.advice import HOW_TO_READ, NeedsComputation
from jinit._rules.selectors import SelectorLike
from jinit._schemes.basic import normal
from jinit.recipes._mup.growth import BaseComparison, described, read_base
from jinit.recipes._recipe import (
    DEFAULTS,
    EMBEDDINGS,
    KERNELS,
    WEIGHTS,
    Pairs,
    fans_of,
    must_match,
    optional_selector,
    recipe,
)

TRACED_KERNELS = NeedsComputation(KERNELS, "which kernel is the readout", "readout=")


def _read_base_factor(arguments: dict[str, Any]) -> None:
    """Fills in `base_factor` from the base's computation, which is not saved."""
    factors = {
        path: leaf.output_multiplier
        for path, leaf in described(arguments["base"]).items()
        if leaf.head and WEIGHTS(leaf) and not math.isclose(leaf.output_multiplier, 1)
    }
    if arguments["base_factor"] is None and factors:
        arguments["base_factor"] = factors


@recipe(complete=_read_base_factor, base=read_base, readout=optional_selector)
def mup(
    base: object,
    *,
    readout: SelectorLike | None = None,
    base_factor: float | Mapping[str, float] | None = None,
    check_readout: bool = True,
) -> Pairs:
    """muP's initialization, which at the base width is N(1/√fan_in) throughout.

    At m times that width, hidden kernels get the base std over √m. The readout,
    embeddings and tokens keep the base std. Train with `mup_multipliers`.

    That is right only if the model multiplies the readout's input or output by 1/m.
    So this raises unless the model's computation shows that factor.

    Args:
        base: The narrow model, its variables or its `describe`. Only shapes are kept.
            It may have another depth.
        readout: Selects the output layer's kernel. By default, the computation tells.
        base_factor: The fixed factor that the base already has on its readout, or one
            for each readout's path. The model's must be this over m. By default it is
            what the base's `describe` shows, or else 1.
        check_readout: False if you apply 1/m where the computation doesn't show it,
            such as in the loss.

    Returns:
        The rules.

    Examples:
        >>> def mlp(width):
        ...     hidden = [nn.Dense(width), lambda x: nn.relu(x) * 4 / width]
        ...     return nn.Sequential([*hidden, nn.Dense(2)])
        >>> x = jnp.ones((1, 16))
        >>> rules = jinit.recipes.mup(jinit.describe(mlp(4), x))
        >>> variables = jinit.init(key, mlp(4096), x, rules=rules)
        >>> round(float(variables["params"]["layers_2"]["kernel"].std()), 1)
        0.5
    """
    check_flag("check_readout", check_readout)
    base_shapes = read_base(base)
    if not isinstance(base_factor, Mapping):
        factor = 1.0 if base_factor is None else base_factor
        base_factor = dict.fromkeys(base_shapes, factor)
    for factor in base_factor.values():
        check_number("base_factor", factor, above=0)
    narrow = _BaseModel(
        frozenset(base_shapes.items()), frozenset(base_factor.items()), check_readout
    )

    if readout is None:
        text = "the base std/√m, or in the readout the base std"
        return [
            (EMBEDDINGS, PerParam(_by_place, "the base std", (narrow,), narrow)),
            (TRACED_KERNELS, PerParam(_by_place, text, (narrow,), narrow)),
            *DEFAULTS,
        ]
    readouts = must_match("readout", readout, WEIGHTS)
    return [
        (readouts, PerParam(_readout, "the base std", (narrow,), narrow)),
        (EMBEDDINGS, PerParam(_at_base_std, "the base std", survey=narrow)),
        (KERNELS, PerParam(_hidden, "the base std/√m", survey=narrow)),
        *DEFAULTS,
    ]


@dataclasses.dataclass(frozen=True)
class _BaseModel:
    """What `mup` knows of the base. Called on the wide model, it compares the two.

    Unlike a closure, it lets equal recipes compare equal.
    """

    shapes: frozenset[tuple[str, Shape]]
    readout_factors: frozenset[tuple[str, float]]
    checks_readout: bool

    def __call__(self, model: ModelView) -> BaseComparison:
        return BaseComparison(model.leaves, dict(self.shapes))


def _at_base_std(part: Param, comparison: BaseComparison) -> Scheme:
    """N(1/√fan_in), with the fan in that the part has in the base."""
    fan_in, _ = fans_of(part)
    widening = comparison.growth(part.path).of_inputs(part.role)
    return normal((fan_in / widening) ** -0.5)


def _hidden(part: Param, comparison: BaseComparison) -> Scheme:
    """N(1/√fan_in), which is the base's std over √m."""
    comparison.growth(part.path)  # raises if the base is another model
    fan_in, _ = fans_of(part)
    return normal(fan_in**-0.5)


def _readout(part: Param, base: _BaseModel, comparison: BaseComparison) -> Scheme:
    """The base's std. Raises unless the readout's factor is 1/m times the base's."""
    scheme = _at_base_std(part, comparison)
    widening = comparison.growth(part.path).of_inputs(part.role)
    if not base.checks_readout or widening == 1:
        return scheme
    need = (
        f"This readout is {widening:g} times as wide as the base's, so the model "
        f"must multiply its input by mup_multipliers(...).readout, {1 / widening:g}"
    )
    if not part.traced:
        raise ValueError(
            f"{need}. Only its computation shows whether it does. {HOW_TO_READ} Or "
            "vouch for it with check_readout=False."
        )
    base_factor = dict(base.readout_factors).get(comparison.partners[part.path], 1.0)
    ratio = part.output_multiplier / base_factor
    # The tolerance allows for a factor that is held in bfloat16.
    if not math.isclose(ratio, 1 / widening, rel_tol=0.01):
        raise ValueError(
            f"{need}. Its factor is {part.output_multiplier:g}, and the base's is "
            f"taken to be {base_factor:g}. If the base has another, pass "
            "base_factor=. If you apply the factor elsewhere, such as in the loss, "
            "pass check_readout=False."
        )
    return scheme


def _by_place(part: Param, base: _BaseModel, comparison: BaseComparison) -> Scheme:
    """The scheme for a kernel or an embedding, which may turn out to be the readout."""
    if comparison.growth(part.path).is_readout:
        return _readout(part, base, comparison)
    if part.role == "embedding":
        return _at_base_std(part, comparison)
    return _hidden(part, comparison)
