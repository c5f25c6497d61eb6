"""Rules to and from the data of format version 1.

The data is `{version: 1, rules: [...]}`. An item of the list is either one rule, or the
call of a recipe, which stands for all the rules that it returns.
"""

import functools
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

from jinit._config import selectors
from jinit._config.fields import (
    Fields,
    PlacedError,
    as_data,
    as_flag,
    as_number,
    as_whole,
    brief,
    called_arguments,
    called_name,
    entries,
    find_entry,
    is_list,
    is_mapping,
    read_items,
    respell,
)
from jinit._config.saved import is_saved_item, read_saved_rule, write_saved_rule
from jinit._config.schemes import read_argument, read_scheme, write_action
from jinit._core.arguments import non_default
from jinit._core.errors import check_choice, in_context
from jinit._core.scheme import Action, Scheme
from jinit._rules.rules import Origin, Rule, origin_of
from jinit._rules.saved import SavedPaths
from jinit._rules.selectors import Selector
from jinit.recipes._recipe import RECIPES, takes_selector

VERSION = 1
_FLAGS = ("optional", "fallback")
_RULE_KEYS = (*selectors.READERS, "init", *_FLAGS, "recipe")


def _read_recipe_argument(recipe: Any, data: Any, parameter: inspect.Parameter) -> Any:
    """An argument of a recipe: a selector, shapes by path, or a plain value."""
    if takes_selector(recipe, parameter.name) and data is not None:
        return selectors.read_selector(data)
    if is_mapping(data):
        # As in muP's `base`. Any key goes, but only once.
        paths = {str(entry.key) for entry in entries(data)}
        shapes = Fields(data, paths, "{kernel: [2, 3]}")
        return {path: as_whole(shape) for path, shape in shapes.items()}
    return read_argument(data, parameter, is_built_in=True)


def _read_recipe(data: Any) -> list[Rule]:
    """Calls the recipe that `data` names, with the arguments that it gives."""
    name = respell(called_name(data, "a recipe"), RECIPES)
    check_choice("recipe", name, RECIPES)
    recipe = RECIPES[name]
    read = functools.partial(_read_recipe_argument, recipe)
    return recipe(**called_arguments(data, inspect.signature(recipe).parameters, read))


def _read_item(data: Any) -> list[Rule]:
    """The one rule that an item of the list makes, or all those of its recipe."""
    if is_saved_item(data):
        return [read_saved_rule(data)]
    fields = Fields(data, _RULE_KEYS, '{match: "**/bias", init: zeros}')
    if "recipe" in fields:
        other_keys = fields.keys() - {"recipe"}
        if other_keys:
            raise ValueError(
                f"A recipe stands alone, but this entry also has {min(other_keys)!r}. "
                "Make that a rule of its own."
            )
        return fields.read("recipe", _read_recipe)
    selector = selectors.selector_in(fields)
    if "init" not in fields:
        raise ValueError("The key 'init' is missing. Add init: zeros, or init: keep.")
    action = fields.read("init", read_scheme)
    flags = {name: fields.read(name, as_flag) for name in _FLAGS if name in fields}
    return [Rule(selector, action, **flags)]


def _read_list(data: Any) -> list[Rule]:
    """The rules that all the items of a list make, in order."""
    if not is_list(data):
        raise ValueError(
            f"Expected a list of rules, but found {brief(data)}. Each starts "
            "with a dash in YAML, and with [[rules]] in TOML."
        )
    return list(itertools.chain.from_iterable(read_items(data, _read_item)))


def read_rules(data: Any) -> list[Rule]:
    """The rules in a file's data, which may also be the bare list."""
    # A later format may have other keys, so its version is the first thing to report.
    version = find_entry(data, "version")
    if version is not None and as_number(version.value) not in (VERSION, None):
        raise PlacedError(
            f"This release reads format version {VERSION}, and the file has "
            f"{brief(version.value)}. For a later version, upgrade jinit.",
            "version",
            version.line,
        )
    if is_list(data):
        data = {"rules": data}
    fields = Fields(data, ("version", "rules"), "{rules: [...]}")
    return fields.read("rules", _read_list)


def _write_recipe(origin: Origin) -> dict[str, Any]:
    """The item for a recipe's call, without the arguments left at their defaults."""
    call: dict[str, Any] = {"name": origin.recipe.__name__}
    arguments = non_default(inspect.signature(origin.recipe), origin.arguments)
    for key, value in arguments.items():
        if isinstance(value, Selector):
            call[key] = selectors.write_nested(value)
        elif isinstance(value, dict):
            call[key] = {path: as_data(shape) for path, shape in value.items()}
        else:
            call[key] = as_data(value)
    return {"recipe": call}


def _write_rule(rule: Rule) -> dict[str, Any]:
    """The item for a single rule."""
    if isinstance(rule.selector, SavedPaths):
        return write_saved_rule(rule.selector, rule.action)
    try:
        if isinstance(rule.action, Action) and not isinstance(rule.action, Scheme):
            raise TypeError(
                f"{rule.action!r} holds code or arrays, which can't be saved. Add this "
                "rule in Python, after load_rules."
            )
        item = selectors.write_selector(rule.selector)
        item["init"] = write_action(rule.action)
    except TypeError:
        origin = origin_of(rule)
        if origin is None:
            raise
        raise TypeError(
            f"This rule of recipes.{origin.recipe.__name__} can be saved only with all "
            "of its recipe. Keep the recipe whole, and override it with earlier rules."
        ) from None
    return item | {name: True for name in _FLAGS if getattr(rule, name)}


def write_rules(rules: Sequence[Rule]) -> dict[str, Any]:
    """A file's data. A recipe whose rules are all there, in order, becomes its call."""
    items = []
    index = 0
    while index < len(rules):
        rule = rules[index]
        origin = origin_of(rule)
        end = index + len(origin.rules) if origin else index
        try:
            if origin and origin.rules == tuple(rules[index:end]):
                items.append(_write_recipe(origin))
                index = end
            else:
                items.append(_write_rule(rule))
                index += 1
        except (TypeError, ValueError) as error:
            raise in_context(error, f"rules[{index}] {rule!r}") from None
    return {"version": VERSION, "rules": items}
