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
from jinit._params.paths import parent_of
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
    """A leaf of our model, and which rule has claimed each of its parts.

    Attributes:
        by_path: The leaf under each of its paths. A tied leaf has several.
        claims: One for each part.
        is_parameter: False for a running statistic or a buffer.
    """

    by_path: Sequence[Param]
    claims: Sequence[Claim]
    is_parameter: bool = True

    @property
    def leaf(self) -> Param:
        return self.by_path[0]

    @property
    def paths(self) -> list[str]:
        return [leaf.path for leaf in self.by_path]


def module_of(path: str) -> str:
    """The layer that a leaf belongs to. A statistic may lie deeper than its norm."""
    statistic = running_statistic(path)
    return statistic[0] if statistic else parent_of(path)


def _leaves_in(layers: Sequence[Segments], names: Sequence[str]) -> list[Segments]:
    """Each of these leaves in each of these layers."""
    return [(*layer, name) for layer, name in itertools.product(layers, names)]


class TargetNames:
    """The names that a source may have for our leaves. Lists have the best first.

    `root` is the path in our model at which the source's root sits.
    """

    def __init__(self, targets: Sequence[Target], root: str) -> None:
        self._root = segments_of(root)
        self._parameters: dict[str, list[Param]] = defaultdict(list)  # by module
        leaves = []
        for target in targets:
            for leaf in filter(self.covers, target.by_path):
                leaves.append(leaf)
                if target.is_parameter:
                    self._parameters[module_of(leaf.path)].append(leaf)
        self._biased_gates: dict[str, list[str]] = defaultdict(list)  # by cell
        for leaf in leaves:
            if leaf.role == "bias" and spec_of(leaf).cell:
                self._biased_gates[self._cell_of(leaf)] += spec_of(leaf).gates or [""]
        paths = [self._below_root(leaf.path) for leaf in leaves]
        self._spellings = Spellings(paths, may_have_name=True)

    def covers(self, leaf: Param) -> bool:
        """Whether the leaf lies under the root."""
        return segments_of(leaf.path)[: len(self._root)] == self._root

    def _below_root(self, path: str) -> Segments:
        return segments_of(path)[len(self._root) :]

    def spellings(self, path: str) -> list[Segments]:
        """The path below the root, and then how other libraries would write it."""
        return self._spellings.of(self._below_root(path))

    def in_model(self, path: Segments) -> list[Segments]:
        """The paths in our model that a source's name may stand for."""
        return [(*self._root, *path), (*self._root, *self._spellings.model_name, *path)]

    def tensors(self, leaf: Param) -> list[Segments]:
        """The names of a tensor that could fill this leaf."""
        as_leaf = self.spellings(leaf.path)
        as_layer = self.spellings(module_of(leaf.path))
        names = as_leaf + _leaves_in(as_layer, self._leaf_names(leaf))
        if leaf_name(leaf.path) == "value":  # a box, restored as a dict
            names += as_layer
        # A bare parameter of ours may be a whole layer there.
        layers = as_leaf + self._in_attention(leaf, leaf.projection)
        return names + _leaves_in(layers, _NAMES_BY_ROLE.get(leaf.role, ["weight"]))

    def _leaf_names(self, leaf: Param) -> Sequence[str]:
        """What a layer of the source may call this leaf."""
        statistic = running_statistic(leaf.path)
        if statistic:
            return _NAMES_BY_ROLE.get(statistic[1], ())
        name, beside = leaf_name(leaf.path), self._parameters[module_of(leaf.path)]
        if leaf.role in _NAMES_BY_ROLE:
            is_alone = [other.role for other in beside].count(leaf.role) == 1
            if is_alone or name in _LAYER_LEAVES:
                return _NAMES_BY_ROLE[leaf.role]
        elif beside == [leaf] or name in aliases.KERNEL + aliases.SCALE:
            return ["weight"]
        return ()

    def _layer_of(self, leaf: Param) -> str:
        """The layer that holds the leaf. A bare parameter is a layer itself."""
        is_in_layer = leaf_name(leaf.path) in _LAYER_LEAVES
        return module_of(leaf.path) if is_in_layer else leaf.path

    def _in_attention(self, leaf: Param, projection: str | None) -> list[Segments]:
        """The names of the leaf's layer in PyTorch's MultiheadAttention, if any."""
        if projection not in ("query", "key", "value", "output"):
            return []
        attention = parent_of(self._layer_of(leaf))
        layer = "out_proj" if projection == "output" else f"<{projection}>"
        return _leaves_in(self.spellings(attention), [layer])

    def shares(self, leaf: Param, share: int, projection: str | None) -> list[Segments]:
        """The names of a tensor that could fill one projection of a fused leaf."""
        layers = _leaves_in(self.spellings(self._layer_of(leaf)), [str(share)])
        layers += self._in_attention(leaf, projection)
        return _leaves_in(layers, _NAMES_BY_ROLE.get(leaf.role, ()))

    def _cell_of(self, leaf: Param) -> str:
        """The path of the recurrent cell that a leaf belongs to."""
        # A cell holds its leaves itself, or in a dense layer for each matrix.
        module = module_of(leaf.path)
        names = {leaf_name(other.path) for other in self._parameters[module]}
        return module if names.isdisjoint(aliases.KERNEL) else parent_of(module)

    def in_cell(self, leaf: Param, name: str) -> list[Segments]:
        """The full names of a tensor such as weight_ih, in this leaf's cell."""
        spellings, unwrapped = self.spellings(self._cell_of(leaf)), []
        for cell in spellings:
            segments = [_RNN_WRAPPERS.get(segment, segment) for segment in cell]
            unwrapped.append(tuple(filter(None, segments)))
        return _leaves_in(unwrapped + spellings, [name])

    def cell_leaf(self, leaf: Param) -> CellLeaf:
        """Describes a leaf of a recurrent cell, for filling it from PyTorch's."""
        roles = {other.role for other in self._parameters[module_of(leaf.path)]}
        is_recurrent = leaf.role == "recurrent_kernel"
        if leaf.role == "bias":
            is_recurrent = "kernel" not in roles or leaf_name(leaf.path) == "bias_n"
        gates = self._biased_gates[self._cell_of(leaf)]
        return CellLeaf(spec_of(leaf), is_recurrent, gates)
