"""The supported libraries. An adapter is loaded once the user has imported its own."""

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from typing import cast

from jinit._frameworks.adapter import Adapter, Forward, Rngs
from jinit._frameworks.record import LayerRecord

ADAPTERS = {
    "flax.linen": "jinit._frameworks.linen:Linen",
    "flax.nnx": "jinit._frameworks.nnx:NNX",
    "equinox": "jinit._frameworks.equinox:Equinox",
    "haiku": "jinit._frameworks.haiku:Haiku",
}


@functools.cache
def _load(name: str) -> Adapter:
    """Imports the adapter at "module:Class", and makes its one instance."""
    return cast(Adapter, pkgutil.resolve_name(name)())


def adapters() -> list[Adapter]:
    """The adapters of the libraries that have been imported so far."""
    return [
        _load(name) for library, name in ADAPTERS.items() if sys.modules.get(library)
    ]


@contextlib.contextmanager
def recording(record: LayerRecord) -> Iterator[None]:
    """While it is open, every library notes in `record` the layers that run."""
    with contextlib.ExitStack() as stack:
        for adapter in adapters():
            stack.enter_context(adapter.recording(record))
        yield


def adapter_of(value: object, among: Iterable[Adapter] | None = None) -> Adapter | None:
    """The adapter of the library whose module, box or container this is, if any."""
    for adapter in adapters() if among is None else among:
        classes = (
            adapter.modules,
            adapter.definitions,
            adapter.boxes,
            adapter.containers,
        )
        if isinstance(value, classes):
            return adapter
    return None


def is_module(value: object) -> bool:
    """Whether this is a module that holds its parameters."""
    return any(isinstance(value, adapter.modules) for adapter in adapters())


def is_definition(value: object) -> bool:
    """Whether this is a module whose parameters are kept apart from it."""
    return any(isinstance(value, adapter.definitions) for adapter in adapters())


def is_box(value: object) -> bool:
    """Whether this wraps an array in metadata, as an `nnx.Variable` does."""
    return any(isinstance(value, adapter.boxes) for adapter in adapters())


def forward_of(model: object, rngs: Rngs | None = None) -> Forward | None:
    """`forward(tree, *inputs, **kwargs)`, if the model's library says how it is run."""
    adapter = adapter_of(model)
    return None if adapter is None else adapter.forward(model, rngs)
