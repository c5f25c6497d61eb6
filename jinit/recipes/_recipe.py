"""What recipes are made of."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias

from jinit._core.arguments import freeze
from jinit._core.axes import Axes
from jinit._core.errors import in_context
from jinit._core.geometry import Geometry
from jinit._params.param import Param, spec_of
from jinit._rules.actions import Chooser
from jinit._rules.rules import Rule
from jinit._rules.selectors import Required, Selector, as_selector, where
from jinit._schemes.basic import ones, zeros

Pairs: TypeAlias = list[tuple[Any, Any]]

KERNELS = where(role=("kernel", "recurrent_kernel"))
WEIGHTS = where(role=("kernel", "recurrent_kernel", "embedding"))
EMBEDDINGS = where(role="embedding")
BIASES = where(role="bias")
NORM_SCALES = where(role="scale", layer="norm")
DEFAULTS: Pairs = [(BIASES, zeros), (NORM_SCALES, ones)]


@dataclasses.dataclass(frozen=True, repr=False)
class Formula(Chooser):
    """An action worked out for each part. Unlike a closure, it is equal by value."""

    text: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()

    def chooser(self, matched: Callable[[], Sequence[Param]]) -> Callable[[Param], Any]:
        return lambda part: self.function(part, *self.arguments)

    def __repr__(self) -> str:
        return f"<{self.text}>"


def kernel_of(part: Param) -> Geometry:
    """The kernel of a part's layer, or the error that says why it isn't known."""
    weight = spec_of(part).weight
    return Axes().apply(weight.kernel or weight)


def chosen(argument: str, selector: Selector, kind: Selector) -> Required:
    return Required(selector, kind, f"{argument}=")


def optional_selector(selector: Any) -> Selector | None:
    return None if selector is None else as_selector(selector)


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """The call that made a recipe's rules."""

    recipe: Callable[..., list[Rule]]
    arguments: dict[str, Any]
    rules: tuple[Rule, ...]


RECIPES: dict[str, Callable[..., list[Rule]]] = {}
_P = ParamSpec("_P")


def recipe(
    **coerce: Callable[[Any], Any],
) -> Callable[[Callable[_P, Pairs]], Callable[_P, list[Rule]]]:
    """Makes a recipe from a function that returns (selector, action) pairs.

    Each of `coerce` brings the argument of its name into the form that gets saved.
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
            origin = Origin(make, dict(bound.arguments), tuple(rules))
            for rule in rules:
                object.__setattr__(rule, "_origin", origin)
            return rules

        public = signature.replace(return_annotation=list[Rule])
        vars(make).update(__signature__=public, _coerce=coerce)
        make.__module__ = "jinit.recipes"
        RECIPES[build.__name__] = make
        return make

    return decorate


def takes_selector(make: Callable[..., list[Rule]], argument: str) -> bool:
    return vars(make)["_coerce"].get(argument) in (as_selector, optional_selector)
