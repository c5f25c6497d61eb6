"""What recipes are made of."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from types import EllipsisType
from typing import Any, ParamSpec, TypeAlias

from jinit._core.arguments import freeze
from jinit._core.axes import Axes
from jinit._core.errors import in_context
from jinit._core.geometry import Fans, Geometry
from jinit._core.scheme import Scheme
from jinit._params.param import Param
from jinit._rules.actions import ActionLike, ModelView
from jinit._rules.rules import Origin, Rule
from jinit._rules.selectors import Required, Selector, SelectorLike, as_selector, where
from jinit._schemes.basic import ones, uniform, zeros

Pairs: TypeAlias = list[tuple[SelectorLike, ActionLike]]

KERNELS = where(role=("kernel", "recurrent_kernel"))
WEIGHTS = where(role=("kernel", "recurrent_kernel", "embedding"))
RESIDUAL_KERNELS = KERNELS & where(residual=True)
HEAD_KERNELS = KERNELS & where(head=True)
EMBEDDINGS = where(role="embedding")
BIASES = where(role="bias")
NORM_SCALES = where(role="scale", layer="norm")
DEFAULTS: Pairs = [(BIASES, zeros), (NORM_SCALES, ones)]


def fans_of(part: Param) -> Fans:
    """The part's true fans, or the error that says why they aren't known."""
    if part.fan_in is None or part.fan_out is None:
        Axes().apply(Geometry(part.shape, in_tree=True))
    assert part.fan_in is not None
    assert part.fan_out is not None
    return part.fan_in, part.fan_out


def width_of(part: Param) -> int:
    """How many outputs a kernel or a bias has."""
    return math.prod(
        part.shape[axis] for axis in part.out_axis or range(len(part.shape))
    )


def within_inverse_root(size: float) -> Scheme:
    bound = size**-0.5 if size else 0.0
    return uniform(low=-bound, high=bound)


def whole_leaves(scope: ModelView) -> Mapping[str, Param]:
    return scope.leaves


def chosen(argument: str, selector: SelectorLike, kind: Selector) -> Required:
    return Required(as_selector(selector), kind, f"{argument}=")


def optional_selector(
    selector: SelectorLike | EllipsisType | None,
) -> Selector | EllipsisType | None:
    return selector if selector is None or selector is ... else as_selector(selector)


RECIPES: dict[str, Callable[..., list[Rule]]] = {}
_P = ParamSpec("_P")


def recipe(
    *,
    is_whole: bool = True,
    **coerce: Callable[[Any], Any],
) -> Callable[[Callable[_P, Pairs]], Callable[_P, list[Rule]]]:
    """Makes a recipe from a function that returns (selector, action) pairs.

    Each of `coerce` brings the argument of its name into the form that gets saved.
    One that `is_whole` warns of the weights that it can't place.
    """

    def decorate(build: Callable[_P, Pairs]) -> Callable[_P, list[Rule]]:
        signature = inspect.signature(build)

        @functools.wraps(build)
        def make(*args: _P.args, **kwargs: _P.kwargs) -> list[Rule]:
            try:
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                for name, value in bound.arguments.items():
                    bound.arguments[name] = coerce.get(name, freeze)(value)
                pairs = build(*bound.args, **bound.kwargs)
            except (TypeError, ValueError) as error:
                raise in_context(
                    error, f"recipes.{build.__name__}"
                ) from error.__cause__
            rules = [Rule(*pair, optional=True, fallback=True) for pair in pairs]
            Origin(make, dict(bound.arguments), tuple(rules), is_whole).stamp()
            return rules

        public = signature.replace(return_annotation=list[Rule])
        vars(make).update(__signature__=public, _coerce=coerce)
        make.__module__ = "jinit.recipes"
        RECIPES[build.__name__] = make
        return make

    return decorate


def takes_selector(make: Callable[..., list[Rule]], argument: str) -> bool:
    return vars(make)["_coerce"].get(argument) in (as_selector, optional_selector)
