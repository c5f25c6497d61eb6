"""Schemes by name, for rules, rule files and pickles."""

import re
from collections.abc import Callable
from typing import Any

from jinit._core.errors import did_you_mean

# From a name's lookup key to the name as defined, and its factory.
_FACTORIES: dict[str, tuple[str, Callable[..., Any]]] = {}
# What other frameworks call our schemes.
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
# Unlike the aliases above, a user's scheme may take these names over.
_FLAX_NAMES = {"zerosinit": "zeros", "onesinit": "ones"}


def canonical(name: str) -> str:
    """The form in which `XavierUniform` and `xavier_uniform` agree."""
    return re.sub(r"[\s_-]", "", name.lower())


def _lookup_key(name: str) -> str:
    """The canonical name, without a package prefix and with aliases resolved."""
    key = canonical(name).removeprefix("jinit.").removeprefix("compat.")
    return canonical(_ALIASES.get(key, key))


def is_built_in(factory: object) -> bool:
    """Whether jinit defines this factory, and not the user."""
    module = getattr(factory, "__module__", None) or ""
    return module.partition(".")[0] == "jinit"


def register(name: str, factory: Callable[..., Any]) -> None:
    """Records a factory. It may replace a user's, as when a notebook cell reruns."""
    key = _lookup_key(name)
    earlier_name, earlier_factory = _FACTORIES.get(key, (None, None))
    if is_built_in(earlier_factory):
        raise ValueError(
            f"The name {name!r} belongs to the built-in scheme {earlier_name!r}. "
            "Rename the function."
        )
    _FACTORIES[key] = (name, factory)


def is_registered(name: str) -> bool:
    return _lookup_key(name) in _FACTORIES


def lookup(name: str) -> Callable[..., Any]:
    """The factory of this name, in any spelling."""
    key = _lookup_key(name)
    entry = _FACTORIES.get(key) or _FACTORIES.get(_FLAX_NAMES.get(key, key))
    if entry is None:
        known_names = [known_name for known_name, _ in _FACTORIES.values()]
        raise ValueError(
            f"There is no scheme named {name!r}.{did_you_mean(name, known_names)} "
            "A scheme of your own needs @jinit.scheme, and its module imported first."
        )
    return entry[1]
