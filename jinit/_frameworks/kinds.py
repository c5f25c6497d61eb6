"""Which parts of a tree are parameters, and which levels are only wrappers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jinit._params.paths import is_a

PARAMETER, STATISTIC, OTHER = "parameter", "statistic", "other"

_STATISTICS = {"batch_stats", "model_state"}
_COLLECTIONS = _STATISTICS | {"cache", "intermediates", "perturbations", "opt_state"}
_RUNNING = ({"mean", "var"}, {"running_mean", "running_var"})
_CACHED = {"cached_key", "cached_value"}
_HAIKU_PARAMETERS = {"w", "b", "w_i", "scale", "offset", "embeddings"}


class Role(NamedTuple):
    """What a container makes of one child."""

    kind: str | None
    is_named: bool = True  # adds a segment to the path
    is_addressed: bool = True  # is a level in a tree of shardings


def of_variable(variable: Any, above: str | None) -> str:
    if is_a(variable, "flax.nnx", "Param"):
        return above or PARAMETER
    return STATISTIC if is_a(variable, "flax.nnx", "BatchStat") else OTHER


def holds_variables(state: Any) -> bool:
    def is_variable(node: Any) -> bool:
        return is_a(node, "flax.nnx", "Variable")

    return any(map(is_variable, jax.tree.leaves(state, is_variable)))


def _haiku_names(tree: Any) -> set[str] | None:
    if type(tree) is not dict or not all(type(each) is dict for each in tree.values()):
        return None
    return {name for bundle in tree.values() for name in bundle}


def _is_haiku_pair(node: Any, is_haiku: bool) -> bool:
    """Whether this is the `(params, state)` of `hk.transform_with_state`."""
    if type(node) is not tuple or len(node) != 2:
        return False
    params, state = map(_haiku_names, node)
    if params is None or state is None or params & state & _HAIKU_PARAMETERS:
        return False
    return (is_haiku and not params & state) or (
        bool(params & _HAIKU_PARAMETERS)
        and not state & (_HAIKU_PARAMETERS | {"kernel"})
    )


def _holds_collections(
    node: Any, children: Mapping[str, Any], above: str | None
) -> bool:
    """Whether this is Linen's variables, a `TrainState`, or something like them."""
    if is_a(node, "equinox", "Module") or is_a(node, "flax.nnx", "State"):
        return False
    if hasattr(children.get("params"), "shape"):
        return False
    only_collections = bool(children) and children.keys() <= _COLLECTIONS | {"params"}
    if above == PARAMETER:
        # Here "params" may be a submodule's name, and its siblings parameters too.
        return "params" in children and only_collections
    return "params" in children or "batch_stats" in children


def classify(
    node: Any, children: Mapping[str, Any], above: str | None, is_haiku: bool
) -> dict[str, Role]:
    """The children that differ from an ordinary, named part of their container."""
    if is_a(node, "flax.core.meta", "AxisMetadata"):
        return dict.fromkeys(
            children, Role(above, len(children) > 1, len(children) > 1)
        )
    is_state = is_a(node, "equinox.nn", "StateIndex") or is_a(
        node, "equinox.nn", "State"
    )
    if is_state or type(node).__module__.partition(".")[0] == "optax":
        return dict.fromkeys(children, Role(OTHER))
    if above in (STATISTIC, OTHER):
        return {}
    if _is_haiku_pair(node, is_haiku):
        return {"0": Role(PARAMETER, False), "1": Role(STATISTIC, False)}
    if _holds_collections(node, children, above):
        rest = Role(OTHER) if "params" in children else Role(above)
        roles = {
            name: Role(OTHER) if name in _COLLECTIONS else rest for name in children
        }
        roles |= dict.fromkeys(_STATISTICS, Role(STATISTIC, False))
        return roles | {"params": Role(PARAMETER, False)}
    # Without variable types, as from nnx.to_pure_dict, only names can tell.
    if above is None and isinstance(node, dict):
        for names, kind in (
            *((each, STATISTIC) for each in _RUNNING),
            (_CACHED, OTHER),
        ):
            if names <= children.keys():
                return dict.fromkeys(names, Role(kind))
    return {}
