"""What a rule can do to a part, besides drawing it anew.

`per_param` and `copy_from` are no schemes: they need to know which parameter they act
on. Yet they may stand inside one, as in `blend(copy_from(source), 0.5, 0.5)`. A plan
therefore swaps them for schemes with `replace_actions`, before it resolves the whole.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar, cast

import jax
import numpy as np

from jinit._core import registry
from jinit._core.arguments import show
from jinit._core.distributions import Keep
from jinit._core.draws import Draw, Slot, Traits, draw_type
from jinit._core.errors import Scalar, check_number
from jinit._core.factory import bare_with, factory_with
from jinit._core.geometry import Geometry, Shape
from jinit._core.scheme import (
    Action,
    Definition,
    InitializerLike,
    Resolver,
    Scheme,
    arguments_of,
    definition_of,
    resolve,
)
from jinit._params.param import Param
from jinit._random.precision import DType, working_dtype
from jinit._rules.selectors import blaming_the_user
from jinit._schemes.basic import constant, ones, zeros
from jinit._schemes.foreign import as_scheme, checked

_Kind = TypeVar("_Kind", bound=Action)
ActionLike: TypeAlias = Action | InitializerLike


@bare_with(lambda weight, dtype: Keep())
def keep() -> None:
    """Leaves a parameter as it is. In `init`, that is the model's own value.

    Examples:
        >>> jinit.reinit(key, {"a": jnp.ones(1)}, [("a", jinit.keep)])
        {'a': Array([1.], dtype=float32)}
    """


@draw_type
class Blend(Draw):
    """`shrink` times the present values, plus `perturb` times `inner`."""

    own_traits = Traits("fc", is_random=False, reads_old=True)
    inner: Draw
    shrink: Scalar
    perturb: Scalar

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        new = slot.times(self.inner.sample(key, slot.widened()), self.perturb)
        old = slot.times(slot.old.astype(slot.working), self.shrink)
        return slot.finish(old + new)


@factory_with(init=checked)
def blend(init: ActionLike, shrink: Scalar, perturb: Scalar) -> Resolver:
    """`shrink * old + perturb * new`, where `new` comes from `init`.

    Args:
        init: An initializer, or `copy_from(...)` to average two models. Batch
            statistics then get the mean with the same weights.
        shrink: The factor on the present values. An array, such as one number for
            each unit, broadcasts to each part.
        perturb: The factor on the new ones, likewise.

    Returns:
        An action for a rule.

    Examples:
        >>> rules = {"w": jinit.blend(jinit.ones, shrink=0.5, perturb=0.1)}
        >>> jinit.reinit(key, {"w": jnp.full(2, 4.0)}, rules)
        {'w': Array([2.1, 2.1], dtype=float32)}

    Reference: Ash and Adams, 2020.
    """
    inner = as_scheme(init)
    check_number("shrink", shrink, arrays=True)
    check_number("perturb", perturb, arrays=True)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        shapes = np.shape(shrink), np.shape(perturb)
        if np.broadcast_shapes(weight.shape, *shapes) != weight.shape:
            raise ValueError(
                f"shrink and perturb have the shapes {shapes}, which must broadcast to "
                f"{weight.shape}. For some layers or gates of a leaf, use jinit.masked."
            )
        new = resolve(inner, weight, working_dtype(dtype))
        return Blend(new, shrink * 1.0, perturb * 1.0)

    return resolver


@dataclasses.dataclass(frozen=True)
class Explained(Action):
    """What a `PerParam` chose for a part, with a reason for the plan to show."""

    action: ActionLike
    reason: str


class ModelView:
    """The model as one rule sees it, for an action that depends on more than a part.

    A module's own rule sees only that module. `leaves` are as `describe` gives them.
    """

    def __init__(self, parts: Iterable[Param], leaves: Mapping[str, Param]) -> None:
        self._lazy_parts = parts  # few rules ask for them
        self._surveys: dict[Callable[[ModelView], object], object] = {}
        self.leaves = leaves

    @functools.cached_property
    def parts(self) -> list[Param]:
        """Every part that the rule could match."""
        return list(self._lazy_parts)

    def surveyed(self, survey: Callable[["ModelView"], object]) -> object:
        """`survey(self)`, computed once."""
        if survey not in self._surveys:
            self._surveys[survey] = survey(self)
        return self._surveys[survey]


@dataclasses.dataclass(frozen=True, repr=False)
class PerParam(Action):
    """An action that is chosen for each part, by `function(part, *arguments)`.

    Unlike a closure, it is equal by value.

    Attributes:
        function: Returns the part's action.
        text: What it prints as, if that is not the function's name.
        arguments: Further arguments of `function`.
        survey: Looks at the whole model once. Its result is a last argument.
    """

    function: Callable[..., ActionLike]
    text: str | None = None
    arguments: tuple[object, ...] = ()
    survey: Callable[[ModelView], object] | None = None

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
    """The constant to store, so that with its offset the part acts as `value`."""
    return constant((value - part.offset) / part.bias_count)


def as_effective(part: Param, action: ActionLike) -> ActionLike:
    """Turns a recipe's `ones` into zeros for a scale that is used as `1 + scale`."""
    if part.offset and part.role == "scale" and action in (zeros, ones):
        return effective(part, 1 if action == ones else 0)
    return action


def as_action(action: ActionLike) -> ActionLike:
    """The action itself, checked, or the scheme that it names."""
    return action if isinstance(action, Action) else checked(action)


def choose_action(action: ActionLike, part: Param, model: ModelView) -> ActionLike:
    """`action`, with each `per_param` in it replaced by its choice for this part."""

    def choose(chooser: PerParam) -> ActionLike:
        arguments = chooser.arguments
        if chooser.survey:
            arguments += (model.surveyed(chooser.survey),)
        with blaming_the_user(chooser.function, part):
            chosen = as_action(chooser.function(part, *arguments))
        return choose_action(chosen, part, model)

    return cast(ActionLike, replace_actions(action, PerParam, choose))


def nested_actions(action: object) -> list[object]:
    """`action`, and the actions and functions among its arguments at any depth."""
    actions = [action]
    if isinstance(action, Scheme):
        for argument in jax.tree.leaves(arguments_of(action)):
            if callable(argument) or isinstance(argument, Action):
                actions += nested_actions(argument)
    return actions


def actions_in(action: object, kind: type[_Kind]) -> list[_Kind]:
    """The actions of one kind in `action`: itself, or its arguments at any depth."""
    return [inner for inner in nested_actions(action) if isinstance(inner, kind)]


def replace_actions(
    action: Any, kind: type[_Kind], replacement: Callable[[_Kind], ActionLike]
) -> Any:
    """`action`, rebuilt with a replacement for each of `actions_in(action, kind)`."""
    if isinstance(action, kind):
        return replacement(action)
    if not actions_in(action, kind):
        return action
    replace = functools.partial(replace_actions, kind=kind, replacement=replacement)
    factory = registry.lookup(definition_of(action).name)
    return factory(**jax.tree.map(replace, arguments_of(action)))


class ResolvedScheme(Scheme):
    """A draw that a plan has made already, in the role of a scheme.

    It prints as `label`. With a `shape`, it refuses a weight of any other.
    """

    __slots__ = ()

    def __init__(self, draw: Draw, label: str, shape: Shape | None = None) -> None:
        def resolver(weight: Geometry, dtype: DType) -> Draw:
            if shape not in (None, weight.shape):
                raise ValueError(
                    f"{label} fills a whole part, not one block or row of it."
                )
            return draw

        # The closure stands for the draw: two such schemes are never equal.
        super().__init__(Definition(resolver, label), {}, resolver)

    def __repr__(self) -> str:
        return definition_of(self).name
