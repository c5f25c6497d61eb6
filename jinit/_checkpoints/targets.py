"""The leaves of our model, and the names under which a checkpoint may hold each."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence

from jinit._checkpoints.cells import CellLeaf
from jinit._checkpoints.names import Run, run_of
from jinit._frameworks.conventions import running_statistic
from jinit._params import aliases
from jinit._params.param import Param, spec_of
from jinit._rules.matching import Claim


def _weight_first(names: Run) -> Run:
    """Most checkpoints come from PyTorch, so its name is tried first."""
    return tuple(sorted(names, key=lambda name: name != "weight"))


_NAMES = {
    "kernel": _weight_first(aliases.KERNEL),
    "recurrent_kernel": _weight_first(aliases.KERNEL),
    "bias": tuple(dict.fromkeys(aliases.BIAS + aliases.OFFSET)),
    "scale": _weight_first(aliases.SCALE),
    "embedding": _weight_first(aliases.EMBEDDING),
    "mean": aliases.MEAN,
    "var": aliases.VARIANCE,
}
LEAF_NAMES = frozenset(itertools.chain(*_NAMES.values()))
# What the wrappers that run a cell over time add to its path.
_RNN_WRAPPERS = {"cell": (), "forward_rnn": (), "backward_rnn": ("reverse",)}


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """A leaf, and the claim on each of its parts."""

    views: Sequence[Param]  # one for each path, so several for a tie
    claims: Sequence[Claim]
    is_parameter: bool = True  # else it follows the parameters beside it

    @property
    def leaf(self) -> Param:
        return self.views[0]

    @property
    def paths(self) -> list[str]:
        return [view.path for view in self.views]


def _owner(path: str) -> str:
    return path.rpartition("/")[0]


def _name(path: str) -> str:
    return path.rpartition("/")[2]


class Names:
    """How a source whose root sits at `root` may spell our paths, the best first."""

    def __init__(self, targets: Sequence[Target], root: str) -> None:
        self._root = run_of(root)
        self._beside: dict[str, list[Param]] = defaultdict(list)
        self._cell_biases: dict[str, list[str]] = defaultdict(list)
        views = [v for each in targets for v in each.views if self.covers(v)]
        for view in (v for each in targets if each.is_parameter for v in each.views):
            self._beside[_owner(view.path)].append(view)
        for view in views:
            if view.role == "bias" and spec_of(view).cell:
                self._cell_biases[self._cell_path(view)] += spec_of(view).gates or [""]
        runs = [self._own(view.path) for view in views]
        self._modules = {run[:n] for run in runs for n in range(len(run))}
        # Haiku starts every path with the model's name, and (model, state) with a 0.
        self._has_title = len({run[:1] for run in runs}) == 1 and all(
            len(run) > 2 or run[:1] == ("0",) for run in runs
        )

    def covers(self, view: Param) -> bool:
        return run_of(view.path)[: len(self._root)] == self._root

    def _own(self, path: str) -> Run:
        return run_of(path)[len(self._root) :]

    def spellings(self, path: str) -> list[Run]:
        """The path itself comes first, and the one that is most like a source last."""
        run, options = self._own(path), []
        for n, segment in enumerate(run):
            # Haiku numbers all but the first.
            first, second = ((*run[:n], f"{segment}_{number}") for number in (0, 1))
            is_first = second in self._modules and first not in self._modules
            options.append([segment, first[-1]] if is_first else [segment])
        whole = list(itertools.product(*options))
        return whole + [each[1:] for each in whole if self._has_title and each]

    def has_parameters(self, path: str) -> bool:
        return self.layer_path(path) in self._beside

    def layer_path(self, path: str) -> str:
        statistic = running_statistic(path)
        return statistic[0] if statistic else _owner(path)

    def leaf_names(self, view: Param) -> Run:
        """What a layer of the source may call this leaf."""
        if statistic := running_statistic(view.path):
            return _NAMES.get(statistic[1], ())
        name, beside = _name(view.path), self._beside.get(_owner(view.path), [])
        if view.role in _NAMES:
            is_alone = sum(each.role == view.role for each in beside) == 1
            return _NAMES[view.role] if is_alone or name in LEAF_NAMES else ()
        is_weight = len(beside) == 1 or name in aliases.KERNEL + aliases.SCALE
        return ("weight",) if is_weight else ()

    def attention_layers(self, view: Param, projection: str | None) -> list[Run]:
        """The layer as a part of PyTorch's MultiheadAttention, if it can be one."""
        if projection not in ("query", "key", "value", "output"):
            return []
        module = _owner(view.path)
        attention = _owner(module) if _name(view.path) in LEAF_NAMES else module
        segment = "out_proj" if projection == "output" else f"<{projection}>"
        return [(*each, segment) for each in self.spellings(attention)]

    def layers(self, view: Param) -> list[Run]:
        own = self.spellings(self.layer_path(view.path))
        return own + self.attention_layers(view, view.projection)

    def tensors(self, view: Param) -> list[Run]:
        own, names = self.spellings(view.path), self.leaf_names(view)
        layers = self.spellings(self.layer_path(view.path))
        by_role = _NAMES.get(view.role, ("weight",))
        in_attention = self.attention_layers(view, view.projection)
        return [
            *own,
            *((*layer, name) for layer in layers for name in names),
            # A bare parameter of ours may be a whole layer there.
            *((*layer, name) for layer in own + in_attention for name in by_role),
        ]

    def shares(self, view: Param, share: int, projection: str | None) -> list[Run]:
        """The tensors that may fill one projection of a fused leaf."""
        is_in_layer = _name(view.path) in LEAF_NAMES
        layers = self.spellings(_owner(view.path) if is_in_layer else view.path)
        parts = [(*each, str(share)) for each in layers]
        parts += self.attention_layers(view, projection)
        return [(*part, name) for part in parts for name in _NAMES.get(view.role, ())]

    def _cell_path(self, view: Param) -> str:
        """A cell holds its leaves itself, or in a layer for each matrix."""
        module = _owner(view.path)
        is_layer = any(
            _name(each.path) in aliases.KERNEL for each in self._beside[module]
        )
        return _owner(module) if is_layer else module

    def cells(self, view: Param) -> list[Run]:
        own = self.spellings(self._cell_path(view))
        unwrapped = (
            tuple(part for each in run for part in _RNN_WRAPPERS.get(each, (each,)))
            for run in own
        )
        return list(dict.fromkeys((*unwrapped, *own)))

    def cell_leaf(self, view: Param) -> CellLeaf:
        roles = {each.role for each in self._beside[_owner(view.path)]}
        is_recurrent = view.role == "recurrent_kernel"
        if view.role == "bias":
            is_recurrent = "kernel" not in roles or _name(view.path) == "bias_n"
        gates = self._cell_biases[self._cell_path(view)]
        return CellLeaf(spec_of(view), is_recurrent, gates)
