"""What a source could not fill and what it has left over, gathered into one message."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from jinit._checkpoints.adapting import Found, advice
from jinit._checkpoints.binding import Binding, is_buffer
from jinit._checkpoints.checkpoint import LAYOUTS, Checkpoint
from jinit._checkpoints.converting import MisfitError, is_matrix, layer_of
from jinit._checkpoints.copying import CopyFrom
from jinit._checkpoints.doubts import doubts
from jinit._checkpoints.lazy import Lazy
from jinit._checkpoints.names import glob_of
from jinit._checkpoints.suggestions.message import suggestions
from jinit._checkpoints.targets import Target
from jinit._checkpoints.trees import TreeSource
from jinit._core.errors import bullets
from jinit._display.folding import folded, folded_groups, pattern_of, ranges
from jinit._frameworks.conventions import running_statistic
from jinit._params.param import Param, spec_of
from jinit._rules.advice import nearest_paths

_MOST_ADVISED = 20


def _is_running(path: str) -> bool:
    statistic = running_statistic(path)
    return statistic is not None and statistic[1] in ("mean", "var")


class TreeAccount:
    def __init__(self, source: TreeSource, targets: Sequence[Target]) -> None:
        self._source, self._targets = source, targets
        self._roots: set[str] = set()
        self._problems: dict[str, str] = {}
        self._layers: set[str] = set()  # those that it fills
        self._filled: set[Target] = set()
        self._slices = False

    def find(self, target: Target, root: str, action: CopyFrom) -> Found | None:
        self._roots.add(root)
        self._slices |= action.resize == "slice"
        self._filled.add(target)
        self._layers.update(path.rpartition("/")[0] for path in target.paths)
        try:
            found = self._source.find(target, root)
        except MisfitError as error:
            self.refuse(target, root, str(error))
            return None
        if found is None:
            problem = "not in the source"
            if len(self._problems) < _MOST_ADVISED:
                near = nearest_paths(target.leaf.path, self._source.arrays, 1, 0.5)
                problem += "".join(f" (nearest: {each})" for each in near)
            self.refuse(target, root, problem)
        return found

    def refuse(self, target: Target, root: str, problem: str) -> None:
        self._problems[" = ".join(target.paths)] = problem

    def refuse_shape(self, target: Target, root: str, values: Lazy) -> None:
        sizes = f"{target.leaf.shape} here, {values.shape} in the source"
        self.refuse(target, root, sizes + advice(values, target.leaf, slices=False))

    def _dropped_statistics(self) -> list[str]:
        """Ours that stay at their start, though the source has some for that layer."""
        unfilled = {
            (running_statistic(each.leaf.path) or each.leaf.path.rpartition("/"))[
                0
            ]: each
            for each in self._targets
            if not each.is_parameter and each not in self._filled
        }
        unfilled = {k: each for k, each in unfilled.items() if k in self._layers}
        if not unfilled:
            return []
        spare = self._source.left_over(self._targets, self._roots)
        spare = [path for path in spare if path in self._source.statistics]
        return [
            f"the statistics of {layer or 'the norm'}: not in the source, whose own "
            f"fit nowhere (nearest: {nearest_paths(each.leaf.path, spare, 1)[0]})"
            for layer, each in (unfilled.items() if spare else ())
        ]

    def error(self) -> str | None:
        lines = [f"{path}: {problem}" for path, problem in self._problems.items()]
        if not (lines := lines + self._dropped_statistics()):
            return None
        return (
            "copy_from cannot fill these parameters. Check at=, grow= and resize=, or "
            "give them another rule first:" + bullets(lines)
        )

    def warning(self) -> str | None:
        spare = self._source.left_over(self._targets, self._roots)
        if self._slices:
            ours = {pattern_of(each.leaf.path) for each in self._targets}
            spare = [path for path in spare if pattern_of(path) not in ours]
        if not spare:
            return None
        return (
            "copy_from leaves out these parts of its source, as the model has no place "
            "for them. If that is meant, pass a source without them:"
            + bullets(folded(spare), 30)
        )


def _by_layer(notes: Iterable[tuple[str, str]]) -> list[str]:
    """Names with their notes. Repeats are folded, and a layer's leaves share a line."""
    by_name, layers = dict(notes), defaultdict(list)
    for pattern, names in folded_groups(by_name):
        first, *others = dict.fromkeys(by_name[name] for name in names)
        note = f"{first}..{others[-1]}" if others else first
        found = re.fullmatch(r"(.*[./])([^./{}]+)", pattern)
        layer, leaf = found.groups() if found else (pattern, "")
        layers[layer].append(f"{leaf} {note}")
    return [layer + ", ".join(leaves) for layer, leaves in layers.items()]


class CheckpointAccount:
    def __init__(self, source: Checkpoint, targets: Sequence[Target]) -> None:
        self._source, self._targets = source, targets
        self._bindings: dict[str, Binding] = {}
        self._names: dict[tuple[Target, str], dict[int | None, list[str]]] = {}
        self._missing: dict[Target, str] = {}  # with the root of their rule
        self._missing_layers: dict[Target, set[int]] = defaultdict(set)
        self._misfits: dict[Target, tuple[list[str], str]] = {}
        self._contradicted: dict[str, str] = {}  # tensors, and the layout that fits
        self._confirmed = False  # whether any matrix fits only as its layout says
        self._adapts = self._slices = False

    def find(self, target: Target, root: str, action: CopyFrom) -> Found | None:
        if root not in self._bindings:
            self._bindings[root] = Binding(self._source, self._targets, root)
        self._adapts |= action.grow is not None or action.resize is not None
        self._slices |= action.resize == "slice"
        self._names[target, root] = self._bindings[root].names_of(target)
        try:
            found = self._bindings[root].find(target)
        except MisfitError as error:
            if error.args or not self._contradicts(target, root):
                self.refuse(target, root, str(error) or self._sizes(target, root))
            return None
        leaf = target.leaf
        if found is None:
            is_quantized = leaf.dtype.itemsize == 1 and len(leaf.shape) > 1
            if target.is_parameter or is_quantized or _is_running(leaf.path):
                self._missing[target] = root
        elif found.values.shape != leaf.shape:
            return None if self._contradicts(target, root) else found
        elif not self._confirmed and is_matrix(layer_of(leaf)):
            self._confirmed = len(self._fitting_layouts(target, root)) == 1
        return found

    def _contradicts(self, target: Target, root: str) -> bool:
        """Refuses a misfit that the other layout explains. Nothing may adapt that."""
        for layout in self._fitting_layouts(target, root):
            sizes = self._sizes(target, root)
            self.refuse(target, root, f"{sizes}. It fits only as layout={layout!r}")
            self._contradicted |= dict.fromkeys(self._all_names(target, root), layout)
            return True
        return False

    def _fitting_layouts(self, target: Target, root: str) -> list[str]:
        fitting: list[str] = []
        for layout in LAYOUTS:
            try:
                found = self._bindings[root].find(target, layout)
            except MisfitError:
                continue
            if found is not None and found.values.shape == target.leaf.shape:
                fitting.append(layout)
        return fitting

    def names_of(self, target: Target, root: str, index: int | None) -> tuple[str, ...]:
        names = self._names[target, root]
        return tuple(names.get(index) or names.get(None, ()))

    def _all_names(self, target: Target, root: str) -> list[str]:
        return [name for own in self._names[target, root].values() for name in own]

    def _sizes(self, target: Target, root: str) -> str:
        shapes = (self._source.tensors[n].shape for n in self._all_names(target, root))
        theirs = " and ".join(map(str, dict.fromkeys(shapes)))
        return f"{target.leaf.shape} here, {theirs} in the source"

    def refuse(self, target: Target, root: str, problem: str) -> None:
        self._misfits[target] = (self._all_names(target, root), problem)

    def refuse_shape(self, target: Target, root: str, values: Lazy) -> None:
        hint = advice(values, target.leaf, slices=True)
        self.refuse(target, root, self._sizes(target, root) + hint)

    def miss_layer(self, target: Target, root: str, part: Param) -> None:
        assert part.index is not None
        self._missing_layers[target].add(part.index)

    def _unused(self) -> list[str]:
        tensors, bindings = self._source.tensors, self._bindings.values()
        used = {name for name in tensors if any(each.uses(name) for each in bindings)}
        sliced = set(map(pattern_of, used)) if self._slices else set()
        return [
            name
            for name in tensors
            if name not in used
            and not is_buffer(name, tensors)
            and pattern_of(name) not in sliced
        ]

    def _misfit_lines(self) -> list[str]:
        alike: dict[object, list[Target]] = defaultdict(list)
        for target, (_, problem) in self._misfits.items():
            alike[pattern_of(target.leaf.path), problem].append(target)
        lines = []
        for targets in alike.values():
            paths = folded(each.leaf.path for each in targets)
            names = folded(name for each in targets for name in self._misfits[each][0])
            problem = self._misfits[targets[0]][1]
            lines.append(f"{', '.join(paths)}, from {', '.join(names)}: {problem}")
        return lines

    def _layout_advice(self) -> str:
        layouts = set(self._contradicted.values())
        if len(layouts) == 1 and not self._confirmed:
            return (
                f"No matrix needs the present layout: write layout={layouts.pop()!r}."
            )
        globs = {glob_of(name): each for name, each in self._contradicted.items()}
        layout = globs | {
            k: v for k, v in self._source.layouts.items() if k not in globs
        }
        return (
            f"The shapes suggest layout={layout!r}. A square matrix can't tell, so add "
            "those that are stored like these."
        )

    def error(self) -> str | None:
        unused, bindings = self._unused(), self._bindings.values()
        copies = {name for each in bindings for name in each.copies}
        spare = [name for name in unused if self._missing or name not in copies]
        unclaimed = {name: path for b in bindings for name, path in b.unclaimed.items()}
        missing = [(each.leaf.path, f"{each.leaf.shape}") for each in self._missing]
        missing += [
            (target.leaf.path, f"in layers {ranges(indices)}")
            for target, indices in self._missing_layers.items()
        ]
        shapes = {name: f"{self._source.tensors[name].shape}" for name in spare}
        sections = {
            "These have no source": _by_layer(missing),
            "Nothing uses these tensors": _by_layer(
                each for each in shapes.items() if each[0] not in unclaimed
            ),
            "These tensors have a place, but no rule claims it": _by_layer(
                each for each in shapes.items() if each[0] in unclaimed
            ),
            "These do not fit": self._misfit_lines(),
        }
        lines = [f"{title}:{bullets(own)}" for title, own in sections.items() if own]
        if not lines:
            return None
        leaves = [each.leaf for each in (*self._missing, *self._misfits)]
        if any(spec_of(each).inferred and len(each.shape) > 2 for each in leaves):
            lines.append(
                "Only names say what some of these are. To tell stacks, heads and "
                "windows apart, use jinit.init, or layers=jinit.describe(model, x)."
            )
        if self._contradicted:
            lines.append(self._layout_advice())
        root = next(iter(self._missing.values()), next(iter(self._bindings)))
        lacking = [target for target, own in self._missing.items() if own == root]
        lines += suggestions(self._bindings[root], lacking, spare, self._adapts)
        return "\n".join([f"{self._source!r} does not fit the model.", *lines])

    def warning(self) -> str | None:
        filled = (
            (target.leaf, name)
            for target, root in self._names
            for name in self._all_names(target, root)
        )
        return doubts(self._source, filled)
