"""muP's initial values."""

import dataclasses

from jinit._core.geometry import Shape
from jinit._core.scheme import Scheme
from jinit._params.param import Param
from jinit._rules.actions import ModelView, PerParam
from jinit._rules.for_recipes import NeedsComputation
from jinit._rules.selectors import SelectorLike
from jinit._schemes.basic import normal
from jinit.recipes._mup.growth import BaseComparison, read_base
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


@recipe(base=read_base, readout=optional_selector)
def mup(base: object, *, readout: SelectorLike | None = None) -> Pairs:
    """muP's initialization, which at the base width is N(1/√fan_in) throughout.

    At m times that width, hidden kernels get the base std over √m. The readout,
    embeddings and tokens keep the base std. Train with `mup_multipliers`.

    Args:
        base: The narrow model, its variables or its `describe`. Only shapes are kept.
            It may have another depth.
        readout: Selects the output layer's kernel. By default, the computation tells.

    Returns:
        The rules.

    Examples:
        >>> def mlp(width):
        ...     return nn.Sequential([nn.Dense(width), nn.relu, nn.Dense(2)])
        >>> x = jnp.ones((1, 16))
        >>> rules = jinit.recipes.mup(jinit.describe(mlp(4), x))
        >>> variables = jinit.init(key, mlp(4096), x, rules=rules)
        >>> round(float(variables["params"]["layers_2"]["kernel"].std()), 1)
        0.5
    """
    compare = _CompareWithBase(frozenset(read_base(base).items()))
    at_base_std = PerParam(_at_base_std, "the base std", survey=compare)
    if readout is None:
        text = "the base std/√m, or in the readout the base std"
        by_place = PerParam(_kernel, text, (True,), survey=compare)
        return [(EMBEDDINGS, at_base_std), (TRACED_KERNELS, by_place), *DEFAULTS]
    return [
        (must_match("readout", readout, WEIGHTS), at_base_std),
        (EMBEDDINGS, at_base_std),
        (KERNELS, PerParam(_kernel, "the base std/√m", (False,), survey=compare)),
        *DEFAULTS,
    ]


@dataclasses.dataclass(frozen=True)
class _CompareWithBase:
    """A survey of the model. Unlike a closure, it lets equal recipes compare equal."""

    base_shapes: frozenset[tuple[str, Shape]]

    def __call__(self, model: ModelView) -> BaseComparison:
        return BaseComparison(model.leaves, dict(self.base_shapes))


def _at_base_std(part: Param, comparison: BaseComparison) -> Scheme:
    """N(1/√fan_in), with the fan in that the part has in the base."""
    fan_in, _ = fans_of(part)
    widening = comparison.growth(part.path).of_inputs(part.role)
    return normal((fan_in / widening) ** -0.5)


def _kernel(part: Param, may_be_readout: bool, comparison: BaseComparison) -> Scheme:
    """N(1/√fan_in), which is the base's std over √m. A readout keeps the base's."""
    fan_in, _ = fans_of(part)
    if comparison.growth(part.path).is_readout and may_be_readout:
        return _at_base_std(part, comparison)
    return normal(fan_in**-0.5)
