"""What every recipe says when it knows too little of a model."""

import dataclasses
from collections.abc import Iterable, Sequence

from jinit._core.errors import bullets
from jinit._display.warnings import warn
from jinit._params.param import Param, spec_of
from jinit._rules.advice import HOW_TO_READ
from jinit._rules.planned import PlannedLeaf, PlannedPart
from jinit._rules.rules import Rule, origin_of
from jinit._rules.selectors import Selector


@dataclasses.dataclass(frozen=True, repr=False)
class NeedsComputation(Selector):
    """A recipe's selector that is an error where no computation was read."""

    selector: Selector
    need: str  # what the recipe reads there
    instead: str = ""  # the arguments that would do as well

    def __call__(self, param: Param) -> bool:
        return self.selector(param)

    def __repr__(self) -> str:
        return repr(self.selector)

    def complaint(self, recipe: str) -> str:
        """The message of that error, for the recipe of this name."""
        way_out = f" Or give the recipe {self.instead}." if self.instead else ""
        return (
            f"recipes.{recipe} reads {self.need} from the model's computation, which "
            f"is not known here. {HOW_TO_READ}{way_out}"
        )


def _is_unplaced(part: PlannedPart) -> bool:
    """Whether it is a matrix that no rule won, and of which nothing is known."""
    param = part.param
    # Only an inferred "other" means unknown. From a class or the user, it is an answer.
    is_unknown = param.role == param.layer == "other" and spec_of(param).inferred
    return part.rule is None and is_unknown and len(param.shape) >= 2


def warn_of_unplaced(rules: Sequence[Rule], plans: Iterable[PlannedLeaf]) -> None:
    """One warning for the weights that a recipe would draw, if it knew them."""
    origins = filter(None, map(origin_of, rules))
    recipe = next((origin.recipe for origin in origins if origin.is_whole), None)
    if recipe is None:
        return
    leaves = [plan.param for plan in plans if any(map(_is_unplaced, plan.parts))]
    if not leaves:
        return
    advice = HOW_TO_READ
    if any(spec_of(leaf).contexts for leaf in leaves):
        advice = "To say what one is, pass param.replace(...) in layers=."
    warn(
        f"recipes.{recipe.__name__} can't tell what these parameters are, and leaves "
        f"them as they are:{bullets([leaf.path for leaf in leaves], 30)}\n{advice} "
        "Or give them a rule of your own, with jinit.keep if they should stay."
    )
