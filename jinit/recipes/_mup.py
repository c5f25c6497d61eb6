"""The start of the maximal-update parametrization (Yang et al., 2022)."""

import dataclasses
from collections.abc import Mapping

from jinit._core.geometry import Shape
from jinit._core.scheme import Scheme
from jinit._params.param import Param
from jinit._rules.actions import ModelView, PerParam
from jinit._rules.for_recipes import NeedsComputation
from jinit._rules.selectors import SelectorLike
from jinit._schemes.basic import normal
from jinit.recipes._mup_base import Pairing, base_shapes
from jinit.recipes._recipe import (
    DEFAULTS,
    EMBEDDINGS,
    KERNELS,
    WEIGHTS,
    Pairs,
    chosen,
    fans_of,
    optional_selector,
    recipe,
)

UNTOLD_KERNELS = NeedsComputation(KERNELS, "which kernel is the readout", "readout=")


@dataclasses.dataclass(frozen=True)
class _Base:
    """A survey, which pairs the model's layers with these."""

    shapes: Mapping[str, Shape]

    def __hash__(self) -> int:
        return len(self.shapes)

    def __call__(self, scope: ModelView) -> Pairing:
        return Pairing(scope.leaves, self.shapes)


def _lecun(part: Param, at_base_width: bool, pairing: Pairing) -> Scheme:
    fan_in, _ = fans_of(part)
    widening = pairing.growth(part.path).inputs(part.role)
    return normal((fan_in / widening if at_base_width else fan_in) ** -0.5)


def _by_place(part: Param, pairing: Pairing) -> Scheme:
    return _lecun(part, pairing.growth(part.path).is_readout, pairing)


@recipe(base=base_shapes, readout=optional_selector)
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
    narrow = _Base(base_shapes(base))
    same = PerParam(_lecun, "the base std", (True,), narrow)
    if readout is None:
        text = "the base std/√m, or in the readout the base std"
        by_place = PerParam(_by_place, text, (), narrow)
        return [(EMBEDDINGS, same), (UNTOLD_KERNELS, by_place), *DEFAULTS]
    return [
        (chosen("readout", readout, WEIGHTS), same),
        (EMBEDDINGS, same),
        (KERNELS, PerParam(_lecun, "the base std/√m", (False,), narrow)),
        *DEFAULTS,
    ]
