"""The selector by which a recipe says that it needs the model's forward pass."""

import dataclasses

from jinit._params.param import Param
from jinit._rules.advice import HOW_TO_READ
from jinit._rules.selectors import Selector


@dataclasses.dataclass(frozen=True, repr=False)
class NeedsComputation(Selector):
    """Matches as `selector` does. It is an error if no forward pass was traced."""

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
