"""What a parameter is, from the operation that joins it with the data.

Each such meeting is a *use*. A contraction makes the parameter a kernel, and an index
makes it a table. If it multiplies a norm it is a scale. If it is added to a layer's
output, with one entry for each unit, it is that layer's bias.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

from jinit._core.geometry import Shape
from jinit._graph.layout import AxisMap, at_destinations, through
from jinit._graph.nodes import (
    ENTRYWISE,
    REARRANGING,
    Node,
    Normalization,
    before_rearranging,
    by_side,
    data_inputs,
    dot_dims,
)
from jinit._graph.norms import is_normalized
from jinit._graph.weights import (
    DerivedWeight,
    View,
    indexed_dims,
    picked_rows,
    whole_view,
)
from jinit._jax.primitives import EQUALITY

UseKind: TypeAlias = Literal["kernel", "lookup", "token", "scale", "bias", "other"]
_LINEAR = REARRANGING | {"linear", "pick", "sum"}
_INSERTING = ("concat", "insert", "select")


@dataclasses.dataclass(eq=False)
class Use:
    """One meeting of a parameter with the data, and what is found out about it."""

    kind: UseKind
    view: View
    node: Node
    data: Node | None = None
    layout: AxisMap | None = None  # where the parameter's axes are in `node`
    in_axes: Shape = ()
    batch_axes: Shape = ()
    owner: "Use | None" = None  # of a bias
    bias: "Use | None" = None
    norm: Normalization | None = None  # of a norm's scale or bias

    projection: str | None = None
    # For a fused kernel or its bias, the layout of each share and what that is for.
    shares: list[tuple[AxisMap, str | None]] = dataclasses.field(default_factory=list)
    join: Node | None = None  # the sum that takes it, if it ends a branch
    depth: int | None = None
    head_size: int | None = None
    is_recurrent: bool = False
    is_head: bool = False
    is_time_step: bool = False

    @property
    def identity(self) -> tuple[int, Shape]:
        """Equal for the uses of one layer, in each step of a loop."""
        return self.view.identity

    @property
    def main(self) -> "Use":
        """For a layer's bias the use of its kernel or scale, or else this use."""
        return self.owner or self

    @property
    def kernel_input(self) -> Node:
        """`data`, which a kernel always has."""
        assert self.data is not None
        return self.data

    @property
    def kernel_layout(self) -> AxisMap:
        """`layout`, which a kernel always has."""
        assert self.layout is not None
        return self.layout

    @property
    def output(self) -> Node:
        """Its layer's result, after any bias."""
        return self.bias.node if self.bias else self.node


@dataclasses.dataclass
class Uses:
    """All uses of a model's parameters. Iterating gives them in running order."""

    at: dict[Node, list[Use]] = dataclasses.field(default_factory=dict)
    unclear: set[int] = dataclasses.field(default_factory=set)  # leaves
    adapters: set[int] = dataclasses.field(default_factory=set)  # added to a kernel
    # Products of data with a function of parameters, such as -exp(A), and that data.
    decays: dict[Node, Node] = dataclasses.field(default_factory=dict)
    # Products that apply a weight norm to the output of its kernel.
    weight_norm_steps: set[Node] = dataclasses.field(default_factory=set)

    def __iter__(self) -> Iterator[Use]:
        return itertools.chain(*self.at.values())

    def among(self, nodes: Iterable[Node]) -> list[Use]:
        """The uses at any of these nodes."""
        uses: list[Use] = []
        for node in nodes:
            uses += self.at.get(node, ())
        return uses

    def of_kind(self, node: Node, kind: UseKind) -> list[Use]:
        """The uses of one kind at a node."""
        return [use for use in self.at.get(node, ()) if use.kind == kind]

    def kernels(self, node: Node) -> list[Use]:
        return self.of_kind(node, "kernel") if node in self.at else []

    def kernels_in(self, nodes: Iterable[Node]) -> list[Use]:
        return [use for use in self.among(nodes) if use.kind == "kernel"]


def _is_one_hot(node: Node) -> bool:
    """Whether a node compares indices with a fixed range, as `one_hot` does."""
    source = before_rearranging(node)
    return source.op == EQUALITY and any(operand.is_fixed for operand in source.inputs)


def _kernel(view: View, node: Node, side: int) -> Use:
    """The use of a view that is contracted: a kernel, or a lookup by one-hot rows."""
    data = node.inputs[1 - side]
    layout = at_destinations(view.layout, node, side)
    in_axes = view.axes(node.op.consumed[side])
    if node.kind == "dot":
        batch_axes = view.axes(dot_dims(node, side).batch) + view.picked
        kind: UseKind = "lookup" if _is_one_hot(data) else "kernel"
        return Use(kind, view, node, data, layout, in_axes, batch_axes)
    # Under vmap, the kernels of several models become the groups of one.
    models = {part.axis for part in layout.ranges()[:-1]}
    batch_axes = tuple(axis for axis in view.axes() if axis in models)
    return Use("kernel", view, node, data, layout, in_axes, batch_axes)


def _covers(view: View, layout: AxisMap, owner: Use, outputs: AxisMap) -> bool:
    """Whether a view has one entry for each of a layer's outputs, and no more.

    `layout` is that of the view, and `outputs` that of the layer, in their sum.
    """
    for dim in range(len(layout.dims)):
        extent = layout.extent(dim)
        # A single number is added as it is, with no dimensions.
        axes = view.axes([dim] if view.layout.dims else None)
        if extent == 1 and any(view.shape[axis] > 1 for axis in axes):
            return False
        is_shared = extent == 1 and set(outputs.axes([dim])) <= set(owner.batch_axes)
        if extent != outputs.extent(dim) and not is_shared:
            return False
    return True


class _UseFinder:
    """Notes the uses at each node. Nodes must come in running order."""

    def __init__(
        self,
        weights: Mapping[Node, DerivedWeight],
        magnitudes: Collection[int],
        directions: Collection[int],
    ) -> None:
        self._weights = weights
        self._magnitudes = set(magnitudes)
        self._in_weight_norms = {*magnitudes, *directions}
        # The nodes that hold the whole output of layers which have no bias yet.
        self._unbiased: dict[Node, list[tuple[Use, AxisMap]]] = {}
        self.uses = Uses()

    def visit(self, node: Node) -> None:
        weights = by_side(node, self._weights)
        if self._applies_weight_norm(node, list(weights.values())):
            self.uses.weight_norm_steps.add(node)
            self._pass_on(node)
            return
        uses: list[Use] = []
        for side, weight in weights.items():
            uses += self._uses(weight, node, side)
        if node.kind == "parameter":
            uses = [Use("token", whole_view(node), node)]
        uses = uses or self._experts_bias(node)
        if uses:
            self.uses.at[node] = uses
            layers = [use for use in uses if use.kind in ("kernel", "scale")]
            self._unbiased[node] = [(use, use.layout) for use in layers if use.layout]
        elif _is_linear_in_signal(node):
            self._pass_on(node)

    def _applies_weight_norm(
        self, node: Node, weights: Sequence[DerivedWeight]
    ) -> bool:
        """Whether a node multiplies a kernel's output by `magnitude / norm(kernel)`."""
        if not self._magnitudes or node.kind != "product" or len(weights) != 1:
            return False
        viewed = {view.leaf for view in weights[0].views}
        return viewed <= self._magnitudes and weights[0].leaves <= self._in_weight_norms

    def _experts_bias(self, node: Node) -> list[Use]:
        """Turns a lookup into a bias, if its rows are added to experts' outputs."""
        if node.kind != "linear" or len(node.inputs) != 2:
            return []
        for data, rows in (node.inputs, node.inputs[::-1]):
            source = before_rearranging(rows)
            lookups = self.uses.of_kind(source, "lookup")
            experts = [use for use, _ in self._unbiased.get(data, ()) if use.batch_axes]
            if lookups and experts:
                del self.uses.at[source]
                owner = experts[0]
                owner.bias = Use("bias", lookups[0].view, node, data, owner=owner)
                return [owner.bias]
        return []

    def _pass_on(self, node: Node) -> None:
        """Notes the layers whose whole output `node` still holds, ready for a bias."""
        for side, operand in enumerate(node.inputs):
            if len(operand.users) > 1 and node.is_addition:
                continue
            # Only the last few terms of a long sum can be waiting for their bias.
            for use, layout in self._unbiased.get(operand, [])[-8:]:
                moved = through(layout, node, side)
                is_normed = node.norm is not None and node.norm is not use.norm
                if moved is not None and moved.size == layout.size and not is_normed:
                    self._unbiased.setdefault(node, []).append((use, moved))

    def _uses(self, weight: DerivedWeight, node: Node, side: int) -> Iterator[Use]:
        """A use for each view in `weight`, which is the input `side` of `node`.

        Leaves that were mixed into it are noted as adapters, decays or unclear.
        """
        is_layer = node.kind == "dot" or (node.kind == "conv" and side == 1)
        is_lookup = bool(indexed_dims(node)) and side == 0
        is_known = node.kind in ENTRYWISE or node.kind in _INSERTING
        is_summary = weight.is_reduced and not weight.views
        if is_layer and weight.is_contracted and weight.views:
            self.uses.adapters |= weight.mixed
        elif weight.is_contracted or is_summary or not is_known:
            self.uses.unclear |= weight.mixed
        if node.kind == "product" and weight.mixed and not weight.views:
            self.uses.decays[node] = node.inputs[1 - side]
        for view in weight.views:
            if is_layer:
                yield _kernel(view, node, side)
            elif is_lookup or view.picked:
                rows = picked_rows(view, node) if is_lookup else view
                yield Use("lookup", rows, node, None, rows.layout, rows.picked)
            elif is_known:
                yield self._entrywise(view, node, side)
            else:
                self.uses.unclear.add(view.leaf)

    def _entrywise(self, view: View, node: Node, side: int) -> Use:
        """The use of a view that is inserted among data, added or multiplied."""
        data = next(iter(data_inputs(node)), None)
        use = Use("other", view, node, data, through(view.layout, node, side))
        is_arithmetic = node.kind in ("linear", "product")
        if node.kind in _INSERTING:
            # A vector that is appended end to end, as a policy's log-std, is no token.
            along = view.axes([node.op.axis]) if node.op.axis is not None else ()
            is_appended = view.rank == 1 and any(view.shape[axis] > 1 for axis in along)
            use.kind = "token" if view.size > 1 and not is_appended else "other"
        # What is subtracted is no bias, and a divisor is no scale.
        elif data and use.layout and is_arithmetic and node.op.coefficients[side] > 0:
            if node.kind == "linear":
                self._note_added(use, data, use.layout)
            else:
                _note_multiplied(use, data)
        return use

    def _note_added(self, use: Use, data: Node, layout: AxisMap) -> None:
        """Marks an added view as a layer's bias, a norm's bias or a position table."""
        view, side = use.view, use.node.inputs.index(data)
        # Of joined kernels, a bias has the one that is as far along as itself.
        start = min(layout.starts)
        layers = self._unbiased.get(data, []) if len(data.users) == 1 else []
        layers = sorted(layers, key=lambda layer: min(layer[1].starts) != start)
        for owner, outputs in layers:
            moved = through(outputs, use.node, side)
            if moved and _covers(view, layout, owner, moved):
                use.kind, use.owner, owner.bias = "bias", owner, use
                return
        if is_normalized(data) and view.rank == 1:
            use.kind, use.norm = "bias", data.norm
        elif len(view.axes()) > 1 and view.size > 1:
            use.kind = "token"


def _note_multiplied(use: Use, data: Node) -> None:
    """Marks a view as a scale, if it multiplies a norm's result or a step of that."""
    norm = data.norm if is_normalized(data) else use.node.norm
    if norm is None or norm.kind != "norm" or use.view.size == 1:
        return
    use.kind, use.norm = "scale", norm
    if any(user.kind == "linear" and data in user.inputs for user in use.node.users):
        # x + x * scale
        use.view = dataclasses.replace(use.view, offset=use.view.offset + 1)


def _is_linear_in_signal(node: Node) -> bool:
    """Whether a bias could as well be added after this node as before it."""
    if node.kind in ("product", "dot"):
        signals = [operand for operand in node.inputs if operand.is_learned]
        return node.norm is not None or len(signals) == 1
    return bool(node.op.padding) or node.kind in _LINEAR


def find_uses(
    nodes: Sequence[Node],
    weights: Mapping[Node, DerivedWeight],
    magnitudes: Collection[int],
    directions: Collection[int],
) -> Uses:
    """Every meeting of a parameter with the data, and which kind it is.

    `magnitudes` and `directions` are the leaves of the model's weight norms.
    """
    finder = _UseFinder(weights, magnitudes, directions)
    for node in nodes:
        if node.is_learned:
            finder.visit(node)
    return finder.uses
