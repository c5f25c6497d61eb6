"""Finding traced values that a model keeps outside its leaves.

A constructor may store a computed array in a closure or a static field. A model that is
rebuilt from its trace would then hold a dead tracer. No pytree function sees such a
place, so this follows the references that the garbage collector knows.
"""

import gc
import types
from typing import Any

from jinit._jax.tracers import is_traced

_MOST_OBJECTS = 500_000


def holds_tracer(root: object) -> bool:
    """Whether a closure, a partial or a static field under `root` has a tracer."""
    seen_ids, pending = {id(root)}, [root]
    while pending and len(seen_ids) < _MOST_OBJECTS:
        for value in _references(pending.pop()):
            if id(value) in seen_ids or isinstance(value, str | int | float | None):
                continue
            if is_traced(value):
                return True
            seen_ids.add(id(value))
            pending.append(value)
    return False


def _references(holder: Any) -> list[Any]:
    """What an object refers to, except for what leads out into the whole program."""
    if isinstance(holder, types.FunctionType):
        return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__]
    if isinstance(holder, type | types.ModuleType | types.FrameType):
        return []
    # JAX's own objects lead into its caches, but a treedef holds the static fields.
    is_jax = (type(holder).__module__ or "").startswith("jax")
    if is_jax and type(holder).__name__ != "PyTreeDef":
        return []
    return gc.get_referents(holder)
