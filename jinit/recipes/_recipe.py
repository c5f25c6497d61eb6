"""The `recipe` decorator, and the selectors and helpers that recipes share.

A recipe is a function that returns (selector, action) pairs. Where the action depends
on the layer, it is a `PerParam(function, text, arguments, survey)`. That calls
`function(part, *arguments)` for each part, and shows as `text` in the plan. If there is
a `survey`, it looks at the whole model once, and its result is one more argument. A
*part* is a parameter, or one layer, gate or projection of a leaf that holds several.

Selectors that are functions show in the plan by name, so theirs have no underscore.
"""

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
QUERIES = where(role="kernel", projection="query")
CELLS = where(layer=("lstm", "gru", "rnn"))
EMBEDDINGS = where(role="embedding")
BIASES = where(role="bias")
NORM_SCALES = where(role="scale", layer="norm")
DEFAULTS: Pairs = [(BIASES, zeros), (NORM_SCALES, ones)]

RECIPES: dict[str, Callable[..., list[Rule]]] = {}  # by the name in rule files
_Arguments = ParamSpec("_Arguments")


def recipe(
    *,
    is_whole: bool = True,
    complete: Callable[[dict[str, Any]], None] | None = None,
    **converters: Callable[[Any], Any],
) -> Callable[[Callable[_Arguments, Pairs]], Callable[_Arguments, list[Rule]]]:
    """Makes a recipe from a function that returns (selector, action) pairs.

    The pairs become optional fallback rules. They remember the call that made them, so
    a rule file holds just the recipe's name and arguments.

    Args:
        is_whole: Whether the recipe is for all of a model's weights. If so, it raises
            for those that it can't place.
        complete: Fills in arguments that follow from others, before those are
            converted. It gets them all in a dict, by name.
        **converters: For the argument of that name, a function that brings it into the
            form that gets saved.
    """

    def decorate(
        make_pairs: Callable[_Arguments, Pairs],
    ) -> Callable[_Arguments, list[Rule]]:
        signature = inspect.signature(make_pairs)

        @functools.wraps(make_pairs)
        def make_rules(
            *args: _Arguments.args, **kwargs: _Arguments.kwargs
        ) -> list[Rule]:
            """Brings the arguments into their saved form, and makes the rules."""
            try:
                call = signature.bind(*args, **kwargs)
                call.apply_defaults()
                if complete:
                    complete(call.arguments)
                for name, value in call.arguments.items():
                    call.arguments[name] = converters.get(name, freeze)(value)
                pairs = make_pairs(*call.args, **call.kwargs)
            except (TypeError, ValueError) as error:
                context = f"recipes.{make_pairs.__name__}"
                raise in_context(error, context) from error.__cause__
            rules = [Rule(*pair, optional=True, fallback=True) for pair in pairs]
            Origin(make_rules, dict(call.arguments), tuple(rules), is_whole).stamp()
            return rules

        public_signature = signature.replace(return_annotation=list[Rule])
        vars(make_rules).update(__signature__=public_signature, converters=converters)
        RECIPES[make_pairs.__name__] = make_rules
        return make_rules

    return decorate


def optional_selector(
    selector: SelectorLike | EllipsisType | None,
) -> Selector | EllipsisType | None:
    """The converter for an argument that is a selector, or else None or `...`."""
    if selector is None or selector is ...:
        return selector
    return as_selector(selector)


def takes_selector(make_rules: Callable[..., list[Rule]], argument: str) -> bool:
    """Whether this argument of a recipe is a selector, which rule files must parse."""
    return vars(make_rules)["converters"].get(argument) is optional_selector


def must_match(argument: str, selector: SelectorLike, among: Selector) -> Selector:
    """The user's selector, narrowed to `among`. It raises if it matches nothing."""
    return Required(as_selector(selector), among, f"{argument}=")


def whole_leaves(model: ModelView) -> Mapping[str, Param]:
    """A survey that gives each path's leaf, as `describe` does."""
    return model.leaves


def branch_count(model: ModelView) -> int:
    """How many branches write to the stream. A shared one counts each time it runs."""
    calls_by_branch = {
        part.depth: part.calls
        for part in model.parts
        if RESIDUAL_KERNELS(part) and part.depth is not None
    }
    return sum(calls_by_branch.values())


def fans_of(part: Param) -> Fans:
    """The part's true fans, or the error that says why they aren't known."""
    if part.fan_in is None or part.fan_out is None:
        # A weight without axes makes this raise the same error as any scheme would.
        return Axes().fans(Geometry(part.shape, in_tree=True))
    return part.fan_in, part.fan_out


def width_of(part: Param) -> int:
    """How many outputs a kernel or a bias has."""
    output_axes = part.out_axis or range(len(part.shape))
    return math.prod(part.shape[axis] for axis in output_axes)


def within_inverse_root(size: float) -> Scheme:
    """U(±1/√size). A layer without inputs gets zeros."""
    bound = size**-0.5 if size else 0.0
    return uniform(low=-bound, high=bound)
