"""What a rule can do to a part, besides drawing it anew."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jinit._core.arguments import show
from jinit._core.distributions import Keep
from jinit._core.draws import Draw, Slot, Traits, draw_type
from jinit._core.errors import Scalar, check_number
from jinit._core.factory import bare, factory_with
from jinit._core.geometry import Geometry
from jinit._core.scheme import Action, Resolver, resolve
from jinit._params.param import Param
from jinit._random.precision import DType, working_dtype
from jinit._schemes.foreign import as_scheme, checked


class Chooser(Action):
    """An action that picks another for each part."""

    def chooser(self, matched: Callable[[], Sequence[Param]]) -> Callable[[Param], Any]:
        """The function of a part. `matched()` gives all that the rule selects."""
        raise NotImplementedError


@bare
def keep() -> Resolver:
    """Leaves a parameter as it is. In `init`, that is the model's own value."""
    return lambda weight, dtype: Keep()


@draw_type
class Blend(Draw):
    own = Traits("fc", is_random=False, reads_old=True)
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
def blend(init: Any, shrink: Scalar, perturb: Scalar) -> Resolver:
    """`shrink * old + perturb * new`, where `new` is drawn from `init`.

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


@dataclasses.dataclass(frozen=True, repr=False)
class PerParam(Chooser):
    function: Callable[[Param], Any]

    def chooser(self, matched: Callable[[], Sequence[Param]]) -> Callable[[Param], Any]:
        return self.function

    def __repr__(self) -> str:
        return f"per_param({show(self.function)})"


def per_param(f: Callable[[Param], Any]) -> Action:
    """An action chosen for each part: `f(param)` returns it.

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


def as_action(action: Any) -> Any:
    """The action itself, checked, or the scheme that it names."""
    return action if isinstance(action, Action) else checked(action)
