"""Residual branches: what leaves a stream, passes kernels, and is added back."""

import dataclasses
import heapq
from collections.abc import Collection, Iterator, Mapping, Sequence

from jinit._graph.nodes import Node, before_rearranging, in_order, reachable
from jinit._graph.signals import PRODUCTS, carriers
from jinit._graph.uses import Use, Uses

_NONLINEAR = set("abs erf erfc exp expm1 ge gt le logistic lt max min sin tanh".split())


@dataclasses.dataclass(frozen=True)
class Branch:
    join: Node  # the sum
    stream: Node  # its operand that skips the branch
    output: Node  # its other operand
    path: Collection[Node]  # all between the stream and the sum
    nodes: Collection[Node]  # with what only they take in
    last: Sequence[Use]  # kernels


def _last_kernels(end: Node, uses: Uses, joins: Collection[Node]) -> list[Use]:
    """The kernels whose signal `end` carries. None, if it carries a stream's too."""
    passed = reachable(
        [end],
        lambda node: [] if node in joins or uses.kernels(node) else carriers(node),
    )
    if any(node in joins for node in passed):
        return []
    return [use for node in passed for use in uses.kernels(node)]


def _plain_inputs(node: Node, uses: Uses, joins: Mapping[Node, Branch]) -> list[Node]:
    """The inputs that reach `node` with no kernel and no gate, as along a shortcut."""
    if node in joins:
        # Branches in parallel are added one after the other.
        return [joins[node].stream] if [u.op for u in node.users] == ["add"] else []
    own = uses.at.get(node, ())
    if any(u.kind == "kernel" or (u.kind == "other" and u.view.size > 1) for u in own):
        return []
    learned = {x for x in node.inputs if x.is_learned and not x.is_spread}
    if node.op in PRODUCTS and len(learned) > 1:
        return []
    if node.op == "slice" and node.params.get("is_scanned"):
        return []
    return carriers(node)


def _shortcuts(
    stream: Node, uses: Uses, joins: Mapping[Node, Branch]
) -> dict[Node, Use | None]:
    """Each node at which a branch could have left, and any kernel since then."""

    def plain(node: Node) -> list[Node]:
        return _plain_inputs(node, uses, joins)

    found: dict[Node, Use | None] = dict.fromkeys(reachable([stream], plain))
    for kernel in [use for node in found for use in uses.kernels(node)]:
        for node in reachable([kernel.data] if kernel.data else [], plain):
            found.setdefault(node, kernel)
    return found


def _back_to_fork(
    end: Node, forks: Mapping[Node, Use | None]
) -> tuple[Node | None, list[Node]]:
    """The latest of `forks` that `end` depends on, and its ancestors since then."""
    oldest = min(node.number for node in forks)
    pending, seen = [(-end.number, end)], {end}
    walked: list[Node] = []
    while pending:
        _, node = heapq.heappop(pending)
        if node in forks:
            return node, walked[::-1]
        walked.append(node)
        for each in node.inputs:
            if each.is_data and each.number >= oldest and each not in seen:
                seen.add(each)
                heapq.heappush(pending, (-each.number, each))
    return None, []


def _branch(
    join: Node, stream: Node, end: Node, uses: Uses, joins: Mapping[Node, Branch]
) -> Branch | None:
    last = _last_kernels(end, uses, joins)
    # A single number adds up losses, such as those of each block's router.
    if not last or stream.shape != join.shape or not join.shape:
        return None
    forks = _shortcuts(stream, uses, joins)
    fork, walked = _back_to_fork(end, forks)
    if fork is None:
        return None
    lengths = {fork: 0}  # the most kernels on a way from the fork
    for node in walked:
        if before := [lengths[each] for each in node.inputs if each in lengths]:
            lengths[node] = max(before) + bool(uses.kernels(node))
    del lengths[fork]
    last = [use for use in last if use.node in lengths]
    shortcut = forks[fork]
    ends = [*last, shortcut] if shortcut else last
    repeated = {u.identity for n in walked for u in uses.kernels(n) if u not in ends}
    if not last or any(use.identity in repeated for use in ends):
        return None  # a recurrence
    if shortcut:
        # Beside a kernel, a linear detour is an adapter, and one as short an equal.
        is_deeper = lengths[end] > 1 and any(n.op in _NONLINEAR for n in lengths)
        if not is_deeper or any(node in joins for node in lengths):
            return None
    return Branch(
        join, stream, end, lengths.keys(), _with_side_inputs(lengths, uses, joins), last
    )


def _with_side_inputs(
    nodes: Collection[Node], uses: Uses, joins: Collection[Node]
) -> set[Node]:
    """Adds what feeds these nodes alone, such as a projection of a condition."""
    found, pending = set(nodes), list(nodes)
    while pending:
        for each in pending.pop().inputs:
            is_table = any(use.kind == "lookup" for use in uses.at.get(each, ()))
            is_new = each.is_data and each not in found and each not in joins
            if is_new and not is_table and all(user in found for user in each.users):
                found.add(each)
                pending.append(each)
    return found


def _side_by_side(branch: Branch, mixtures: Collection[Node]) -> list[Collection[Node]]:
    """Attention and another block that are added up first are still two branches."""

    def inside(node: Node) -> list[Node]:
        return [each for each in node.inputs if each in branch.nodes]

    end = before_rearranging(branch.output)
    if end.op != "add" or len(inside(end)) != 2:
        return [branch.nodes]
    first, second = (reachable([each], inside).keys() for each in in_order(inside(end)))
    attends = [any(node in mixtures for node in side) for side in (first, second)]
    if attends[0] == attends[1]:
        return [branch.nodes]
    return [first, branch.nodes]


def _added_inside(branch: Branch, uses: Uses) -> Iterator[Node]:
    """What a branch adds to a layer's output and shares, as a time embedding."""
    for node in (each for each in branch.path if each.op == "add"):
        for output, added in (node.inputs, node.inputs[::-1]):
            is_shared = any(user not in branch.nodes for user in added.users)
            if output in uses.at and is_shared and added is not branch.stream:
                yield added


def _mark_residual(branch: Branch, uses: Uses) -> None:
    def onwards(node: Node) -> list[Node]:
        return [u for u in node.users if u in branch.nodes and not uses.kernels(u)]

    def along_spread(node: Node) -> list[Node]:
        return node.users if node.is_spread else []

    after = reachable((use.node for use in branch.last), onwards)
    for node in in_order(branch.nodes):
        # With running statistics, a scale meets the signal only a step later.
        if after.keys().isdisjoint(reachable([node], along_spread)):
            continue
        for use in uses.at.get(node, ()):
            is_scale = node.op == "mul" or use.spread is not None
            use.is_residual = use.kind == "kernel" or is_scale


def find_branches(nodes: Sequence[Node], uses: Uses) -> dict[Node, Branch]:
    """The branches by their joins, in running order. Marks the residual uses."""
    joins: dict[Node, Branch] = {}
    conditions: set[Node] = set()  # added inside a branch, and so no streams
    for node in nodes:
        is_sum = node.op == "add" and all(x.is_data and x.is_float for x in node.inputs)
        if is_sum and conditions.isdisjoint(node.inputs):
            a, b = node.inputs
            found = _branch(node, a, b, uses, joins) or _branch(node, b, a, uses, joins)
            if found is not None:
                joins[node] = found
                _mark_residual(found, uses)
                conditions.update(_added_inside(found, uses))
    return joins


def mark_depths(
    joins: Mapping[Node, Branch], uses: Uses, mixtures: Collection[Node]
) -> None:
    """Gives each use the number of its innermost branch."""
    groups = [g for branch in joins.values() for g in _side_by_side(branch, mixtures)]
    for depth, group in enumerate(groups):
        for use in (use for node in group for use in uses.at.get(node, ())):
            if use.depth is None:
                use.depth = depth
