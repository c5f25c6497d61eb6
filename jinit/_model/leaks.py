"""Finding traced values that a model keeps outside its leaves."""

import gc
import types
from typing import Any

from jinit._jax.tracers import is_traced

_MOST_OBJECTS = 500_000


def _held_by(holder: Any) -> list[Any]:
    if isinstance(holder, types.FunctionType):
        return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__]
    if isinstance(holder, type | types.ModuleType | types.FrameType):
        return []
    # JAX's own objects lead into its caches. A treedef holds the static fields.
    is_jax = (type(holder).__module__ or "").startswith("jax")
    return (
        []
        if is_jax and type(holder).__name__ != "PyTreeDef"
        else gc.get_referents(holder)
    )


def holds_tracer(root: object) -> bool:
    """Whether a closure, a partial or a static field under `root` has a tracer."""
    seen, pending = {id(root)}, [root]
    while pending and len(seen) < _MOST_OBJECTS:
        for each in _held_by(pending.pop()):
            if id(each) not in seen and not isinstance(each, str | int | float | None):
                if is_traced(each):
                    return True
                seen.add(id(each))
                pending.append(each)
    return False
