"""Giving each layer of a leaf its `LayerContext`: its place in the model."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jinit._graph.activated import activated_units
from jinit._graph.computation import Computation
from jinit._graph.flow import FlowBuilder
from jinit._graph.images import find_flat_images, grid_of
from jinit._graph.nodes import (
    REARRANGING,
    Node,
    factor_of,
    is_rescaling,
    linear_form,
    reachable,
)
from jinit._graph.signals import activations
from jinit._graph.specs import fused_layout, labels_of
from jinit._graph.uses import Use
from jinit._jax.primitives import PERIODIC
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
        norms = computation.weight_norms.values()
        self._directions = {norm.kernel for norm in norms if norm.is_direct}
        self._flat_images = find_flat_images(computation.nodes)
        self._levels: dict[Node, int] = {}
        for node in computation.nodes:
            level = max((self._levels[operand] for operand in node.inputs), default=0)
            self._levels[node] = level + 1 if computation.uses.kernels(node) else level

    def added_to(self, spec: Spec, leaf: int, shape: Sequence[int]) -> Spec:
        """`spec` with a context for each layer that the leaf holds."""
        images = tuple(self._flat_images.get(leaf, {}).items())
        own_value = self._own_value(leaf)
        unused = LayerContext(flat_images=images, own_value=own_value, flow=self._flow)
        axes = spec.weight.stack_axes
        by_place: dict[tuple[int | None, ...], list[Use]] = {}
        for use in self._graph.uses_of[leaf]:
            by_place.setdefault(tuple(map(use.view.place.get, axes)), []).append(use)
        if not by_place:
            return dataclasses.replace(spec, contexts=(unused,))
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
        return dataclasses.replace(spec, contexts=in_order or (unused,), fused=fused)

    def _context(self, uses: Sequence[Use]) -> LayerContext:
        """The context of one layer's parameter, from all its uses."""
        graph, places, view = self._graph, self._builder.places, uses[0].view
        layers = [use.owner or use for use in uses]
        first = layers[0]
        labels = set[str | None]().union(*map(labels_of, layers))
        is_up = "up" in labels
        kernels = [use for use in layers if use.kind == "kernel"]
        # The steps of a loop that were not read count too, if their number is known.
        repeats = {self._levels[use.node]: use.node.repeats for use in layers}
        turns = sum(int(count) if count < math.inf else 1 for count in repeats.values())
        carries = [graph.carry_gates[use] for use in uses if use in graph.carry_gates]
        keys = dict.fromkeys(use.view.layer for use in uses)
        is_exact = view.is_exact or view.leaf in self._directions
        is_no_table = uses[0].kind == "kernel" or bool(view.place)
        window = first.node.op.window
        context = LayerContext(
            projection=labels.pop() if len(labels) == 1 else None,
            residual=first.join is not None,
            depth=first.depth,
            head=any(use.is_head for use in layers),
            order=first.node.number,
            level=self._levels[first.node],
            turns=turns,
            head_size=first.head_size,
            is_strided=window is not None and max(window.strides, default=1) > 1,
            flat_images=tuple(self._flat_images.get(view.leaf, {}).items()),
            grid=() if is_no_table else grid_of(graph.parameters[view.leaf]),
            carry=carries[0] if carries else None,
            sets_frequencies=self._levels[first.node] == 1 and _feeds_a_wave(first),
            is_in_logits=not graph.logits.isdisjoint(reachable([first.node], _moved)),
            multiplier=view.multiplier if is_exact else math.nan,
            output_factor=_scaled_output(first)[1],
            own_value=self._own_value(view.leaf),
            flow=self._flow,
            runs=tuple(dict.fromkeys(places[use.node] for use in kernels)),
            reads=tuple(itertools.chain(*(self._builder.reads[key] for key in keys))),
            joins=tuple(places[use.join] for use in layers if use.join in places),
        )
        if not kernels or uses[0].kind == "bias":
            return context
        if is_up:
            context = dataclasses.replace(context, activated=activated_units(kernels))
        return _with_surroundings(context, kernels[0])


def _feeds_a_wave(use: Use) -> bool:
    """Whether a kernel's output goes into a sine or a cosine, up to a factor."""

    def onwards(node: Node) -> list[Node]:
        return [user for user in node.users if is_rescaling(user)]

    if use.kind != "kernel":
        return False
    for node in reachable([use.output], onwards):
        if any(user.op.function in PERIODIC for user in node.users):
            return True
    return False


def _moved(node: Node) -> list[Node]:
    """Where a node's entries go next, unchanged but for a factor or a sum."""
    if node.kind == "linear" and len(node.inputs) > 1:
        return []
    return [
        user for user in node.users if user.kind == "linear" or user.kind in REARRANGING
    ]


def _with_surroundings(context: LayerContext, kernel: Use) -> LayerContext:
    """A context with what comes just before a kernel, and just after it."""
    end, output_factor = _scaled_output(kernel)
    ends = activations(end)
    # A softmax's exponential is harmless at any size.
    exponentials = [
        last for last in ends if last.curve.kind == "exponential" and not last.norm
    ]
    curve = (exponentials or ends)[-1].curve
    slope = abs(curve.slope / (end.curve.slope or 1))
    if exponentials:
        slope /= curve.at[0]
    activation = "other" if curve.kind == "exponential" else curve.kind

    factor, node = output_factor * kernel.view.multiplier, kernel.data
    while node is not None and (is_rescaling(node) or node.kind == "sum"):
        # A mean is a sum and a division, which cancel.
        factor *= node.op.entries if node.kind == "sum" else factor_of(node)
        node = node.inputs[0]
    is_own = kernel.node.number == context.order  # and not a tied table's second use
    if is_own and len(ends) == 1 and curve.kind in ("tanh", "sigmoid"):
        # In 2 * sigmoid(2 * x) - 1, the inner 2 is part of the activation. So the
        # factor is how much steeper the whole is than a usual tanh or sigmoid.
        span = abs(curve.at[1e6] - curve.at[-1e6])
        steepness = round(slope / span * (2 if curve.kind == "tanh" else 4), 6) or 1
        context = dataclasses.replace(context, output_factor=output_factor * steepness)
        slope /= steepness
    return dataclasses.replace(
        context,
        activation="exponential" if exponentials else activation,
        slope=slope if math.isfinite(slope) else 1.0,
        head_factor=abs(factor) if math.isfinite(factor) else 1.0,
    )


def _scaled_output(use: Use) -> tuple[Node, float]:
    """A layer's output after the fixed numbers that multiply it, and their product."""
    node, end, factor = use.node, use.output, 1.0
    # A norm may take in its scale before its statistics.
    if use.norm and use.norm.output.number > node.number:
        node = use.norm.output
    # The coefficient of a branch in its join is such a number too.
    form = linear_form(use.join) if use.join else {}
    while len(node.users) == 1 and node not in form:
        (user,) = node.users
        is_rescaled = is_rescaling(user) and user.kind != "slice"
        if not is_rescaled and user is not use.output:
            break
        node, factor = user, factor * (factor_of(user) or 1)
        end = max(end, node, key=lambda step: step.number)
    factor *= form.get(node) or 1
    return end, factor
