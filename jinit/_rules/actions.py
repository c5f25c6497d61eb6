"""What a rule can do to a part, besides drawing it anew."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import jax
import numpy as np

from jinit._core.arguments import show
from jinit._core.distributions import Keep
from jinit._core.draws import Draw, Slot, Traits, draw_type
from jinit._core.errors import Scalar, check_number
from jinit._core.factory import bare, factory_with
from jinit._core.geometry import Geometry
from jinit._core.scheme import Action, InitializerLike, Resolver, Scheme, resolve
from jinit._params.param import Param, spec_of
from jinit._random.precision import DType, working_dtype
from jinit._schemes.basic import constant, ones, zeros
from jinit._schemes.foreign import as_scheme, checked

ActionLike: TypeAlias = Action | InitializerLike


@bare
def keep() -> Resolver:
    """Leaves a parameter as it is. In `init`, that is the model's own value.

    Examples:
        >>> jinit.reinit(key, {"a": jnp.ones(1)}, [("a", jinit.keep)])
        {'a': Array([1.], dtype=float32)}
    """
    return lambda weight, dtype: Keep()


@draw_type
class Blend(Draw):
    own_traits = Traits("fc", is_random=False, reads_old=True)
    inner: Draw
    shrink: Scalar
    perturb: Scalar

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        noise = slot.times(self.inner.sample(key, slot.widened()), self.perturb)
        return slot.finish(
            slot.times(slot.old.astype(slot.working), self.shrink) + noise
        )

    def children(self) -> tuple[Draw, ...]:
        return (self.inner,)


@factory_with(init=checked)
def blend(init: ActionLike, shrink: Scalar, perturb: Scalar) -> Resolver:
    """`shrink * old + perturb * new`, where `new` comes from `init`.

    Args:
        init: An initializer, or `copy_from(...)` to average two models. Batch
            statistics then get the mean with the same weights.
        shrink: The factor on the present values.
        perturb: The factor on the new ones.

    Returns:
        An action for a rule.

    Examples:
        >>> rules = {"w": jinit.blend(jinit.ones, shrink=0.5, perturb=0.1)}
        >>> jinit.reinit(key, {"w": jnp.full(2, 4.0)}, rules)
        {'w': Array([2.1, 2.1], dtype=float32)}

    Reference: Ash and Adams, 2020.
    """
    inner = as_scheme(init)
    check_number("shrink", shrink)
    check_number("perturb", perturb)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        return Blend(
            resolve(inner, weight, working_dtype(dtype)), shrink * 1.0, perturb * 1.0
        )

    return resolver


@dataclasses.dataclass(frozen=True)
class Explained(Action):
    """What a `PerParam` chose for a part, with a reason for the plan to show."""

    action: ActionLike
    reason: str


class ModelView:
    """The model as one rule sees it, for an action that depends on more than a part."""

    def __init__(
        self,
        selector: Callable[[Param], bool],
        parts: Iterable[Param],
        leaves: Mapping[str, Param],
    ) -> None:
        self._selector, self._unread = selector, parts
        self._surveys: dict[Callable[[ModelView], object], object] = {}
        self.leaves = leaves  # as `describe` gives them

    @functools.cached_property
    def parts(self) -> list[Param]:
        return list(self._unread)

    @property
    def matched(self) -> list[Param]:
        return list(filter(self._selector, self.parts))

    def surveyed(self, survey: Callable[["ModelView"], object]) -> object:
        if survey not in self._surveys:
            self._surveys[survey] = survey(self)
        return self._surveys[survey]


@dataclasses.dataclass(frozen=True, repr=False)
class PerParam(Action):
    """The action `function(part, *arguments)`. Unlike a closure, it is equal by value.

    `survey` looks at the whole model once, and its result is a last argument.
    """

    function: Callable[..., ActionLike]
    text: str | None = None
    arguments: tuple[object, ...] = ()
    survey: Callable[[ModelView], object] | None = None

    def choose(self, part: Param, scope: ModelView) -> ActionLike:
        surveyed = [scope.surveyed(self.survey)] if self.survey else []
        action = as_action(self.function(part, *self.arguments, *surveyed))
        return action.choose(part, scope) if isinstance(action, PerParam) else action

    def __repr__(self) -> str:
        return f"<{self.text}>" if self.text else f"per_param({show(self.function)})"


def per_param(f: Callable[[Param], ActionLike]) -> Action:
    """An action chosen for each part.

    Args:
        f: Maps a part's `Param` to its initializer, or to any other action.

    Returns:
        An action for a rule.

    Examples:
        >>> def like_torch(param):
        ...     bound = param.fan_in**-0.5
        ...     return jinit.uniform(low=-bound, high=bound)
        >>> params = {"kernel": jnp.zeros((4, 3)), "bias": jnp.zeros(3)}
        >>> jinit.plan(params, {"bias": jinit.per_param(like_torch)})["bias"][0].action
        uniform(low=-0.5, high=0.5)
    """
    if not callable(f):
        raise TypeError(f"per_param needs a function of a Param, but got {f!r}.")
    return PerParam(f)


def effective(part: Param, value: Scalar | np.ndarray) -> Scheme:
    """The constant to store, so that the model sees `value` where it uses the part."""
    cell = spec_of(part).cell
    if cell is None and not part.offset:
        return constant(value)
    return constant((value - part.offset) / (cell.biases if cell else 1))


def as_effective(part: Param, action: ActionLike) -> ActionLike:
    """A recipe's 0 or 1 is what the model should see, whatever it adds to a scale."""
    if part.offset and part.role == "scale" and action in (zeros, ones):
        return effective(part, int(action == ones))
    return action


def as_action(action: ActionLike) -> ActionLike:
    """The action itself, checked, or the scheme that it names."""
    return action if isinstance(action, Action) else checked(action)
