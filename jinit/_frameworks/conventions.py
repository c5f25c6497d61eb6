"""What plain containers and names mean, by each library's custom.

Linen's variables are a dict of collections, Haiku's a pair of dicts, and
`nnx.to_pure_dict` drops all types. So keys alone must tell parameters from running
statistics and from the rest. Neither Flax nor Haiku is imported here.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax

from jinit._frameworks.walk import (
    OTHER,
    PARAMETER,
    STATISTIC,
    ChildKind,
    Keys,
    Purpose,
    is_array,
)
from jinit._params.paths import ancestors, join, key_name, last_name, path_of
from jinit._random.precision import kind_of

_STATISTICS_COLLECTIONS = {"batch_stats", "model_state"}
_TRANSIENT_COLLECTIONS = {"cache", "intermediates", "perturbations", "opt_state"}
_COLLECTIONS = _STATISTICS_COLLECTIONS | _TRANSIENT_COLLECTIONS
_FOR_TRAINING = re.compile(r"(opt|optimizer|rngs?|metrics)(_.*)?")
_ONLY_IN_TRAINING_STATES = {"step", "epoch", "opt_state", "optimizer"}
# Such as "ema" and "target_params", but also "frozen_params", which a model needs.
_MAY_REPEAT_PARAMETERS = re.compile(r".*param.*|(ema|target)(_.*)?")
_TRANSIENT = ChildKind(OTHER, is_transient=True)
# Leaves that are no parameters if a dict holds them all.
_TELLING_NAMES = {
    ("mean", "var"): ChildKind(STATISTIC),
    ("running_mean", "running_var"): ChildKind(STATISTIC),
    ("cached_key", "cached_value", "cache_index"): _TRANSIENT,
    ("cached_key", "cached_value"): _TRANSIENT,
}
_HAIKU_PARAMETERS = {"w", "b", "w_i", "scale", "offset", "embeddings"}
_STATISTIC_STARTS = {
    "mean": 0,
    "running_mean": 0,
    "var": 1,
    "running_var": 1,
    # Haiku's moving averages.
    "hidden": 0,
    "counter": 0,
    "average": 0,
}
_RUNNING_STATISTIC = re.compile(
    r"""
    (?:(?P<norm>.*?)/)??
    (?: (mean|var)_ema/(?:average|hidden)           # Haiku
      | (?:mean|var)_ema/(counter)
      | (?:running_|moving_)?(mean|var)(?:iance)?   # Flax, PyTorch, Keras
      | (counter|first_time)                        # Equinox
    )
    """,
    re.VERBOSE,
)


def running_statistic(path: str) -> tuple[str, str] | None:
    """A statistic's norm and kind, or None if the path doesn't look like a statistic.

    The norm is a path, and the kind is "mean", "var", "counter" or "first_time".
    """
    match = _RUNNING_STATISTIC.fullmatch(path)
    if match is None:
        return None
    norm, *kinds = match.groups(default="")
    return norm, "".join(kinds)  # Exactly one of the kinds has matched.


def statistic_start(path: str) -> float | None:
    """The value that a running statistic has before any batch, if its name tells."""
    if f"/{path}".endswith("/var_ema/average"):
        return 1  # Only inference reads it, and the next batch replaces it.
    return _STATISTIC_STARTS.get(last_name(path))


def normalized_kernels(names: Keys) -> Iterator[str]:
    """Where the kernel may be, if these are the names of a Flax weight norm's scale."""
    if names and names[-1].endswith("/scale") and names[-1].count("/") > 1:
        # Linen has one name such as "Conv_0/kernel/scale". It starts at the module
        # that owns the layer, which may be any of those above.
        weight_norm = path_of(names[:-1])
        for owner in (weight_norm, *ancestors(weight_norm)):
            yield join(owner, names[-1].removesuffix("/scale"))
    elif "scales" in names[:-1]:
        # NNX has "scales/kernel" for "layer_instance/kernel".
        weight_norm, _, kernel = f"/{path_of(names)}".rpartition("/scales/")
        yield join(weight_norm[1:], "layer_instance", kernel)


def special_children(
    node: Any,
    children: Mapping[str, Any],
    purpose: Purpose | None,
    libraries: Collection[str],
) -> dict[str, ChildKind]:
    """The children of a container that are not simply named parts of it.

    Args:
        node: A container that no adapter knows.
        children: What it holds, by key.
        purpose: What the containers above have said that it is for.
        libraries: Those that were seen to make the tree.
    """
    if type(node).__module__.partition(".")[0] == "optax":
        return dict.fromkeys(children, _TRANSIENT)
    if purpose in (STATISTIC, OTHER):
        return {}
    parameters = ChildKind(PARAMETER, is_named=False)
    statistics = ChildKind(STATISTIC, is_named=False)
    if _is_haiku_pair(node, "haiku" in libraries):
        return {"0": parameters, "1": statistics}
    if _holds_collections(children, purpose):
        # Without a "params", the children that are no known collection are parameters.
        others = children if "params" in children else _COLLECTIONS
        return {
            **{name: _other_collection(name, children) for name in others},
            **dict.fromkeys(_STATISTICS_COLLECTIONS, statistics),
            "params": parameters,
        }
    if purpose is None and isinstance(node, dict):
        for names, kind in _TELLING_NAMES.items():
            if all(name in children for name in names):
                return dict.fromkeys(names, kind)
        is_stream = "key" in children and "count" in children
        if is_stream and not _has_float_arrays(children["key"]):  # as NNX stores one
            return dict.fromkeys(("key", "count"), _TRANSIENT)
    return {}


def _other_collection(name: str, children: Mapping[str, Any]) -> ChildKind:
    """What lies beside "params": the model's constants, or something of a training."""
    child = children.get(name)
    if name in _TRANSIENT_COLLECTIONS or _FOR_TRAINING.fullmatch(name):
        return _TRANSIENT
    if _MAY_REPEAT_PARAMETERS.fullmatch(name) and _repeats(child, children["params"]):
        return _TRANSIENT
    if isinstance(child, Mapping):
        return ChildKind(OTHER, is_named=False)
    if _ONLY_IN_TRAINING_STATES.isdisjoint(children) and _has_float_arrays(child):
        return ChildKind(OTHER)
    return _TRANSIENT


def _leaf_keys(tree: Any) -> set[Keys]:
    """For each leaf of the tree, the keys that lead to it."""
    return {tuple(map(key_name, path)) for path, _ in jax.tree.leaves_with_path(tree)}


def _repeats(tree: Any, params: Any) -> bool:
    """Whether `tree` has a leaf under a parameter's keys, perhaps in a wrapper."""
    parameter_keys = _leaf_keys(params)
    for keys in _leaf_keys(tree):
        if any(keys[start:] in parameter_keys for start in range(len(keys))):
            return True
    return False


def _has_float_arrays(tree: Any) -> bool:
    """Whether it holds more than counters, keys and single numbers."""
    arrays = filter(is_array, jax.tree.leaves(tree))
    return any(array.shape and kind_of(array.dtype) in ("f", "c") for array in arrays)


def _is_haiku_pair(node: Any, haiku_ran: bool) -> bool:
    """Whether this is the `(params, state)` of `hk.transform_with_state`."""
    if type(node) is not tuple or len(node) != 2 or not all(map(_is_two_levels, node)):
        return False
    param_names = set().union(*node[0].values())
    state_names = set().union(*node[1].values())
    if haiku_ran and param_names.isdisjoint(state_names):
        return True
    state_has_weights = not state_names.isdisjoint({*_HAIKU_PARAMETERS, "kernel"})
    return not param_names.isdisjoint(_HAIKU_PARAMETERS) and not state_has_weights


def _is_two_levels(tree: Any) -> bool:
    """Whether this is a dict of dicts, as Haiku's parameters and its state are."""
    return type(tree) is dict and all(type(child) is dict for child in tree.values())


def _holds_collections(children: Mapping[str, Any], purpose: Purpose | None) -> bool:
    """Whether these are the parts of Linen's variables, a `TrainState`, or the like."""
    if hasattr(children.get("params"), "shape"):
        return False
    if purpose == PARAMETER:
        # Here "params" may be a submodule's name, and its siblings parameters too.
        return "params" in children and children.keys() <= _COLLECTIONS | {"params"}
    return "params" in children or "batch_stats" in children
