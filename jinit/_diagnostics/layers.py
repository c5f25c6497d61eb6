"""The layers of a computation: which uses of parameters make one, and its output."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

from jinit._core.geometry import Shape
from jinit._graph.computation import Computation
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

# For each scan around a layer: its step in one over layers, or all of one over time.
Steps: TypeAlias = tuple[int | slice, ...]
_Call: TypeAlias = list[tuple[Use, Param]]
# The slope at 0 of the activations whose dead or saturated units are counted.
_SLOPES = {"relu": 0.5, "tanh": 1.0, "sigmoid": 0.25}
_MAIN_FIRST = ("kernel", "lookup", "scale", "token", "other", "bias")


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    path: str
    index: int | None  # its place in a stack
    stack: int  # how many layers that stack has
    param: Param  # its kernel, table or scale
    use: Use  # of that parameter
    node: Node  # its output
    steps: Steps
    unit_axis: int
    activation: str | None  # what the output goes straight into
    is_normalized: bool  # a norm lies on every way from it to the model's output

    @property
    def stack_shape(self) -> Shape:
        """A shape that has one entry for each layer of its parameter's stack."""
        view = self.use.view
        return tuple(
            n if axis in view.place else 1 for axis, n in enumerate(view.shape)
        )

    @property
    def name(self) -> str:
        return (self.path or "(model)") + (
            "" if self.index is None else f"[{self.index}]"
        )


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _module_of(param: Param, params: Mapping[str, Param]) -> str:
    """A cell counts as one module, though it may keep each kernel in a child."""
    module = _parent(param.path)
    if spec_of(param).cell is None:
        return module
    kernels = [
        each
        for each in params.values()
        if _parent(each.path) == module and each.role.endswith("kernel")
    ]
    return module if len(kernels) > 1 else _parent(module)


def _names(known: Mapping[str, Param], params: Mapping[str, Param]) -> dict[str, str]:
    """For the parameters that make up layers, the paths of those layers.

    A layer has its module's path. Where one module holds several, each has that of
    its kernel, table or scale.
    """
    held: dict[str, list[Param]] = defaultdict(list)
    for param in params.values():
        # WeightNorm's scale belongs to the layer that it wraps.
        if (param.layer, param.role) != ("other", "scale"):
            held[_module_of(param, params)].append(param)
    names: dict[str, str] = {}
    for module, own in held.items():
        whole = [
            each.path
            for each in own
            if spec_of(each).cell or not spec_of(known[each.path]).inferred
        ]
        single = [
            each.path
            for each in own
            if each.path not in whole and each.role not in ("bias", "other")
        ]
        is_minor = all(params[path].layer == "token" for path in single)
        if not whole and is_minor and not module and len(held) > 1:
            continue
        if not whole and not single:
            whole = [each.path for each in own]
        names |= dict.fromkeys(whole, module)
        is_alone = not whole and len(single) == 1 and (module or len(held) == 1)
        names |= {path: module if is_alone else path for path in single}
    return names


def _param_of(use: Use, tree: Tree, params: Mapping[str, Param]) -> Param:
    """Of a tied leaf's places, the one that this use fits."""
    places = [params[path] for path in tree.leaves[use.view.leaf].paths]
    is_table = use.kind == "lookup"
    return min(places, key=lambda param: (param.role == "embedding") != is_table)


def _calls(uses: _Call) -> Iterator[_Call]:
    """One layer's uses, cut where it is called again."""
    call: _Call = []
    for use, param in uses:
        is_repeat = any(
            use.identity == earlier.identity
            or (use.view.leaf == earlier.view.leaf and use.view.place)
            for earlier, _ in call
        )
        if is_repeat:
            yield call
            call = []
        call.append((use, param))
    yield call


def _cell_output(uses: Sequence[Use], others: Collection[Node]) -> Node:
    """The new state: the first array in which all of a cell's gates have met."""
    starts = [use.node for use in uses]

    def onwards(node: Node) -> list[Node]:
        return [
            user
            for user in node.users
            if user.kind in ENTRYWISE | REARRANGING
            and user.steps == node.steps
            and user not in others
        ]

    def until_gates(node: Node) -> list[Node]:
        return [] if node.curve.kind in _SLOPES else onwards(node)

    gates = [each for each in reachable(starts, until_gates) if not until_gates(each)]
    after = [reachable([gate], onwards) for gate in gates]
    met = in_order(set(after[0]).intersection(*after[1:]))
    if not met:
        return in_order(starts)[-1]
    node = met[0]
    # A GRU blends that with its old state.
    is_blended = (
        len(gates) > 1
        and [(user.kind, len(user.inputs)) for user in node.users] == [("linear", 2)]
        and all(any(x in own for own in after) for x in node.users[0].inputs)
    )
    return node.users[0] if is_blended else node


def _output(call: _Call, computation: Computation) -> Node:
    uses = [use for use, _ in call]
    if spec_of(call[0][1]).cell:
        others = computation.uses.at.keys() - {use.node for use in uses}
        others -= {use.output for use in uses}
        return _cell_output(uses, others)
    node = in_order(use.output for use in uses)[-1]
    # A norm may fold its scale into the statistics, which meet the data later.
    if node.norm and node.norm.output.number > node.number:
        return node.norm.output
    return node


def _unit_axis(use: Use, node: Node) -> int:
    last = use.bias or use
    if last.layout is None or len(last.layout.dims) != len(node.shape):
        return -1
    own = [n for n, dim in enumerate(last.layout.dims) if is_tracked(dim)]
    return own[-1] if own else -1


def _activation(node: Node) -> str | None:
    end, *others = activations(node)
    kind = end.curve.kind
    if others or kind not in _SLOPES or end.curve is node.curve:
        return None
    is_usual = math.isclose(end.curve.slope, _SLOPES[kind], rel_tol=0.01)
    return kind if is_usual or kind == "relu" else None


def _before_unless_normalized(node: Node) -> list[Node]:
    return [] if is_normalized(node) else node.inputs


def _layer(
    path: str, call: _Call, computation: Computation, bare: Collection[Node]
) -> Layer:
    use, param = min(call, key=lambda each: _MAIN_FIRST.index(each[0].kind))
    node = _output(call, computation)
    index, stack = 0, 1
    for axis, position in use.view.place.items():
        index = index * param.shape[axis] + position
        stack *= param.shape[axis]
    return Layer(
        path=path,
        index=index if use.view.place else None,
        stack=stack,
        param=param,
        use=use,
        node=node,
        steps=node.steps,
        unit_axis=_unit_axis(use, node) if math.prod(node.shape) > 1 else -1,
        activation=_activation(node),
        is_normalized=node not in bare,
    )


def _pooled_over_time(layers: Sequence[Layer]) -> list[Layer]:
    """One layer for all the steps of a loop that use the same weights."""
    repeats: dict[object, list[Layer]] = defaultdict(list)
    for layer in layers:
        repeats[layer.name, layer.node.address].append(layer)
    pooled = []
    for own in repeats.values():
        loops = zip(*(each.node.steps for each in own), strict=False)
        steps = [loop[0] if len(set(loop)) == 1 else slice(None) for loop in loops]
        pooled.append(dataclasses.replace(own[0], steps=tuple(steps)))
    return pooled


def _real_uses(computation: Computation) -> list[Use]:
    """A spectral norm's power iteration only readies a kernel for a later product."""

    def after(kind: str) -> dict[Node, None]:
        starts = (node for node in computation.nodes if node.kind == kind)
        return reachable(starts, lambda node: node.users)

    fed = after("input")
    idle = after("statistic").keys() - fed.keys()
    found: dict[object, Use] = {}
    for use in computation.uses:
        key: object = use
        if use.node in idle and use.kind != "scale" and len(use.view.axes()) > 1:
            later = reachable([use.node], lambda node: node.users * (node in idle))
            products = in_order(x for x in later if x in fed and x.kind in CONTRACTIONS)
            if products:
                use, key = (
                    Use("kernel", use.view, products[0]),
                    (use.identity, products[0]),
                )
        found.setdefault(key, use)
    return sorted(found.values(), key=lambda use: use.node.number)


def find_layers(
    tree: Tree,
    known: Mapping[str, Param],
    params: Mapping[str, Param],
    computation: Computation,
) -> tuple[list[Layer], set[str]]:
    """Each call of a layer, in running order; and the paths of all layers, run or not.

    `known` is what the parameters are without the computation, and `params` with it.
    """
    names = _names(known, params)
    uses: dict[str, _Call] = defaultdict(list)
    for use in _real_uses(computation):
        param = _param_of(use, tree, params)
        if param.path in names:
            uses[names[param.path]].append((use, param))
    bare = reachable(computation.outputs, _before_unless_normalized)
    layers = [
        _layer(path, call, computation, bare)
        for path, own in uses.items()
        for call in _calls(own)
    ]
    layers.sort(key=lambda layer: layer.node.number)
    return _pooled_over_time(layers), set(names.values())
