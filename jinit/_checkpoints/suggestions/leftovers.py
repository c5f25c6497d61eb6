"""The leftovers on both sides, in the common terms in which they can be paired."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jinit._checkpoints.binding import Binding
from jinit._checkpoints.checkpoint import Checkpoint
from jinit._checkpoints.converting import is_matrix, layer_of
from jinit._checkpoints.names import CELL_TENSORS, IN_PROJECTIONS, Run
from jinit._checkpoints.suggestions.families import Layer
from jinit._checkpoints.targets import LEAF_NAMES, Target
from jinit._core.geometry import Shape
from jinit._frameworks.conventions import running_statistic
from jinit._params.param import Param, parts, spec_of, stack_sizes

_BIASES = ("bias", "b", "beta", "offset")
_PACKED = (*IN_PROJECTIONS, "out_proj")
_GATES = {"lstm": 4, "gru": 3}


def spelling(binding: Binding, name: str) -> Run:
    return binding.finder.offers[name][0].spelling


def _their_sizes(source: Checkpoint, name: str) -> Shape:
    shape = source.tensors[name].shape
    return (*shape[:-3:-1], *shape[:-2]) if source.layout_of(name) == "flax" else shape


def _their_layer(source: Checkpoint, run: Run, names: dict[str, str]) -> Layer | None:
    """`names` has its tensors by their last segments."""
    shapes = {leaf: _their_sizes(source, name) for leaf, name in names.items()}
    if "weight_ih" in shapes:
        return Layer(run, shapes["weight_ih"], kind="cell")
    if packed := shapes.get("in_proj_weight"):
        return Layer(run, (packed[0] // 3, *packed[1:]), kind="attention")
    if "q_proj_weight" in shapes:
        return Layer(run, shapes["q_proj_weight"], kind="attention")
    main = [shape for leaf, shape in shapes.items() if leaf not in _BIASES]
    bias = next((math.prod(shapes[leaf]) for leaf in _BIASES if leaf in shapes), None)
    has_statistics = any(running_statistic(leaf) for leaf in shapes)
    return Layer(run, max(main, key=len), bias, "", has_statistics) if main else None


def their_layers(binding: Binding, spare: Sequence[str]) -> dict[Layer, list[str]]:
    modules: dict[Run, dict[str, str]] = defaultdict(dict)
    for name in spare:
        *module, leaf = spelling(binding, name)
        is_leaf = leaf in (*LEAF_NAMES, *CELL_TENSORS) or "_proj_" in leaf
        if module and is_leaf:
            modules[tuple(module)][leaf] = name
    layers = (
        (_their_layer(binding.source, *each), each[1]) for each in modules.items()
    )
    return {layer: [*names.values()] for layer, names in layers if layer}


def their_tensors(binding: Binding, spare: Sequence[str]) -> dict[Layer, list[str]]:
    source = binding.source
    return {
        Layer(spelling(binding, name), _their_sizes(source, name)): [name]
        for name in spare
    }


def _our_sizes(view: Param) -> Shape:
    spec = layer_of(view)
    weight = spec.weight
    if not is_matrix(spec):
        return (math.prod(weight.shape),) if view.role == "bias" else weight.shape
    outputs, inputs = weight.size_of(weight.out_axes), weight.size_of(weight.in_axes)
    if spec.cell:
        outputs = _GATES.get(spec.layer, 1) * spec.cell.hidden
        inputs -= spec.cell.hidden if spec.rows else 0
    others = (*weight.batch_axes, *weight.spatial_axes)
    return (outputs, inputs, *(weight.shape[axis] for axis in others))


class OurLayers:
    """The leaves without a source, as layers."""

    def __init__(self, binding: Binding) -> None:
        self._names = names = binding.finder.names
        views = [v for each in binding.finder.matches for v in each.views]
        views = [view for view in views if names.covers(view)]
        self.runs = [names.spellings(names.layer_path(v.path))[-1] for v in views]
        self.paths = [names.spellings(view.path)[-1] for view in views]
        # Where the whole model is one stack, its numbers come before its many names.
        self._is_branched = len({run[:1] for run in self.runs}) > 1
        self._unstacked = {
            run[:n]
            for run, view in zip(self.runs, views, strict=True)
            for n in range(len(run) + 1)
            if not stack_sizes(view)
        }

    def _in_stack(self, view: Param, run: Run, **fields: Any) -> Iterator[Layer]:
        lengths = range(0 if self._is_branched else min(1, len(run)), len(run) + 1)
        at = next((n for n in lengths if run[:n] not in self._unstacked), len(run))
        first = parts(view)[0]
        words = {first.projection or "", "head" * first.head}
        if spec_of(view).fused:
            words -= {"query"}
        if view.layer == "attention":
            words.add("attention")
        if first.projection in ("up", "down"):
            words.add("mlp")
        for place in np.ndindex(stack_sizes(view)):
            yield Layer(
                run,
                _our_sizes(view),
                place=place,
                stack_at=at,
                words=frozenset(words - {""}),
                depth=first.depth,
                **fields,
            )

    def layers(
        self, lacking: Sequence[Target], packs: bool
    ) -> dict[Layer, list[Target]]:
        """With `packs`, an attention's q, k and v are one layer, as in PyTorch's."""
        names, modules = self._names, defaultdict(list)
        for target in lacking:
            view = next((v for v in target.views if v.role == "embedding"), target.leaf)
            if not names.covers(view):
                continue
            if spec_of(view).cell:
                runs = names.cells(view)
                modules[tuple(runs), "cell"].append((view, target))
            elif packs and view.projection in ("query", "key", "value"):
                runs = [run[:-1] for run in names.attention_layers(view, "query")]
                modules[tuple(runs), "attention"].append((view, target))
            elif view.path.rpartition("/")[2] in LEAF_NAMES or not target.is_parameter:
                modules[tuple(names.layers(view)), ""].append((view, target))
        found: dict[Layer, list[Target]] = {}
        for (aliases, kind), members in modules.items():
            views = [view for view, _ in members]
            main = min(views, key=_importance)
            biases = [_our_sizes(v)[0] for v in views if v.role == "bias" and not kind]
            own = [run for run in aliases if not run or run[-1] not in _PACKED]
            layers = self._in_stack(
                main,
                min(reversed(own or aliases), key=len),
                aliases=aliases,
                kind=kind,
                bias=biases[0] if biases else None,
                has_statistics=not all(each.is_parameter for _, each in members),
            )
            found |= {layer: [each for _, each in members] for layer in layers}
        return found

    def tensors(self, lacking: Sequence[Target]) -> dict[Layer, Target]:
        names = self._names
        return {
            layer: target
            for target in lacking
            if names.covers(view := target.leaf)
            for layer in self._in_stack(
                view, names.spellings(view.path)[-1], aliases=tuple(names.tensors(view))
            )
        }


def _importance(view: Param) -> tuple[bool, ...]:
    is_query = view.projection in (None, "query")
    return view.role != "kernel", view.role in ("bias", "other"), not is_query
