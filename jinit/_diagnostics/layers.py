"""Finding the layers of a computation, and the array that is each one's output.

A *use* is one meeting of a parameter with the data, such as `x @ kernel` or `y + bias`.
Parameters are grouped into layers by their paths. Each layer's uses are then cut into
calls, and the last use of a call gives its output.
"""

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from jinit._core.geometry import Shape
from jinit._diagnostics.measuring import summarizer
from jinit._diagnostics.probing import LoopSteps, Tap
from jinit._graph.computation import Computation
from jinit._graph.curves import IDENTITY, Curve
from jinit._graph.layout import is_tracked
from jinit._graph.nodes import (
    CONTRACTIONS,
    ENTRYWISE,
    REARRANGING,
    Node,
    in_order,
    reachable,
)
from jinit._graph.norms import is_normalized
from jinit._graph.signals import activations
from jinit._graph.uses import Use
from jinit._model.tree import Tree
from jinit._params.param import Param, spec_of
from jinit._params.paths import parent_of

# Of the uses in a call, the first kind here stands for the layer.
_MAIN_FIRST = ("kernel", "lookup", "scale", "token", "other", "bias")
_SATURATED_LOGIT = 5.3  # beyond it, a sigmoid has under 2% of its largest slope


@dataclasses.dataclass(frozen=True, eq=False)
class LayerCall:
    """One call of a layer, or all the calls that a loop makes with the same weights."""

    path: str
    param: Param  # its kernel, table or scale
    use: Use  # of that parameter
    node: Node  # its output
    steps: LoopSteps
    activation: Curve  # what the output goes straight into
    is_normalized: bool  # a norm lies on every way from it to the model's output

    @property
    def index(self) -> int | None:
        """Its place in a stack of layers, if it is in one."""
        index = 0
        for axis, position in self.use.view.place.items():
            index = index * self.param.shape[axis] + position
        return index if self.use.view.place else None

    @property
    def name(self) -> str:
        name = self.path or "(model)"
        return name if self.index is None else f"{name}[{self.index}]"

    @property
    def stack_shape(self) -> Shape:
        """A shape that has one entry for each layer of its parameter's stack."""
        sizes, place = enumerate(self.use.view.shape), self.use.view.place
        return tuple(size if axis in place else 1 for axis, size in sizes)

    @property
    def unit_axes(self) -> list[int]:
        """The output's axes that come from the parameter, and not from the data."""
        layout = (self.use.bias or self.use).layout
        if layout is None or len(layout.dims) != len(self.node.shape):
            return []
        return [axis for axis, dim in enumerate(layout.dims) if is_tracked(dim)]

    @functools.cached_property
    def tap(self) -> Tap:
        """The tap that measures its output, and the gradient there."""
        axis = max(self.unit_axes, default=-1)
        if axis == len(self.node.shape) - 1:
            axis = -1  # so that more layers share a meter
        meter = gradient_meter = summarizer(axis)
        if self.activation.kind in ("tanh", "sigmoid"):
            meter = summarizer(axis, _saturation_limits(self.activation))
        return Tap(self.node.address, meter, None, gradient_meter, self.steps)


def _saturation_limits(curve: Curve) -> tuple[float, float]:
    """The inputs beyond which a bounded activation is flat, if it is like a sigmoid."""
    left, right = curve.at[-1e6], curve.at[1e6]
    level = (curve.at[0] - left) / (right - left)
    if not 0 < level < 1 or not curve.slope:
        return -math.inf, math.inf
    rate = curve.slope / ((right - left) * level * (1 - level))
    centre = math.log(1 / level - 1) / rate
    reach = _SATURATED_LOGIT / abs(rate)
    return centre - reach, centre + reach


def _params_by_module(params: Mapping[str, Param]) -> dict[str, list[Param]]:
    """The parameters by their modules' paths. A cell with its children is one."""
    kernel_counts = Counter(
        parent_of(path)
        for path, param in params.items()
        if param.role.endswith("kernel")
    )
    modules = defaultdict(list)
    for path, param in params.items():
        module = parent_of(path)
        if spec_of(param).cell and kernel_counts[module] < 2:
            module = parent_of(module)
        # WeightNorm's scale belongs to the layer that it wraps.
        if (param.layer, param.role) != ("other", "scale"):
            modules[module].append(param)
    return modules


def layer_paths(
    known: Mapping[str, Param], params: Mapping[str, Param]
) -> dict[str, str]:
    """For each parameter that is part of a layer, the path of that layer.

    A layer has its module's path. Where one module holds several, each has that of its
    kernel, table or scale. `known` is what classes and names say of the parameters, and
    `params` adds what the computation shows.
    """
    modules = _params_by_module(params)
    paths: dict[str, str] = {}
    for module, members in modules.items():
        # The parameters of a stock layer or a cell, and those that are each a layer.
        joint, separate = [], []
        for param in members:
            if spec_of(param).cell or not spec_of(known[param.path]).inferred:
                joint.append(param.path)
            elif param.role not in ("bias", "other"):
                separate.append(param.path)
        is_root = not module and len(modules) > 1
        has_only_tokens = all(params[path].layer == "token" for path in separate)
        if not joint and is_root and has_only_tokens:
            continue  # A table of positions or a class token is no layer.
        if not joint and not is_root and len(separate) < 2:
            joint, separate = separate or [param.path for param in members], []
        paths |= dict.fromkeys(joint, module)
        paths |= {path: path for path in separate}
    return paths


def _split_into_calls(uses: Sequence[Use]) -> list[list[Use]]:
    """One layer's uses, cut where a parameter is used again."""
    calls: list[list[Use]] = [[]]
    for use in uses:
        earlier = [other for other in calls[-1] if other.view.leaf == use.view.leaf]
        if any(use.view.place or use.identity == other.identity for other in earlier):
            calls.append([])
        calls[-1].append(use)
    return calls


def _cell_output(uses: Sequence[Use], computation: Computation) -> Node:
    """A cell's new state: the first array in which all of its gates have met."""
    starts = [use.node for use in uses]
    cell_nodes = {*starts, *(use.output for use in uses)}

    def onwards(node: Node) -> list[Node]:
        return [
            user
            for user in node.users
            if user.kind in ENTRYWISE | REARRANGING
            and user.steps == node.steps
            and (user in cell_nodes or user not in computation.uses.at)
        ]

    def until_gates(node: Node) -> list[Node]:
        return [] if node.curve.kind in ("tanh", "sigmoid", "relu") else onwards(node)

    gates = [node for node in reachable(starts, until_gates) if not until_gates(node)]
    after_gates = [set(reachable([gate], onwards)) for gate in gates]
    meetings = in_order(set.intersection(*after_gates))
    if not meetings:
        return in_order(starts)[-1]
    # A GRU goes on to blend that with its old state.
    users = meetings[0].users
    is_summed = [(user.kind, len(user.inputs)) for user in users] == [("linear", 2)]
    if is_summed and len(gates) > 1 and set(users[0].inputs) <= set.union(*after_gates):
        return users[0]
    return meetings[0]


def _output(uses: Sequence[Use]) -> Node:
    """The output of one call of a layer that is no cell."""
    node = in_order(use.output for use in uses)[-1]
    # A norm may fold its scale into the statistics, which meet the data later.
    if node.norm and node.norm.output.number > node.number:
        return node.norm.output
    return node


def _activation(output: Node) -> Curve:
    """The one function that a layer's output goes into, or else the identity."""
    ends = activations(output)
    return ends[0].curve if len(ends) == 1 and output.root is None else IDENTITY


def _pooled_over_time(layers: Sequence[LayerCall]) -> list[LayerCall]:
    """One call for all the steps of a loop that use the same weights."""
    repeats = defaultdict(list)
    for layer in layers:
        repeats[layer.name, layer.node.address].append(layer)
    pooled = []
    for calls in repeats.values():
        loops = zip(*(call.node.steps for call in calls), strict=False)
        steps = [loop[0] if len(set(loop)) == 1 else slice(None) for loop in loops]
        pooled.append(dataclasses.replace(calls[0], steps=tuple(steps)))
    return pooled


def _uses_on_data(computation: Computation) -> list[Use]:
    """The uses of parameters, in running order.

    Under a spectral norm, a kernel first meets the vector of the power iteration. That
    use is replaced by the later product with the model's data.
    """
    statistics = [node for node in computation.nodes if node.kind == "statistic"]

    def onwards(node: Node) -> list[Node]:
        return [] if node.from_input else node.users

    after_statistics = reachable(statistics, onwards)
    uses: dict[object, Use] = {}
    for use in computation.uses:
        products = []
        is_iteration = use.node in after_statistics and not use.node.from_input
        if is_iteration and use.kind != "scale" and len(use.view.axes()) > 1:
            later = in_order(reachable([use.node], onwards))
            on_data = [node for node in later if node.from_input]
            products = [node for node in on_data if node.kind in CONTRACTIONS]
        if products:
            uses[use.identity, products[0]] = Use("kernel", use.view, products[0])
        else:
            uses[use] = use
    return sorted(uses.values(), key=lambda use: use.node.number)


def _used_param(use: Use, tree: Tree, params: Mapping[str, Param]) -> Param:
    """The parameter of a use. A tied leaf is the table in a lookup, else the head."""
    places = [params[path] for path in tree.leaves[use.view.leaf].paths]
    is_table = use.kind == "lookup"
    return min(places, key=lambda param: (param.role == "embedding") != is_table)


def _inputs_unless_normalized(node: Node) -> Collection[Node]:
    return [] if is_normalized(node) else node.inputs


def find_layers(
    tree: Tree,
    params: Mapping[str, Param],
    paths: Mapping[str, str],
    computation: Computation,
) -> list[LayerCall]:
    """Each call of a layer, in running order. `paths` is from `layer_paths`."""
    uses = _uses_on_data(computation)
    param_of = {use: _used_param(use, tree, params) for use in uses}
    uses_by_layer = defaultdict(list)
    for use, param in param_of.items():
        if param.path in paths:
            uses_by_layer[paths[param.path]].append(use)
    unnormalized = reachable(computation.outputs, _inputs_unless_normalized)
    layers = []
    for path, uses in uses_by_layer.items():
        for call in _split_into_calls(uses):
            use = min(call, key=lambda use: _MAIN_FIRST.index(use.kind))
            is_cell = spec_of(param_of[call[0]]).cell
            node = _cell_output(call, computation) if is_cell else _output(call)
            activation, is_normed = _activation(node), node not in unnormalized
            layers.append(
                LayerCall(
                    path, param_of[use], use, node, node.steps, activation, is_normed
                )
            )
    layers.sort(key=lambda layer: layer.node.number)
    return _pooled_over_time(layers)
