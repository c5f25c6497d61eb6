"""Following a kernel's units through the computation, to the layers that read them.

The walk starts at the kernel's output, and carries a unit map from node to node. It
notes the biases and norms on the way, and ends at each kernel that reads the units.

It also notes the *activations*: on each way to a reader, the last node that does more
than move, pool, scale or normalize the units. A unit that is 0 there is dead, and its
outgoing weights can be zeroed. Where that would not cut the unit off, as in a residual
stream, the walk reports an obstacle.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jinit._core.geometry import Shape
from jinit._graph import unit_maps
from jinit._graph.computation import Computation
from jinit._graph.layout import AxisMap, through
from jinit._graph.nodes import (
    ENTRYWISE,
    REDUCTIONS,
    Node,
    before_rearranging,
    by_side,
    factor_of,
    is_rescaling,
    upstream,
    walk_in_order,
)
from jinit._graph.uses import Use
from jinit._params.wiring import NO_UNIT

# Each ends the sentence "The units of this layer ...".
_ADDED = "are added to another signal, as in a residual stream"
_PAIRED = "are combined with each other, as in maxout or a fused GLU"
_MIXED = "are mixed by more than a layer or a norm, as in a softmax or an attention"
_RETURNED = (
    "are part of the model's output. If that is only for logging, describe the model "
    "with a forward= that returns the rest"
)
_NOT_PLAIN = "pass through {}, which the model changes before it uses it"
_SHARED = "meet entries of {} that serve other signals too, as in a shared layer"


class _UnitTrail(NamedTuple):
    """What the walk knows of a node that holds some of the units."""

    units: np.ndarray
    activations: dict[Node, np.ndarray]  # the last on each way here, with their maps
    is_activated: bool = False  # it has passed a nonlinear function
    is_summed: bool = False  # another signal was added to it before any such function


class UnitWalk:
    """Follows the units of the kernel `leaf`. `names` has each leaf's, for messages.

    Attributes:
        unit_axes: The leaf's axes that number its units.
        shape: Its sizes on those axes.
        activations: The nodes that show whether the units are dead, with their maps.
        alongside: By leaf, the maps of the biases, scales and the like on the way.
        outgoing: By leaf, the maps of the kernels that read the units.
        obstacle: The first reason why the units can't be followed, or "".
    """

    def __init__(self, graph: Computation, leaf: int, names: Sequence[str]) -> None:
        self._graph, self._names = graph, names
        self._trails: dict[Node, _UnitTrail] = {}
        # The statistics that norms take of the units, each with the parameters that
        # it has met, and their layouts in it.
        self._statistics: dict[Node, list[tuple[Use, AxisMap]]] = {}
        self._maps: dict[Use, np.ndarray | None] = {}  # on the parameters that were met
        self.activations: dict[Node, np.ndarray] = {}
        self.alongside: dict[int, np.ndarray] = {}
        self.outgoing: dict[int, np.ndarray] = {}
        self.obstacle = ""

        uses = graph.uses_of[leaf]
        first = next(use for use in uses if use.kind == "kernel")
        self.unit_axes = _unit_axes(first)
        self.shape = tuple(first.view.shape[axis] for axis in self.unit_axes)
        starts = []
        for use in uses:
            if use.kind == "kernel" and _unit_axes(use) == self.unit_axes:
                starts.append(use)
            else:
                self._block(_SHARED.format(names[leaf]))
        self._walk(starts)
        self._gather_maps()

    def _block(self, obstacle: str) -> None:
        """Notes why the units can't be followed, unless there is a reason already."""
        self.obstacle = self.obstacle or obstacle

    def _walk(self, starts: Sequence[Use]) -> None:
        """Visits each node that the units reach, after all of its inputs."""
        starts_at = {use.node: use for use in starts}
        outputs = set(self._graph.outputs)

        def onwards(node: Node) -> list[Node]:
            return node.users if self._is_of_units(node) else []

        for node in walk_in_order(starts_at, onwards):
            self._visit(node)
            if node in starts_at:
                self._start(starts_at[node])
            if node in self._trails and node in outputs and not _is_state(node):
                self.activations |= self._trails[node].activations
                self._block(_RETURNED)

    def _is_of_units(self, node: Node) -> bool:
        """Whether a node holds some of the units, or a norm's statistic of them."""
        return node in self._trails or node in self._statistics

    def _start(self, use: Use) -> None:
        """Gives the kernel's own output its map."""
        # The units must not also be summed over, or be stored in another order.
        is_tangled = set(self.unit_axes) & {*use.in_axes, *use.view.flipped}
        if is_tangled or not self._is_plain(use):
            self._block(_NOT_PLAIN.format(self._names[use.view.leaf]))
        units = unit_maps.of_kernel_outputs(use.view, use.kernel_layout, self.unit_axes)
        self._trails[use.node] = _UnitTrail(units, {use.node: units})

    def _is_plain(self, kernel: Use) -> bool:
        """Whether a layer multiplies by its stored kernel, or its weight norm."""
        (operand,) = (node for node in kernel.node.inputs if node is not kernel.data)
        weight, norms = self._graph.weights[operand], self._graph.weight_norms
        if any(norm.kernel == kernel.view.leaf for norm in norms.values()):
            return True
        # A noisy layer's second parameter is among the sources, and in no view.
        sources = upstream([operand])
        leaves = {node.argument for node in sources if node.kind == "parameter"}
        viewed = {view.leaf for view in weight.views}
        return leaves == viewed and not weight.mixed and not kernel.view.offset

    def _visit(self, node: Node) -> None:
        """Deals with a node that reads the units, summarizes them or passes them on."""
        trails = by_side(node, self._trails)
        readers = self._graph.uses.kernels(node)
        is_statistic = node.kind in REDUCTIONS and node.norm and self._is_in_norm(node)
        if readers:
            for side, trail in trails.items():
                self._read(readers, side, trail)
        elif is_statistic or not trails:
            self._note_statistic(node)
        else:
            self._carry_on(node, trails)

    def _read(self, readers: Sequence[Use], side: int, data: _UnitTrail) -> None:
        """Notes which entries of a layer's kernels read the units, its input `side`."""
        self.activations |= data.activations
        if data.is_summed:
            self._block(_ADDED)
        for use in readers:
            if not self._is_plain(use):
                self._block(_NOT_PLAIN.format(self._names[use.view.leaf]))
            units = unit_maps.on_kernel(data.units, use.node, side)
            if units is not None:
                units = unit_maps.on_parameter(units, use.view, use.view.layout)
            self._maps[use] = units

    def _parameters_at(self, node: Node) -> list[tuple[Use, AxisMap]]:
        """The parameters that enter a node entry by entry, with their layouts there.

        A norm may multiply its scale into a statistic, before that meets the units.
        """
        uses = self._graph.uses.at.get(node, []) if node.kind in ENTRYWISE else []
        layouts = [(use, use.layout) for use in uses]
        for side, met in by_side(node, self._statistics).items():
            layouts += [(use, through(layout, node, side)) for use, layout in met]
        return [(use, layout) for use, layout in layouts if layout is not None]

    def _note_statistic(self, node: Node) -> None:
        """Notes a node if all its data are statistics of the units, or the units."""
        data = [operand for operand in node.inputs if operand.is_learned]
        if all(map(self._is_of_units, data)):
            self._statistics[node] = self._parameters_at(node)

    def _carry_on(self, node: Node, trails: Mapping[int, _UnitTrail]) -> None:
        """Carries the units on to `node`, or ends this way with an obstacle."""
        activations: dict[Node, np.ndarray] = {}
        for trail in trails.values():
            activations |= trail.activations
        was_activated = any(trail.is_activated for trail in trails.values())
        was_summed = any(trail.is_summed for trail in trails.values())
        adds_signal = self._adds_other_signal(node)

        units = self._units_of(node, trails)
        if adds_signal and (was_activated or node in self._graph.branches):
            self._block(_ADDED)
            units = None
        if units is None:
            self.activations |= activations
            return
        if not node.size or (units == NO_UNIT).all():
            return

        for use, layout in self._parameters_at(node):
            self._maps[use] = unit_maps.on_parameter(units, use.view, layout)
        is_in_norm = self._is_in_norm(node)
        is_activated = was_activated or (_is_nonlinear(node) and not is_in_norm)
        # A factor right behind an activation, as in SELU, is part of that.
        is_late_factor = _is_scaling(node) and activations.keys().isdisjoint(
            node.inputs
        )
        is_late_norm = is_in_norm and was_activated
        dropout_input = _dropout_input(node)
        if dropout_input in self._trails:
            activations = self._trails[dropout_input].activations
        elif node.kind in ENTRYWISE and not is_late_factor and not is_late_norm:
            activations = {node: units}
        is_summed = (was_summed or adds_signal) and not is_activated
        self._trails[node] = _UnitTrail(units, activations, is_activated, is_summed)

    def _units_of(
        self, node: Node, trails: Mapping[int, _UnitTrail]
    ) -> np.ndarray | None:
        """A node's map, from those of its inputs. None after noting an obstacle."""
        if node.kind == "concat" and node.op.axis is not None:
            pieces = {node.inputs[side]: trail.units for side, trail in trails.items()}
            return unit_maps.concatenated(pieces, node, node.op.axis)
        maps = []
        for side, trail in trails.items():
            units = unit_maps.moved(trail.units, node, side)
            if units is None:
                self._block(_why_lost(node))
                return None
            maps.append(unit_maps.compacted(units))
        if not all(np.array_equal(units, maps[0]) for units in maps):
            self._block(_PAIRED)
            return None
        return maps[0]

    def _adds_other_signal(self, node: Node) -> bool:
        """Whether other data enters the units' own entries, and not as a factor."""
        if node.kind not in ENTRYWISE or node.kind == "product":
            return False
        terms = node.inputs[1:] if node.kind == "select" else node.inputs
        signals = [term for term in terms if term.is_data and term.is_float]
        return not all(map(self._is_of_units, signals))

    def _is_in_norm(self, node: Node) -> bool:
        """Whether a node is a step of a norm, with its running mean, scale or bias."""
        if node.norm is not None:
            return node.norm.kind != "softmax"
        uses = self._graph.uses.at.get(node, ())
        has_parameter = any(use.main.norm for use in uses)
        sources = map(before_rearranging, node.inputs)
        return has_parameter or any(source.kind == "statistic" for source in sources)

    def _gather_maps(self) -> None:
        """Joins the maps of each parameter's uses, which must not disagree."""
        kinds: dict[int, set[str]] = defaultdict(set)
        for use, units in self._maps.items():
            # A number that all units share, such as a temperature, stays as it is.
            if units is not None or use.kind == "kernel":
                kinds[use.view.leaf].add(use.kind)
        for leaf, kinds_met in kinds.items():
            units = self._map_of_leaf(leaf)
            if units is not None:
                maps = self.outgoing if "kernel" in kinds_met else self.alongside
                maps[leaf] = units
            elif kinds_met & {"kernel", "bias", "scale"}:
                self._block(_SHARED.format(self._names[leaf]))

    def _map_of_leaf(self, leaf: int) -> np.ndarray | None:
        """A leaf's map over all its uses. None if they disagree on an entry."""
        joined = np.array(unit_maps.OUTSIDE)
        for use in self._graph.uses_of[leaf]:
            if use in self._maps:
                units = self._maps[use]
            else:
                nothing = np.array(NO_UNIT)
                units = unit_maps.on_parameter(nothing, use.view, use.view.layout)
            if units is None:
                return None
            overlap = (joined != unit_maps.OUTSIDE) & (units != unit_maps.OUTSIDE)
            if (overlap & (joined != units)).any():
                return None
            joined = np.maximum(joined, units)
        return unit_maps.compacted(np.maximum(joined, NO_UNIT))

    def incoming(self, rank: int) -> np.ndarray:
        """The map of the kernel itself, which has this rank."""
        others = [axis for axis in range(rank) if axis not in self.unit_axes]
        units = np.arange(math.prod(self.shape)).reshape(self.shape)
        return np.expand_dims(units, others)


def _unit_axes(kernel: Use) -> Shape:
    """The axes of a kernel's outputs, and those along which its leaf is a stack."""
    outputs = kernel.view.leaf_axes(kernel.kernel_layout)
    return tuple(sorted({*outputs, *kernel.view.place}))


def _is_nonlinear(node: Node) -> bool:
    """Whether a node is a nonlinear function of learned signals, entry by entry."""
    if node.kind == "product":
        return all(operand.is_learned for operand in node.inputs)
    if node.kind == "select":
        return node.inputs[0].is_learned
    return node.kind == "elementwise"


def _is_scaling(node: Node) -> bool:
    """Whether a node only moves or multiplies one signal by a number or an array."""
    return is_rescaling(node) or (node.kind == "product" and not _is_nonlinear(node))


def _dropout_input(node: Node) -> Node | None:
    """The array that a node is the dropout of, or None.

    The graph holds dropout as its mean: a factor for the mask, and one that undoes it.
    """
    if node.kind != "linear" or not is_rescaling(node):
        return None
    (first,) = node.inputs
    cancels = math.isclose(factor_of(node) * factor_of(first), 1, rel_tol=1e-3)
    is_pair = first.kind == "linear" and is_rescaling(first)
    return first.inputs[0] if is_pair and cancels else None


def _is_state(output: Node) -> bool:
    """Whether an output is the next value of a running statistic."""
    blend = upstream([output], until=lambda node: node.kind not in ENTRYWISE)
    return any(old.kind == "statistic" and old.shape == output.shape for old in blend)


def _why_lost(node: Node) -> str:
    """The obstacle at a node through which no unit map passes."""
    if node.kind in ("unknown", "top", "insert") and node.equation is not None:
        return f"pass through {node.equation.primitive}, which jinit can't follow"
    return _MIXED


def hidden_kernels(graph: Computation) -> list[int]:
    """The leaves of the kernels that a later kernel depends on, in running order."""
    kernels = graph.uses.kernels_in(graph.uses.at)
    feeding = upstream(use.kernel_input for use in kernels)
    # A spectral norm's power iteration multiplies by a kernel too, but sees no input.
    layers = [use for use in kernels if use.node.from_input and not use.is_head]
    hidden = [use for use in layers if use.node in feeding]
    return list(dict.fromkeys(use.view.leaf for use in hidden))
