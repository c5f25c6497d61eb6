"""Schemes by name, for rules and configuration."""

import re
from collections.abc import Callable
from typing import Any

from jinit._core.errors import did_you_mean

_FACTORIES: dict[str, tuple[str, Callable[..., Any]]] = {}
_ALIASES = {
    "msra": "he_normal",
    "he": "he_normal",
    "kaiming": "kaiming_normal",
    "xavier": "xavier_uniform",
    "glorot": "glorot_uniform",
    "lecun": "lecun_normal",
    "gaussian": "normal",
    "gauss": "normal",
    "randomnormal": "normal",
    "randomuniform": "uniform",
    "truncnormal": "truncated_normal",
    "zero": "zeros",
    "one": "ones",
    "eye": "identity",
    "dirac": "identity",
}
# Flax's names, which a user's scheme may take over.
_FLAX_NAMES = {"zerosinit": "zeros", "onesinit": "ones"}


def canonical(name: str) -> str:
    """The form in which `XavierUniform` and `xavier_uniform` agree."""
    return re.sub(r"[\s_-]", "", name.lower())


def _key(name: str) -> str:
    key = canonical(name).removeprefix("jinit.").removeprefix("compat.")
    return key if key in _FACTORIES else canonical(_ALIASES.get(key, key))


def is_built_in(factory: object) -> bool:
    module = getattr(factory, "__module__", None) or ""
    return module.partition(".")[0] == "jinit"


def register(name: str, factory: Callable[..., Any]) -> None:
    """A user's scheme may replace an earlier one, as when a notebook cell reruns."""
    key = _key(name)
    if key in _FACTORIES and is_built_in(_FACTORIES[key][1]):
        raise ValueError(
            f"The name {name!r} belongs to the built-in scheme {_FACTORIES[key][0]!r}. "
            "Rename the function."
        )
    _FACTORIES[key] = (name, factory)


def is_registered(name: str) -> bool:
    return _key(name) in _FACTORIES


def lookup(name: str) -> Callable[..., Any]:
    if not is_registered(name):
        name = _FLAX_NAMES.get(_key(name), name)
    if not is_registered(name):
        known = [each for each, _ in _FACTORIES.values()]
        raise ValueError(
            f"There is no scheme named {name!r}.{did_you_mean(name, known)} "
            "A scheme of your own needs @jinit.scheme, and its module imported first."
        )
    return _FACTORIES[_key(name)][1]
