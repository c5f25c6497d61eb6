"""What plain containers mean by each library's custom. No library is imported."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jinit._frameworks.walk import OTHER, PARAMETER, STATISTIC, Child, Keys, Purpose
from jinit._params.paths import ancestors, join, path_of

_STATISTICS = {"batch_stats", "model_state"}
_COLLECTIONS = _STATISTICS | {"cache", "intermediates", "perturbations", "opt_state"}
# Without variable types, as from nnx.to_pure_dict, only names can tell.
_SIBLINGS: dict[tuple[str, str], Purpose] = {
    ("mean", "var"): STATISTIC,
    ("running_mean", "running_var"): STATISTIC,
    ("cached_key", "cached_value"): OTHER,
}
_HAIKU_PARAMETERS = {"w", "b", "w_i", "scale", "offset", "embeddings"}
_STARTS = {"mean": 0, "running_mean": 0, "var": 1, "running_var": 1}
_HAIKU_STARTS = {"hidden": 0, "counter": 0, "average": 0}
_RUNNING = re.compile(
    r"(?:(.*?)/)??(?:(mean|var)_ema/(?:average|hidden|(counter))"
    r"|(?:running_|moving_)?(mean|var)(?:iance)?|(counter|first_time))"
)


def running_statistic(path: str) -> tuple[str, str] | None:
    """The norm's path, and mean, var, counter or first_time, if the name tells."""
    if found := _RUNNING.fullmatch(path):
        return found[1] or "", found[3] or found[2] or found[4] or found[5]
    return None


def statistic_start(path: str) -> float | None:
    """The value that a running statistic has before any batch, if its name tells."""
    if f"/{path}".endswith("/var_ema/average"):
        return 1  # only inference reads it, and the next batch replaces it
    return (_STARTS | _HAIKU_STARTS).get(path.rpartition("/")[2])


def normalized_kernels(names: Keys) -> Iterator[str]:
    """Where the kernel may be, if these are the names of a Flax weight norm's scale."""
    if names and names[-1].endswith("/scale") and names[-1].count("/") > 1:
        # Linen: one name holds the kernel's path from the module that owns its layer.
        holder = path_of(names[:-1])
        for above in (holder, *ancestors(holder)):
            yield join(above, names[-1].removesuffix("/scale"))
    elif "scales" in names[:-1]:
        above, _, below = f"/{path_of(names)}".rpartition("/scales/")
        yield join(above[1:], "layer_instance", below)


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


def _holds_collections(children: Mapping[str, Any], above: Purpose | None) -> bool:
    """Whether this is Linen's variables, a `TrainState`, or something like them."""
    if hasattr(children.get("params"), "shape"):
        return False
    if above == PARAMETER:
        # Here "params" may be a submodule's name, and its siblings parameters too.
        return "params" in children and children.keys() <= _COLLECTIONS | {"params"}
    return "params" in children or "batch_stats" in children


def special_children(
    node: Any,
    children: Mapping[str, Any],
    above: Purpose | None,
    libraries: Collection[str],
) -> dict[str, Child]:
    """The children that differ from an ordinary, named part of their container.

    `libraries` are those that were seen to make the tree.
    """
    if type(node).__module__.partition(".")[0] == "optax":
        return dict.fromkeys(children, Child(OTHER))
    if above in (STATISTIC, OTHER):
        return {}
    if _is_haiku_pair(node, "haiku" in libraries):
        return {"0": Child(PARAMETER, False), "1": Child(STATISTIC, False)}
    if _holds_collections(children, above):
        others = children if "params" in children else _COLLECTIONS
        return {
            **dict.fromkeys(others, Child(OTHER)),
            **dict.fromkeys(_STATISTICS, Child(STATISTIC, False)),
            "params": Child(PARAMETER, False),
        }
    if above is None and isinstance(node, dict):
        for names, purpose in _SIBLINGS.items():
            if all(name in children for name in names):
                return dict.fromkeys(names, Child(purpose))
    return {}
