"""The leaves of our model, and the names under which a source may hold each."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence

from jinit._checkpoints.cells import CellLeaf
from jinit._checkpoints.names import Segments, Spellings, leaf_name, segments_of
from jinit._frameworks.conventions import running_statistic
from jinit._params import aliases
from jinit._params.param import Param, spec_of
from jinit._rules.matching import Claim

_NAMES_BY_ROLE = {
    "kernel": aliases.KERNEL,
    "recurrent_kernel": aliases.KERNEL,
    "bias": aliases.BIAS + aliases.OFFSET,
    "scale": aliases.SCALE,
    "embedding": aliases.EMBEDDING,
    "mean": aliases.MEAN,
    "var": aliases.VARIANCE,
}
_LAYER_LEAVES = frozenset(itertools.chain(*_NAMES_BY_ROLE.values()))
# What the wrappers that run a cell over time add to its path, and what PyTorch has.
_RNN_WRAPPERS = {"cell": "", "forward_rnn": "", "backward_rnn": "reverse"}


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """A leaf, and the claim on each of its parts."""

    views: Sequence[Param]  # one for each path, so several for a tie
    claims: Sequence[Claim]
    is_parameter: bool = True  # else a statistic or a buffer

    @property
    def leaf(self) -> Param:
        return self.views[0]

    @property
    def paths(self) -> list[str]:
        return [view.path for view in self.views]


def module_of(path: str) -> str:
    """The layer that a leaf belongs to. A statistic may lie deeper than its norm."""
    statistic = running_statistic(path)
    return statistic[0] if statistic else path.rpartition("/")[0]


def _leaves_in(layers: Sequence[Segments], names: Sequence[str]) -> list[Segments]:
    """Each of these leaves in each of these layers."""
    return [(*layer, name) for layer, name in itertools.product(layers, names)]


class TargetNames:
    """How a source whose root sits at `root` may spell our paths, the best first."""

    def __init__(self, targets: Sequence[Target], root: str) -> None:
        self._root = segments_of(root)
        self._parameters: dict[str, list[Param]] = defaultdict(list)  # by module
        self._biased_gates: dict[str, list[str]] = defaultdict(list)  # by cell
        views = []
        for target in targets:
            for view in filter(self.covers, target.views):
                views.append(view)
                if target.is_parameter:
                    self._parameters[module_of(view.path)].append(view)
        for view in views:
            if view.role == "bias" and spec_of(view).cell:
                self._biased_gates[self._cell_of(view)] += spec_of(view).gates or [""]
        paths = [self._below_root(view.path) for view in views]
        self._spellings = Spellings(paths, may_have_title=True)

    def covers(self, view: Param) -> bool:
        """Whether the leaf lies under the root."""
        return segments_of(view.path)[: len(self._root)] == self._root

    def _below_root(self, path: str) -> Segments:
        return segments_of(path)[len(self._root) :]

    def spellings(self, path: str) -> list[Segments]:
        """The path below the root, and then how other libraries would write it."""
        return self._spellings.of(self._below_root(path))

    def in_model(self, path: Segments) -> list[Segments]:
        """The paths that a name of the source may stand for, with root and title."""
        return [(*self._root, *path), (*self._root, *self._spellings.title, *path)]

    def tensors(self, view: Param) -> list[Segments]:
        """The names of a tensor that could fill this leaf."""
        as_leaf = self.spellings(view.path)
        as_layer = self.spellings(module_of(view.path))
        names = as_leaf + _leaves_in(as_layer, self._leaf_names(view))
        if leaf_name(view.path) == "value":  # a box, restored as a dict
            names += as_layer
        # A bare parameter of ours may be a whole layer there.
        layers = as_leaf + self._in_attention(view, view.projection)
        return names + _leaves_in(layers, _NAMES_BY_ROLE.get(view.role, ["weight"]))

    def _leaf_names(self, view: Param) -> Sequence[str]:
        """What a layer of the source may call this leaf."""
        statistic = running_statistic(view.path)
        if statistic:
            return _NAMES_BY_ROLE.get(statistic[1], ())
        name, beside = leaf_name(view.path), self._parameters[module_of(view.path)]
        if view.role in _NAMES_BY_ROLE:
            is_alone = [other.role for other in beside].count(view.role) == 1
            if is_alone or name in _LAYER_LEAVES:
                return _NAMES_BY_ROLE[view.role]
        elif beside == [view] or name in aliases.KERNEL + aliases.SCALE:
            return ["weight"]
        return ()

    def _layer_of(self, view: Param) -> str:
        """The layer that holds the leaf. A bare parameter is a layer itself."""
        is_in_layer = leaf_name(view.path) in _LAYER_LEAVES
        return module_of(view.path) if is_in_layer else view.path

    def _in_attention(self, view: Param, projection: str | None) -> list[Segments]:
        """The layer as a part of PyTorch's MultiheadAttention, if it can be one."""
        if projection not in ("query", "key", "value", "output"):
            return []
        attention = self._layer_of(view).rpartition("/")[0]
        layer = "out_proj" if projection == "output" else f"<{projection}>"
        return _leaves_in(self.spellings(attention), [layer])

    def shares(self, view: Param, share: int, projection: str | None) -> list[Segments]:
        """The names of a tensor that could fill one projection of a fused leaf."""
        layers = _leaves_in(self.spellings(self._layer_of(view)), [str(share)])
        layers += self._in_attention(view, projection)
        return _leaves_in(layers, _NAMES_BY_ROLE.get(view.role, ()))

    def _cell_of(self, view: Param) -> str:
        """A cell holds its leaves itself, or in a layer for each matrix."""
        module = module_of(view.path)
        names = {leaf_name(other.path) for other in self._parameters[module]}
        return module if names.isdisjoint(aliases.KERNEL) else module.rpartition("/")[0]

    def in_cell(self, view: Param, name: str) -> list[Segments]:
        """The names of the tensor `name` of the PyTorch cell that has this leaf."""
        spellings, unwrapped = self.spellings(self._cell_of(view)), []
        for cell in spellings:
            segments = [_RNN_WRAPPERS.get(segment, segment) for segment in cell]
            unwrapped.append(tuple(filter(None, segments)))
        return _leaves_in(unwrapped + spellings, [name])

    def cell_leaf(self, view: Param) -> CellLeaf:
        """What a leaf is to its cell."""
        roles = {other.role for other in self._parameters[module_of(view.path)]}
        is_recurrent = view.role == "recurrent_kernel"
        if view.role == "bias":
            is_recurrent = "kernel" not in roles or leaf_name(view.path) == "bias_n"
        gates = self._biased_gates[self._cell_of(view)]
        return CellLeaf(spec_of(view), is_recurrent, gates)
