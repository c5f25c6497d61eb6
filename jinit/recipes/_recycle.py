"""`recycle`: ReDo, with the wiring that the model's computation shows."""

from collections.abc import Mapping
from typing import Any

from jax.typing import ArrayLike

from jinit._core.errors import in_context
from jinit._rules.actions import ActionLike
from jinit._rules.advice import NeedsComputation
from jinit._rules.masking import as_mask
from jinit._rules.recycling import WiredToUnits, recycling_action
from jinit._schemes.foreign import checked
from jinit._schemes.presets import lecun_normal
from jinit.recipes._recipe import Pairs, recipe

_LECUN_NORMAL = lecun_normal()


def _as_masks(masks: Any) -> dict[str, Any]:
    if not isinstance(masks, Mapping):
        raise TypeError(
            "masks must be a dict from kernels' paths to booleans, with the keys and "
            "shapes that jinit.activity returns."
        )
    checked_masks = {}
    for path, mask in masks.items():
        try:
            checked_masks[path] = as_mask(mask)
        except TypeError as error:
            raise in_context(error, f"masks[{path!r}]") from None
    return checked_masks


@recipe(is_whole=False, masks=_as_masks, init=checked)
def recycle(masks: Mapping[str, ArrayLike], init: ActionLike = _LECUN_NORMAL) -> Pairs:
    """Gives some units of dense and convolutional layers a new start, as ReDo does.

    Their incoming weights are redrawn, their biases and norms restart, and their
    outgoing weights become 0 in every layer that reads them. The wiring comes from the
    model's computation. Units that it can't follow are an error.

    Args:
        masks: By a kernel's path, True for each unit to recycle, in the shape that
            `jinit.activity` gives. They may be traced.
        init: The initializer of the incoming weights.

    Returns:
        A list of rules.

    Examples:
        >>> net, x = nn.Sequential([nn.Dense(2), nn.relu, nn.Dense(1)]), jnp.ones(3)
        >>> rules = jinit.recipes.recycle({"layers_0/kernel": [True, False]})
        >>> variables = jinit.init(key, net, x)
        >>> new = jinit.reinit(key, variables, rules, layers=jinit.describe(net, x))
        >>> new["params"]["layers_2"]["kernel"][:, 0] == 0
        Array([ True, False], dtype=bool)

    Reference: Sokar et al., 2023.
    """
    wired = WiredToUnits(masks)
    action = recycling_action(wired, init)
    return [(NeedsComputation(wired, "the units' wiring"), action)]
