"""Rules to and from the data of format version 1."""

import inspect
from collections.abc import Sequence
from typing import Any

from jinit._config import selectors
from jinit._config.fields import (
    Fields,
    as_flag,
    as_number,
    as_whole,
    at,
    brief,
    entries,
    first_line,
    is_list,
    is_mapping,
    named,
    plain,
)
from jinit._config.schemes import read_argument, read_scheme, to_config
from jinit._core.arguments import non_default
from jinit._core.errors import check_choice, in_context
from jinit._core.registry import canonical
from jinit._core.scheme import Action, Scheme
from jinit._rules.rules import Origin, Rule, origin_of
from jinit._rules.selectors import Selector
from jinit.recipes._recipe import RECIPES, takes_selector

VERSION = 1
_FLAGS = ("optional", "fallback")
_RULE_KEYS = (*selectors.KEYS, "init", *_FLAGS, "recipe")


def _read_recipe(data: Any) -> list[Rule]:
    name, data = named(data, "a recipe")
    name = {canonical(each): each for each in RECIPES}.get(canonical(name), name)
    check_choice("recipe", name, RECIPES)
    make = RECIPES[name]
    parameters = inspect.signature(make).parameters
    fields = Fields(data, ["name", *parameters], "{name: bert}")
    arguments: dict[str, Any] = {}
    for label in fields.keys() - {"name"}:
        value = fields[label]
        with fields.at(label):
            if value is not None and takes_selector(make, label):
                arguments[label] = selectors.read_selector(value)
            elif is_mapping(value):
                shapes = Fields(value, [str(path) for path, _, _ in entries(value)], "")
                arguments[label] = {
                    path: as_whole(as_number(shape)) for path, shape in shapes.items()
                }
            else:
                arguments[label] = read_argument(
                    value, parameters[label], is_built_in=True
                )
    return make(**arguments)


def _read_rule(data: Any) -> list[Rule]:
    fields = Fields(data, _RULE_KEYS, '{match: "**/bias", init: zeros}')
    if "recipe" in fields:
        if others := fields.keys() - {"recipe"}:
            raise ValueError(
                f"A recipe stands alone, but this entry also has {min(others)!r}. "
                "Make that a rule of its own."
            )
        with fields.at("recipe"):
            return _read_recipe(fields["recipe"])
    selector = selectors.selector_in(fields)
    if "init" not in fields:
        raise ValueError("The key 'init' is missing. Add init: zeros, or init: keep.")
    with fields.at("init"):
        action = read_scheme(fields["init"])
    flags = {}
    for name in fields.keys() & set(_FLAGS):
        with fields.at(name):
            flags[name] = as_flag(fields[name])
    return [Rule(selector, action, **flags)]


def read_rules(data: Any) -> list[Rule]:
    # A later format may have other keys, so its version is the thing to report.
    for key, version, line in entries(data) if is_mapping(data) else ():
        with at(".version", line):
            if canonical(str(key)) == "version" and as_number(version) not in (
                VERSION,
                None,
            ):
                raise ValueError(
                    f"This release reads format version {VERSION}, and the file has "
                    f"{brief(version)}. For a later version, upgrade jinit."
                )
    fields = Fields(
        {"rules": data} if is_list(data) else data,
        ("version", "rules"),
        "{rules: [...]}",
    )
    listed, rules = fields.get("rules"), []
    with fields.at("rules"):
        if not is_list(listed):
            raise ValueError(
                f"Expected a list of rules, but found {brief(listed)}. Each starts "
                "with a dash in YAML, and with [[rules]] in TOML."
            )
        for number, item in enumerate(listed or ()):
            with at(f"[{number}]", first_line(item)):
                rules += _read_rule(item)
    return rules


def _write_recipe(origin: Origin) -> dict[str, Any]:
    def write(value: Any) -> Any:
        if isinstance(value, Selector):
            return selectors.write_short(value)
        if isinstance(value, dict):
            return {path: plain(shape) for path, shape in value.items()}
        return plain(value)

    arguments = non_default(inspect.signature(origin.recipe), origin.arguments)
    return {
        "recipe": {"name": origin.recipe.__name__}
        | {k: write(v) for k, v in arguments.items()}
    }


def _write_rule(rule: Rule) -> dict[str, Any]:
    try:
        if isinstance(rule.action, Action) and not isinstance(rule.action, Scheme):
            raise TypeError(
                f"{rule.action!r} holds code or arrays, which can't be saved. Add this "
                "rule in Python, after load_rules."
            )
        selector, init = selectors.write_selector(rule.selector), to_config(rule.action)
    except TypeError:
        if (origin := origin_of(rule)) is None:
            raise
        raise TypeError(
            f"This rule of recipes.{origin.recipe.__name__} can be "
            "saved only with "
            "all of its recipe. Keep the recipe whole, "
            "and override it with earlier rules."
        ) from None
    flags = {name: True for name in _FLAGS if getattr(rule, name)}
    return selector | {"init": init if len(init) > 1 else init["name"]} | flags


def write_rules(rules: Sequence[Rule]) -> dict[str, Any]:
    written, number = [], 0
    while number < len(rules):
        rule = rules[number]
        origin = origin_of(rule)
        if origin and tuple(rules[number : number + len(origin.rules)]) != origin.rules:
            origin = None
        try:
            written.append(_write_recipe(origin) if origin else _write_rule(rule))
        except (TypeError, ValueError) as error:
            raise in_context(error, f"rules[{number}] {rule!r}") from None
        number += len(origin.rules) if origin else 1
    return {"version": VERSION, "rules": written}
