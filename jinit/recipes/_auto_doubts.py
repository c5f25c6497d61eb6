"""The plain stacks for which `auto` has no good start, so that it can say so."""

import operator
from collections.abc import Callable

from jinit._display.warnings import warn
from jinit._params.param import Param
from jinit._rules.actions import ModelView
from jinit.recipes._auto_gains import degree
from jinit.recipes._auto_survey import DEEP, Survey, site

_MOST_DEGREE = 6  # two squares in a row train, and three do not


def is_unread(part: Param) -> bool:
    """Whether a kernel's input comes through a function that can't be evaluated."""
    return "other" in site(part).sources


def _degree(part: Param, model: Survey) -> float:
    before = model.before(part)
    assert before is not None
    return degree(before, model.source_sizes(part), model.reading(part))


def _first_over(
    model: Survey,
    limit: float,
    own: Callable[[Param], float],
    combine: Callable[[float, float], float],
) -> Param | None:
    """The first kernel at which a total since the last norm reaches a limit."""
    totals: dict[int, float] = {}
    for part in model.kernels:
        earlier = [totals[n] for n in site(part).feeders if n in totals]
        total = own(part)
        if earlier and {*site(part).sources} <= {"kernel", "other"}:
            total = combine(total, max(earlier))
        if total >= limit:
            return part
        totals[site(part).order] = total
    return None


def checked_survey(scope: ModelView) -> Survey:
    model = Survey(scope)

    def power(part: Param) -> float:
        return _degree(part, model) if {*site(part).sources} == {"kernel"} else 1.0

    def guesses(part: Param) -> float:
        return is_unread(part) and len(site(part).feeders) == 1

    if part := _first_over(model, _MOST_DEGREE, power, operator.mul):
        warn(
            f"recipes.auto() has no stable start for the layers up to {part.path!r}. "
            "Their activations grow faster than their inputs, so training will likely "
            "diverge. Add norms or residual branches, or give gates a bias."
        )
    if part := _first_over(model, DEEP, guesses, operator.add):
        warn(
            "recipes.auto() can't evaluate the activations of the layers up to "
            f"{part.path!r}, so "
            "their signal may fade or grow. It can for an elementwise function whose "
            "parameters each start at one number. Check the start with "
            "jinit.diagnose, or set it from data with jinit.lsuv."
        )
    return model
