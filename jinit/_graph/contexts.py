"""Giving each layer of a leaf its `LayerContext`: its place in the model."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from jinit._graph.computation import Computation
from jinit._graph.flow import FlowBuilder
from jinit._graph.images import find_flat_images, grid_of
from jinit._graph.nodes import Node
from jinit._graph.specs import fused_layout, labels_of
from jinit._graph.surroundings import (
    Surroundings,
    activated_units,
    feeds_a_wave,
    is_added_to,
    scaled_output,
    surroundings_of,
)
from jinit._graph.uses import Use
from jinit._params.context import LayerContext, OwnValue
from jinit._params.spec import Spec


class Contexts:
    """The contexts of a computation's layers. `own_value` tells a leaf's own value."""

    def __init__(
        self, computation: Computation, own_value: Callable[[int], OwnValue]
    ) -> None:
        self._graph, self._own_value = computation, own_value
        with np.errstate(all="ignore"):
            self._builder = FlowBuilder(computation, own_value)
        self._flow = tuple(self._builder.flow)
        self._flat_images = find_flat_images(computation.nodes)
        # The most kernels on a way from the input to each node.
        self._levels: dict[Node, int] = {}
        for node in computation.nodes:
            level = max(map(self._levels.__getitem__, node.inputs), default=0)
            self._levels[node] = level + 1 if computation.uses.kernels(node) else level

    def added_to(self, spec: Spec, leaf: int, shape: Sequence[int]) -> Spec:
        """`spec` with a context for each layer that the leaf holds."""
        axes = spec.weight.stack_axes
        by_place: dict[tuple[int | None, ...], list[Use]] = defaultdict(list)
        for use in self._graph.uses_of[leaf]:
            by_place[tuple(map(use.view.place.get, axes))].append(use)
        if not by_place:
            return dataclasses.replace(spec, contexts=self._unused(leaf))
        contexts = {place: self._context(uses) for place, uses in by_place.items()}
        first = next(iter(contexts))
        # The layers along an axis that is taken all at once share a context.
        indices = [
            [None] * shape[axis] if index is None else range(shape[axis])
            for axis, index in zip(axes, first, strict=True)
        ]
        places = itertools.product(*indices)
        in_order = tuple(contexts.get(place, contexts[first]) for place in places)
        fused = None if spec.gates else fused_layout(by_place[first], axes)
        return dataclasses.replace(
            spec, contexts=in_order or self._unused(leaf), fused=fused
        )

    def _unused(self, leaf: int) -> tuple[LayerContext]:
        """The contexts of a leaf that is part of no layer."""
        images, own_value = (
            tuple(self._flat_images[leaf].items()),
            self._own_value(leaf),
        )
        return (LayerContext(flat_images=images, own_value=own_value, flow=self._flow),)

    def _context(self, uses: Sequence[Use]) -> LayerContext:
        """The context of one layer's parameter, from all its uses."""
        graph, places, view = self._graph, self._builder.places, uses[0].view
        layers = [use.main for use in uses]
        first, level = layers[0], self._levels[layers[0].node]
        labels = set[str | None]().union(*map(labels_of, layers))
        kernels = [use for use in layers if use.kind == "kernel"]
        around, activated = Surroundings(), frozenset[tuple[int, int]]()
        if kernels and uses[0].kind != "bias":
            around = surroundings_of(kernels[0], kernels[0].node is first.node)
            if "up" in labels:
                activated = activated_units(kernels)
        # The steps of a loop that were not read count too, if their number is known.
        repeats = {self._levels[use.node]: use.node.repeats for use in layers}
        turns = sum(int(count) if count < math.inf else 1 for count in repeats.values())
        carries = (graph.carry_gates[use] for use in uses if use in graph.carry_gates)
        read_layers = dict.fromkeys(use.view.layer for use in uses)
        reads = itertools.chain(*(self._builder.reads[key] for key in read_layers))
        is_exact = view.is_exact or view.leaf in graph.directions
        is_no_table = uses[0].kind == "kernel" or bool(view.place)
        window = first.node.op.window
        return LayerContext(
            projection=labels.pop() if len(labels) == 1 else None,
            residual=first.join is not None,
            depth=first.depth,
            head=any(use.is_head for use in layers),
            order=first.node.number,
            level=level,
            turns=turns,
            head_size=first.head_size,
            is_strided=window is not None and max(window.strides, default=1) > 1,
            activated=activated,
            flat_images=tuple(self._flat_images[view.leaf].items()),
            grid=() if is_no_table else grid_of(graph.parameters[view.leaf]),
            carry=next(carries, None),
            sets_frequencies=level == 1 and feeds_a_wave(first),
            is_in_logits=is_added_to(first, graph.logits),
            multiplier=view.multiplier if is_exact else math.nan,
            output_factor=scaled_output(first)[1] * around.steepness,
            activation=around.activation,
            slope=around.slope,
            head_factor=around.head_factor,
            own_value=self._own_value(view.leaf),
            flow=self._flow,
            runs=tuple(dict.fromkeys(places[use.node] for use in kernels)),
            reads=tuple(reads),
            joins=tuple(places[use.join] for use in layers if use.join in places),
        )
