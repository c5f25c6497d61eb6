"""Residual branches: what leaves a stream, passes kernels, and is added back.

A join is a linear form in which some terms depend on another term, the stream, through
kernels. Joins are found in running order. A later search steps over an earlier branch
along its stream, so nested skips cost no more than successive ones.
"""

import dataclasses
import heapq
import math
from collections.abc import Collection, Sequence

from jinit._graph.attention import Attention
from jinit._graph.nodes import (
    Node,
    before_rearranging,
    in_order,
    is_partial_sum,
    linear_form,
    partial_sums,
    reachable,
)
from jinit._graph.signals import carriers, is_meeting
from jinit._graph.uses import Use, Uses


@dataclasses.dataclass(frozen=True)
class Branch:
    join: Node  # the linear form
    stream: Node  # its term that skips the branch
    coefficient: float  # of that term
    path: Collection[Node]  # all between the stream and the join, but inner branches
    nodes: Collection[Node]  # with what only they take in
    last: Sequence[Use]  # the kernels that end it


def _is_total(node: Node) -> bool:
    """Whether it sums each example up in one number, as a flow's log-determinant."""
    return math.prod(node.shape[1:]) == 1 and before_rearranging(node).kind == "sum"


class _BranchFinder:
    def __init__(self, uses: Uses, attentions: Sequence[Attention]) -> None:
        self._uses = uses
        self._scores = {attention.scores for attention in attentions}
        self._mixtures = {attention.mixture for attention in attentions}
        # What is added to layers' outputs again and again, as a time embedding is.
        self._conditions: set[Node] = set()
        self._depth = 0
        self.branches: dict[Node, Branch] = {}

    def visit(self, total: Node) -> None:
        """Notes the branch that ends in a linear form, if one does."""
        form = linear_form(total)
        terms = in_order(term for term in form if term.is_data and form[term])
        # In h + gate * (y - h), the difference is half of an interpolation.
        is_difference = min(form.values()) < 0 < max(form.values())
        is_gated = bool(total.users) and all(map(is_meeting, total.users))
        if len(terms) < 2 or (is_difference and is_gated):
            return
        # A stream is among the oldest terms, unless it has a kernel that ran last.
        for stream in dict.fromkeys([*terms[:3], terms[-1]]):
            if stream.shape == total.shape and stream not in self._conditions:
                branch = self._branch(total, stream, form[stream], terms)
                if branch is not None:
                    self._mark(branch)
                    return
        if any(
            self._uses.kernels(term) and term.shape == total.shape for term in terms
        ):
            self._conditions.update(term for term in terms if not term.is_learned)

    def _branch(
        self, join: Node, stream: Node, coefficient: float, terms: Sequence[Node]
    ) -> Branch | None:
        """The branch that the other terms make, if `stream` is what skips them."""
        if _is_total(stream):
            return None
        forks = self._forks(stream)
        path: set[Node] = set()
        last: dict[Use, None] = {}
        for end in terms:
            kernels = self._last_kernels(end, stream)
            steps = self._steps_to(end, kernels, forks) if kernels else ()
            path.update(steps)
            last.update((use, None) for use in kernels if use.node in steps)
        if not last:
            return None
        # The form has swallowed the sums in which the last layers get their biases.
        for node in partial_sums(join)[:-1]:
            if all(operand in path for operand in node.inputs if operand.is_data):
                path.add(node)
        nodes = self._with_side_inputs(path)
        return Branch(join, stream, coefficient, path, nodes, list(last))

    def _last_kernels(self, end: Node, stream: Node) -> list[Use]:
        """The kernels whose signal `end` carries. None, if it carries a stream too."""

        def is_stream(node: Node) -> bool:
            return node is stream or node in self.branches

        def back(node: Node) -> list[Node]:
            if is_stream(node) or node in self._scores or self._uses.kernels(node):
                return []
            return carriers(node)

        kernels: list[Use] = []
        for node in reachable([end], back):
            if is_stream(node):
                return []
            kernels += self._uses.kernels(node)
        return kernels

    def _plain_inputs(self, node: Node) -> list[Node]:
        """The inputs that reach `node` with no kernel and no gate, as in a shortcut."""
        for use in self._uses.at.get(node, ()):
            if use.kind == "kernel" or (use.kind == "other" and use.view.size > 1):
                return []
        is_step = node.kind == "slice" and node.op.is_scanned
        if is_step or node in self.branches or is_meeting(node):
            return []
        return carriers(node)

    def _forks(self, stream: Node) -> dict[Node, Use | None]:
        """Each node at which a branch could have left, and any kernel since then."""
        forks: dict[Node, Use | None] = {}
        plain = reachable([stream], self._plain_inputs)
        for node in plain:
            for kernel in self._uses.kernels(node):
                before = reachable(filter(None, [kernel.data]), self._plain_inputs)
                forks |= dict.fromkeys(before, kernel)
        return forks | dict.fromkeys(plain)

    def _sources(self, node: Node) -> list[Node]:
        """A node's data. Of an earlier join, only its stream."""
        if node in self.branches:
            return [self.branches[node].stream]
        return [operand for operand in node.inputs if operand.is_data]

    def _walk_back(self, end: Node, forks: dict[Node, Use | None]) -> list[Node]:
        """The latest fork that `end` depends on, then its ancestors since. Or none."""
        oldest = min(node.number for node in forks)
        oldest_plain = min(node.number for node in forks if forks[node] is None)
        pending, seen = [(-end.number, end)], {end}
        walked: list[Node] = []
        while pending:
            _, node = heapq.heappop(pending)
            walked.append(node)
            if node in forks:
                return walked[::-1]
            if node in self.branches:
                oldest = oldest_plain  # beside a shortcut's kernel, nothing is nested
            for source in self._sources(node):
                if source.number >= oldest and source not in seen:
                    seen.add(source)
                    heapq.heappush(pending, (-source.number, source))
        return []

    def _steps_to(
        self, end: Node, last: Sequence[Use], forks: dict[Node, Use | None]
    ) -> Collection[Node]:
        """The nodes from a fork to `end`, if they make a branch. Else none."""
        walked = self._walk_back(end, forks)
        if not walked:
            return ()
        fork, shortcut = walked[0], forks[walked[0]]
        lengths = {fork: 0}  # the most kernels on a way from the fork
        ends = [*last, shortcut] if shortcut else last
        repeated = {use.view.layer for use in ends}
        for node in walked[1:]:
            kernels = self._uses.kernels(node)
            if any(use.view.layer in repeated and use not in ends for use in kernels):
                return ()  # a recurrence
            before = [
                lengths[source] for source in self._sources(node) if source in lengths
            ]
            if before:
                lengths[node] = max(before) + min(len(kernels), 1)
        del lengths[fork]
        if shortcut is None:
            return lengths.keys()
        # If the skip path has a kernel, the other path is a branch only if it is
        # nonlinear and has 2 or more kernels. This excludes LoRA and parallel layers.
        is_nonlinear = any(
            step.kind == "elementwise" and not step.norm for step in lengths
        )
        is_nested = any(node in self.branches for node in lengths)
        is_branch = lengths.get(end, 0) > 1 and is_nonlinear and not is_nested
        return lengths.keys() if is_branch else ()

    def _with_side_inputs(self, path: Collection[Node]) -> set[Node]:
        """Adds what feeds these nodes alone, such as a projection of a condition."""
        nodes = set(path)
        pending = [node for node in path if node not in self.branches]
        while pending:
            for operand in pending.pop().inputs:
                if not operand.is_data or operand in nodes or operand in self.branches:
                    continue
                is_table = any(
                    use.kind == "lookup" for use in self._uses.at.get(operand, ())
                )
                if not is_table and all(user in nodes for user in operand.users):
                    nodes.add(operand)
                    pending.append(operand)
        return nodes

    def _mark(self, branch: Branch) -> None:
        """Notes a branch, and gives the uses in it their depth and their join."""
        self.branches[branch.join] = branch
        for group in self._side_by_side(branch):
            for node in group:
                for use in self._uses.at.get(node, ()):
                    if use.depth is None:
                        use.depth = self._depth
            self._depth += 1

        def onwards(node: Node) -> list[Node]:
            inside = [user for user in node.users if user in branch.nodes]
            return [user for user in inside if not self._uses.kernels(user)]

        for node in reachable([use.node for use in branch.last], onwards):
            for use in self._uses.at.get(node, ()):
                if use.kind == "kernel" or node.kind == "product" or use.norm:
                    use.join = branch.join
        for node in branch.path:
            if node.kind == "linear" and any(
                operand in self._uses.at for operand in node.inputs
            ):
                for added in node.inputs:
                    is_shared = any(user not in branch.nodes for user in added.users)
                    if is_shared and added is not branch.stream:
                        self._conditions.add(added)

    def _side_by_side(self, branch: Branch) -> list[Collection[Node]]:
        """Attention and another block in one join are two branches, in order."""

        def inside(node: Node) -> list[Node]:
            return [operand for operand in node.inputs if operand in branch.nodes]

        attending: list[Collection[Node]] = []
        kernels = in_order(use.node for use in branch.last)
        blocks = [reachable([node], inside).keys() for node in kernels]
        attends = [not block.isdisjoint(self._mixtures) for block in blocks]
        if len(set(attends)) == 2:
            pairs = zip(kernels, attends, strict=True)
            first = [node for node, does_attend in pairs if does_attend == attends[0]]
            attending.append(reachable(first, inside))
        return [*attending, branch.nodes]


def find_branches(
    nodes: Sequence[Node], uses: Uses, attentions: Sequence[Attention]
) -> dict[Node, Branch]:
    """The branches by their joins, in running order. Marks the uses in them."""
    finder = _BranchFinder(uses, attentions)
    for node in nodes:
        # A single number adds up losses, such as those of each block's router.
        is_array = node.is_learned and node.is_float and bool(node.shape)
        if (
            is_array
            and node.kind == "linear"
            and not (node.norm or is_partial_sum(node))
        ):
            finder.visit(node)
    return finder.branches
