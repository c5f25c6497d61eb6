"""A rule: a selector and an action."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from jinit._core.arguments import show
from jinit._core.errors import check_flag, in_context
from jinit._core.scheme import Action, Scheme
from jinit._rules.actions import ActionLike, as_action
from jinit._rules.selectors import Selector, SelectorLike, as_selector


@dataclasses.dataclass(frozen=True, repr=False, init=False)
class Rule:
    """Applies `action` to the parts that `selector` matches. The first match wins.

    A pair `(selector, action)` is short for a rule, and so is an item of a dict.

    Attributes:
        selector: A glob, a compiled regex, `where(...)`, or a function of a `Param`.
        action: An initializer, a scheme's name, `keep`, `blend(...)`,
            `per_param(...)` or `copy_from(...)`.
        optional: Whether the rule may win nothing. Otherwise that is an error.
        fallback: Whether it waits until after the ordinary rules and the modules' own.

    Examples:
        >>> jinit.Rule("**/bias", "zeros", optional=True)
        Rule('**/bias', zeros, optional=True)
    """

    selector: Selector
    action: ActionLike
    _: dataclasses.KW_ONLY
    optional: bool = False
    fallback: bool = False
    _origin: "Origin | None" = dataclasses.field(
        default=None, init=False, compare=False
    )

    def __init__(
        self,
        selector: SelectorLike,
        action: ActionLike,
        *,
        optional: bool = False,
        fallback: bool = False,
    ) -> None:
        is_glob = isinstance(action, str) and any(sign in action for sign in "*/")
        is_action = isinstance(selector, Action) and not isinstance(selector, Scheme)
        if is_glob or is_action or isinstance(action, Selector | re.Pattern):
            raise TypeError(
                f"The selector comes first: write ({action!r}, {show(selector)})."
            )
        check_flag("optional", optional)
        check_flag("fallback", fallback)
        # The class is frozen, so plain assignment would raise.
        vars(self).update(
            selector=as_selector(selector),
            action=as_action(action),
            optional=optional,
            fallback=fallback,
        )

    def __repr__(self) -> str:
        flags = [
            f"{name}=True" for name in ("optional", "fallback") if vars(self)[name]
        ]
        return f"Rule({', '.join([repr(self.selector), show(self.action), *flags])})"


# Rules and (selector, action) pairs in a list, one of them alone, or a dict.
_RulePair: TypeAlias = tuple[SelectorLike, ActionLike]
Rules: TypeAlias = (
    Iterable[Rule | _RulePair] | Mapping[Any, ActionLike] | Rule | _RulePair
)


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """The call that made a recipe's rules, so that they are saved as that call."""

    recipe: Callable[..., list[Rule]]
    arguments: dict[str, Any]
    rules: tuple[Rule, ...]
    is_whole: bool = True  # whether the recipe is for all of a model's weights

    def stamp(self) -> None:
        """Makes this the origin of its rules."""
        for rule in self.rules:
            vars(rule)["_origin"] = self


def origin_of(rule: Rule) -> Origin | None:
    """The call of a recipe that made this rule, or None for a rule written out."""
    return rule._origin


def whole_recipe_in(rules: Iterable[Rule]) -> str | None:
    """The name of the first recipe among `rules` that is for all of a model, if any."""
    for origin in filter(None, map(origin_of, rules)):
        if origin.is_whole:
            return origin.recipe.__name__
    return None


def _is_pair(item: Any) -> bool:
    """Whether `item` is (selector, action), and not a list of two rules or pairs."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    first, second = item
    return not isinstance(first, Rule) and not isinstance(second, Rule | tuple | list)


def _as_rule(item: Any, label: str) -> Rule:
    """One item of a list of rules. Errors call it `label`."""
    if isinstance(item, Rule):
        return item
    items = item if isinstance(item, tuple | list) else ()
    holds_rules = any(isinstance(inner, Rule) for inner in items)
    if len(items) == 2 and not holds_rules:
        try:
            return Rule(*item)
        except (TypeError, ValueError) as error:
            raise in_context(error, f"{label} ({show(item[0])})") from None
    message = f"{label} is not a Rule or a (selector, action) pair."
    if holds_rules:
        message += " Unpack a recipe with a star: [rule, *recipe]."
    raise TypeError(message)


def as_rules(rules: Any) -> list[Rule]:
    """Rules from a list of rules and pairs, a dict, or a single rule."""
    if isinstance(rules, Mapping):
        rules = rules.items()
    elif isinstance(rules, Rule) or _is_pair(rules):
        rules = [rules]
    if isinstance(rules, str | Scheme) or not isinstance(rules, Iterable):
        is_uncalled = callable(rules) and not isinstance(rules, Scheme)
        advice = "Call it first." if is_uncalled else ""
        raise TypeError(
            f"rules must be a list of (selector, action) pairs or a dict, such as "
            f"[('**/kernel', jinit.he_normal())], but got {show(rules)[:80]}. {advice}"
        )
    return [_as_rule(item, f"rules[{number}]") for number, item in enumerate(rules)]
