"""The supported libraries. An adapter is loaded once the user has imported its own."""

import functools
import pkgutil
import sys
from collections.abc import Iterable

from jinit._frameworks.adapter import Adapter, Forward, Rngs

ADAPTERS = {
    "flax.linen": "jinit._frameworks.linen:Linen",
    "flax.nnx": "jinit._frameworks.nnx:NNX",
    "equinox": "jinit._frameworks.equinox:Equinox",
    "haiku": "jinit._frameworks.haiku:Haiku",
}


@functools.cache
def _load(name: str) -> Adapter:
    adapter: Adapter = pkgutil.resolve_name(name)()
    return adapter


def adapters() -> list[Adapter]:
    return [
        _load(name) for library, name in ADAPTERS.items() if sys.modules.get(library)
    ]


def adapter_of(value: object, among: Iterable[Adapter] | None = None) -> Adapter | None:
    for each in adapters() if among is None else among:
        classes = (each.modules, each.definitions, each.boxes, each.containers)
        if isinstance(value, classes):
            return each
    return None


def is_module(value: object) -> bool:
    """Whether this is a module that holds its parameters."""
    return any(isinstance(value, each.modules) for each in adapters())


def is_definition(value: object) -> bool:
    """Whether this is a module whose parameters are kept apart from it."""
    return any(isinstance(value, each.definitions) for each in adapters())


def is_box(value: object) -> bool:
    return any(isinstance(value, each.boxes) for each in adapters())


def forward_of(model: object, rngs: Rngs | None = None) -> Forward | None:
    """`forward(tree, *inputs, **kwargs)`, if the model's library says how it is run."""
    adapter = adapter_of(model)
    return None if adapter is None else adapter.forward(model, rngs)
