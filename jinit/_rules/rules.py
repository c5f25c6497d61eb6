"""A rule: a selector and an action."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jinit._core.arguments import show
from jinit._core.errors import check_flag, in_context
from jinit._core.scheme import Action, Scheme
from jinit._rules.actions import as_action
from jinit._rules.selectors import Selector, as_selector


@dataclasses.dataclass(frozen=True, repr=False)
class Rule:
    """Applies `action` to the parts that `selector` matches. The first match wins.

    A pair `(selector, action)` is short for a rule, and so is an item of a dict.

    Attributes:
        selector: A glob, a compiled regex, `where(...)`, or a function of a `Param`.
        action: An initializer, a scheme's name, `keep`, `blend(...)`,
            `per_param(...)` or `copy_from(...)`.
        optional: Whether the rule may win nothing. Otherwise that is an error.
        fallback: Whether it waits until after the ordinary rules and the modules' own.

    >>> jinit.Rule("**/bias", "zeros", optional=True)
    Rule('**/bias', zeros, optional=True)
    """

    selector: Any
    action: Any
    _: dataclasses.KW_ONLY
    optional: bool = False
    fallback: bool = False
    # The recipe call that made it, so that a whole recipe is saved as that call.
    _origin: Any = dataclasses.field(default=None, init=False, compare=False)

    def __post_init__(self) -> None:
        is_swapped = isinstance(self.action, Selector | re.Pattern) or (
            isinstance(self.action, str) and any(sign in self.action for sign in "*/")
        )
        is_action = isinstance(self.selector, Action)
        if is_swapped or (is_action and not isinstance(self.selector, Scheme)):
            raise TypeError(
                f"The selector comes first: "
                f"write ({self.action!r}, {show(self.selector)})."
            )
        check_flag("optional", self.optional)
        check_flag("fallback", self.fallback)
        object.__setattr__(self, "selector", as_selector(self.selector))
        object.__setattr__(self, "action", as_action(self.action))

    def __repr__(self) -> str:
        flags = "".join(
            f", {name}=True" for name in ("optional", "fallback") if getattr(self, name)
        )
        return f"Rule({self.selector!r}, {show(self.action)}{flags})"


def _is_pair(item: Any) -> bool:
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    lists_globs = isinstance(item[0], tuple | list) and not isinstance(
        item[1], Rule | tuple | list
    )
    return lists_globs or not isinstance(item[0], Rule | tuple | list)


def as_rules(rules: Any) -> list[Rule]:
    """Rules from a list of rules and pairs, a dict, or a single rule."""
    if isinstance(rules, Rule) or (
        _is_pair(rules) and not isinstance(rules[1], Rule | tuple | list)
    ):
        rules = [rules]
    if isinstance(rules, str | Scheme) or not isinstance(rules, Iterable):
        advice = (
            "Call it first."
            if callable(rules) and not isinstance(rules, Scheme)
            else ""
        )
        raise TypeError(
            f"rules must be a list of (selector, action) pairs or a dict, such as "
            f"[('**/kernel', jinit.he_normal())], but got {show(rules)[:80]}. {advice}"
        )
    found = []
    for number, item in enumerate(
        rules.items() if isinstance(rules, Mapping) else rules
    ):
        if isinstance(item, Rule):
            found.append(item)
        elif _is_pair(item):
            try:
                found.append(Rule(*item))
            except (TypeError, ValueError) as error:
                raise in_context(error, f"rules[{number}] ({show(item[0])})") from None
        else:
            is_nested = (
                isinstance(item, list | tuple) and item and isinstance(item[0], Rule)
            )
            advice = (
                " Unpack a recipe with a star: [rule, *recipe]." if is_nested else ""
            )
            raise TypeError(
                f"rules[{number}] is not a Rule or a (selector, action) pair.{advice}"
            )
    return found
