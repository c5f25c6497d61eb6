"""Residual branches: what leaves a stream, passes kernels, and is added back.

In `h + relu(h @ a) @ b` the sum is the *join*, its term `h` the *stream*, and the node
at which the branch left is the *fork*. In `h @ s + relu(h @ a) @ b` the stream is
`h @ s`, the fork is `h`, and the kernel s is a *shortcut*.

Each linear form is tested for being a join, in running order. A later search steps over
an earlier branch along its stream, so nested skips cost no more than successive ones.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

from jinit._graph.attention import Attention
from jinit._graph.nodes import (
    Node,
    before_rearranging,
    data_inputs,
    downstream,
    has_both_signs,
    in_order,
    is_partial_sum,
    linear_form,
    partial_sums,
    reachable,
    walk_in_order,
)
from jinit._graph.signals import carriers, multiplies_signals
from jinit._graph.uses import Use, Uses


@dataclasses.dataclass(frozen=True)
class Branch:
    join: Node  # the linear form
    stream: Node  # its term that skips the branch
    coefficient: float  # of that term
    path: Collection[Node]  # all between the stream and the join, but inner branches
    nodes: Collection[Node]  # the path, and what feeds nothing else
    last: Sequence[Use]  # the kernels that end it


def find_branches(
    nodes: Sequence[Node], uses: Uses, attentions: Sequence[Attention]
) -> dict[Node, Branch]:
    """The branches by their joins, in running order. Marks the uses in them."""
    finder = _BranchFinder(uses, attentions)
    for node in nodes:
        # A single number adds up losses, such as those of each block's router.
        is_signal = node.kind == "linear" and node.is_learned and node.is_float
        if is_signal and node.shape and not node.norm and not is_partial_sum(node):
            finder.visit(node)
    return finder.branches


def _is_total(node: Node) -> bool:
    """Whether it sums each example up in one number, as a flow's log-determinant."""
    return math.prod(node.shape[1:]) == 1 and before_rearranging(node).kind == "sum"


class _BranchFinder:
    """Tests linear forms for being joins. They must come in running order."""

    def __init__(self, uses: Uses, attentions: Sequence[Attention]) -> None:
        self._uses = uses
        self._scores = {attention.scores for attention in attentions}
        self._mixtures = {attention.mixture for attention in attentions}
        # What is added to layers' outputs again and again, as a time embedding is.
        # That is no stream.
        self._conditions: set[Node] = set()
        self._depth = 0
        self.branches: dict[Node, Branch] = {}

    def visit(self, total: Node) -> None:
        """Notes the branch that ends in a linear form, if one does."""
        form = linear_form(total)
        terms = in_order(term for term in form if term.is_data and form[term])
        # In h + gate * (y - h), the difference is half of an interpolation.
        is_gated = bool(total.users) and all(map(multiplies_signals, total.users))
        if len(terms) < 2 or (is_gated and has_both_signs(form)):
            return
        # A stream is among the oldest terms, unless it has a kernel that ran last.
        for stream in dict.fromkeys([*terms[:3], terms[-1]]):
            fits = stream.shape == total.shape and not _is_total(stream)
            if fits and stream not in self._conditions:
                branch = self._branch(total, stream, form[stream], terms)
                if branch is not None:
                    self._mark(branch)
                    return
        layer_outputs = filter(self._uses.kernels, terms)
        if any(output.shape == total.shape for output in layer_outputs):
            self._conditions.update(term for term in terms if not term.is_learned)

    def _branch(
        self, join: Node, stream: Node, coefficient: float, terms: Sequence[Node]
    ) -> Branch | None:
        """The branch that the other terms make, if `stream` is what skips them."""
        forks: dict[Node, Use | None] = {}
        path: set[Node] = set()
        last: dict[Use, None] = {}
        for end in terms:
            kernels = self._last_kernels(end, stream)
            if kernels:
                forks = forks or self._forks(stream)
                steps = self._steps_to(end, kernels, forks)
                path.update(steps)
                last.update((use, None) for use in kernels if use.node in steps)
        if not last:
            return None
        # The form has swallowed the sums in which the last layers get their biases.
        for node in partial_sums(join)[:-1]:
            if path.issuperset(data_inputs(node)):
                path.add(node)
        nodes = self._with_side_inputs(path)
        return Branch(join, stream, coefficient, path, nodes, list(last))

    def _last_kernels(self, end: Node, stream: Node) -> list[Use]:
        """The kernels whose output `end` carries. None, if it carries a stream too."""

        def is_stream(node: Node) -> bool:
            return node is stream or node in self.branches

        def is_source(node: Node) -> object:
            return is_stream(node) or node in self._scores or self._uses.kernels(node)

        carried = reachable([end], carriers, until=is_source)
        return [] if any(map(is_stream, carried)) else self._uses.kernels_in(carried)

    def _plain_inputs(self, node: Node) -> list[Node]:
        """The inputs that reach `node` with no kernel and no gate, as in a skip."""
        learned_arrays = self._uses.of_kind(node, "other")
        if self._uses.kernels(node) or any(use.view.size > 1 for use in learned_arrays):
            return []
        is_step = node.kind == "slice" and node.op.is_scanned
        if is_step or node in self.branches or multiplies_signals(node):
            return []
        return carriers(node)

    def _forks(self, stream: Node) -> dict[Node, Use | None]:
        """Each node at which a branch could have left, with its shortcut or None."""
        forks: dict[Node, Use | None] = {}
        plain = reachable([stream], self._plain_inputs)
        for shortcut in self._uses.kernels_in(plain):
            before = reachable([shortcut.kernel_input], self._plain_inputs)
            forks |= dict.fromkeys(before, shortcut)
        return forks | dict.fromkeys(plain)

    def _sources(self, node: Node) -> list[Node]:
        """A node's data inputs. Of an earlier join, only its stream."""
        if node in self.branches:
            return [self.branches[node].stream]
        return data_inputs(node)

    def _walk_back(self, end: Node, forks: Mapping[Node, Use | None]) -> list[Node]:
        """The latest fork that `end` depends on, then its ancestors since. Or none."""
        oldest = min(node.number for node in forks)

        def recent_sources(node: Node) -> list[Node]:
            return [source for source in self._sources(node) if source.number >= oldest]

        walked = []
        for node in walk_in_order([end], recent_sources, -1):
            walked.append(node)
            if node in forks:
                return walked[::-1]
            if node in self.branches:  # Beside a shortcut, nothing is nested.
                oldest = min(fork.number for fork in forks if forks[fork] is None)
        return []

    def _steps_to(
        self, end: Node, last: Sequence[Use], forks: Mapping[Node, Use | None]
    ) -> Collection[Node]:
        """The nodes from a fork to `end`, if they make a branch. Else none."""
        walked = self._walk_back(end, forks)
        if not walked:
            return ()
        fork, *later = walked
        shortcut = forks[fork]
        ends = [*last, shortcut] if shortcut else last
        end_layers = {use.view.layer for use in ends}
        inner = [use for use in self._uses.kernels_in(later) if use not in ends]
        if any(use.view.layer in end_layers for use in inner):
            return ()  # a recurrence

        lengths = {fork: 0}  # the most kernels on a way from the fork
        for node in later:
            before = [lengths[step] for step in self._sources(node) if step in lengths]
            if before:
                lengths[node] = max(before) + (1 if self._uses.kernels(node) else 0)
        del lengths[fork]
        if shortcut is None:
            return lengths
        # If the skip path has a kernel, the other path is a branch only if it is
        # nonlinear and has 2 or more kernels. This excludes LoRA and parallel layers.
        is_bent = any(step.kind == "elementwise" and not step.norm for step in lengths)
        is_nested = any(step in self.branches for step in lengths)
        return lengths if lengths.get(end, 0) > 1 and is_bent and not is_nested else ()

    def _with_side_inputs(self, path: Collection[Node]) -> set[Node]:
        """Adds what feeds these nodes alone, such as a projection of a condition."""
        nodes = set(path)
        pending = [node for node in path if node not in self.branches]
        while pending:
            for operand in data_inputs(pending.pop()):
                is_new = operand not in nodes and operand not in self.branches
                feeds_only_these = is_new and nodes.issuperset(operand.users)
                if feeds_only_these and not self._uses.of_kind(operand, "lookup"):
                    nodes.add(operand)
                    pending.append(operand)
        return nodes

    def _mark(self, branch: Branch) -> None:
        """Notes a branch and its conditions, and gives its uses a depth and a join."""
        self.branches[branch.join] = branch
        for block in self._blocks(branch):
            for use in self._uses.among(block):
                if use.depth is None:
                    use.depth = self._depth
            self._depth += 1

        tail = downstream(
            [use.node for use in branch.last],
            through=lambda node: node in branch.nodes and not self._uses.kernels(node),
        )
        for use in self._uses.among(tail):
            if use.kind == "kernel" or use.node.kind == "product" or use.norm:
                use.join = branch.join

        for node in branch.path:
            if node.kind == "linear" and self._uses.among(node.inputs):
                for added in node.inputs:
                    is_shared = any(user not in branch.nodes for user in added.users)
                    if is_shared and added is not branch.stream:
                        self._conditions.add(added)

    def _blocks(self, branch: Branch) -> list[Collection[Node]]:
        """The nodes that get one depth each, where they have none yet.

        If one join takes attention and another block, the first of them is listed
        before the whole branch. So they count as two.
        """

        def inside(node: Node) -> list[Node]:
            return [operand for operand in node.inputs if operand in branch.nodes]

        def attends(end: Node) -> bool:
            return not self._mixtures.isdisjoint(reachable([end], inside))

        first, *others = in_order(use.node for use in branch.last)
        first_attends = bool(others) and attends(first)
        alike = [end for end in others if attends(end) == first_attends]
        if alike == others:
            return [branch.nodes]
        return [reachable([first, *alike], inside), branch.nodes]
