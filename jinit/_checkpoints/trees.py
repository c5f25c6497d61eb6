"""A tree of arrays as a source: each leaf comes from the same path there."""

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jinit._checkpoints.adapting import Found
from jinit._checkpoints.converting import MisfitError
from jinit._checkpoints.lazy import held, overflows
from jinit._checkpoints.targets import Target
from jinit._frameworks.conventions import running_statistic
from jinit._frameworks.walk import OTHER, STATISTIC
from jinit._jax.tracers import is_traced
from jinit._model.reading import read_params
from jinit._model.tree import Tree
from jinit._params.param import spec_of
from jinit._params.paths import join

# A flattened dict of variables has the collection in each of its keys.
_COLLECTION = re.compile("^(params|batch_stats)/")


def _below(root: str, paths: Sequence[str]) -> list[str]:
    return [path.removeprefix(root) for path in paths if path.startswith(root)]


@dataclasses.dataclass(frozen=True, eq=False)
class TreeSource:
    arrays: Mapping[str, Any]  # by their paths in the target tree
    weights: Collection[Sequence[str]] = ()  # for each: the paths that stand for it
    statistics: Collection[str] = ()
    heads: Mapping[str, int | None] = dataclasses.field(
        default_factory=dict
    )  # as in `Spec`

    @functools.cached_property
    def _running(self) -> dict[tuple[str, str], str]:
        named = ((running_statistic(path), path) for path in self.arrays)
        return {
            kind: path for kind, path in named if kind and kind[1] in ("mean", "var")
        }

    def paths_for(
        self, paths: Sequence[str], root: str, is_parameter: bool
    ) -> list[str]:
        """Its paths for a leaf, under a rule whose own paths start at `root`."""
        own = _below(root, paths)
        found = [path for path in own if path in self.arrays]
        if found or is_parameter:
            return found
        kinds = filter(None, map(running_statistic, own))
        return [self._running[kind] for kind in kinds if kind in self._running]

    def find(self, target: Target, root: str) -> Found | None:
        paths = self.paths_for(target.paths, root, target.is_parameter)
        if not paths:
            return None
        first, *rest = arrays = [self.arrays[path] for path in paths]
        if isinstance(first, jax.ShapeDtypeStruct):
            raise MisfitError("the source has only its shape, and no values")
        if not is_traced(*arrays):
            if overflows(first, dtype := target.leaf.dtype):
                raise MisfitError(f"the source has values beyond the range of {dtype}")
            if not all(each is first or np.array_equal(each, first) for each in rest):
                raise MisfitError(
                    "tied here, but different in the source (drop one there)"
                )
        return Found(held(first), heads=self.heads.get(paths[0]))

    def left_over(self, targets: Sequence[Target], roots: Collection[str]) -> list[str]:
        """The paths of weights and statistics for which the model has no place."""
        places = {
            path
            for root in roots
            for each in targets
            for path in self.paths_for(each.paths, root, each.is_parameter)
        }
        return [paths[0] for paths in self.weights if places.isdisjoint(paths)]


def tree_source(source: object, root: str, adapts: bool) -> TreeSource:
    tree = Tree(source)
    leaves = tree.leaves
    if not leaves:
        raise TypeError(
            f"The source, a {type(source).__name__}, holds no arrays. Pass a tree of "
            "arrays. For a file or PyTorch's tensors, pass "
            "jinit.checkpoint(source, layout='torch')."
        )
    arrays: dict[str, Any] = {}
    weights, statistics = [], set()
    # Parameters come last, so that they win over other state at the same path.
    for leaf in sorted(leaves, key=lambda leaf: leaf.purpose != OTHER):
        paths = [join(root, _COLLECTION.sub("", path)) for path in leaf.paths]
        arrays |= dict.fromkeys(paths, leaf.value)
        if leaf.purpose != OTHER:
            weights.append([*map(_unboxed, paths), *paths])
        if leaf.purpose == STATISTIC or running_statistic(_unboxed(paths[0])):
            statistics.add(_unboxed(paths[0]))
    unboxed = {_unboxed(path): array for path, array in arrays.items()}
    params = read_params(tree) if adapts and tree.modules else {}
    heads = {join(root, path): spec_of(each).heads for path, each in params.items()}
    return TreeSource(unboxed | arrays, weights, statistics, heads)


def _unboxed(path: str) -> str:
    """Restored without a target, a checkpoint has {"value": array} for each box."""
    return path.removesuffix("/value")
