"""Finding the results that would repeat each other's work if each were made alone."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from jinit._engine.values import Node, Op, Value, upstream

# In steps of arithmetic, by the time that they take to compile.
_COST_OF_A_DRAW = 30
_COST_OF_COUPLING = 10
_MOST_FOR_ONE_PROGRAM = 300
_LONGEST_SHARED_CHAIN = 32
_LEAST_FOR_STAGES = 150


def is_draw(op: Op) -> bool:
    return op.name in ("random_bits", "loop")


def couples(node: Node) -> bool:
    return not node.op.is_local


def draws_or_couples(node: Node) -> bool:
    return is_draw(node.op) or not node.op.is_local


def _cost(node: Node) -> int:
    if is_draw(node.op):
        return _COST_OF_A_DRAW
    return _COST_OF_COUPLING if couples(node) else 1


def is_short(values: Sequence[Value]) -> bool:
    """Whether one program for all of these compiles as soon as their stages would."""
    # The compiler writes a kernel for each result, as it does for a coupling step.
    cost = sum(map(_cost, upstream(values))) + _COST_OF_COUPLING * len(values)
    return cost < _LEAST_FOR_STAGES


class Sharing:
    """Which steps belong to one result alone, and which to several."""

    def __init__(self, results: Mapping[int, Sequence[Value]], begins: int = 0) -> None:
        self._results = results
        roots = [each for values in results.values() for each in values]
        self._nodes = upstream(roots, begins)
        self._owners: dict[Node, int | None] = {}  # None: several
        for number, values in results.items():
            self._claim(values, number)
        for node in reversed(self._nodes):
            self._claim(node.inputs, self._owners[node])

    def _claim(self, values: Sequence[Value], owner: int | None) -> None:
        for value in values:
            if value.node and self._owners.setdefault(value.node, owner) != owner:
                self._owners[value.node] = None

    def entangled(self, is_costly: Callable[[Node], bool]) -> set[int]:
        """The results that share a costly step, or a long chain of cheap ones."""
        depths: dict[Node | None, int] = {}
        tainted: set[Node] = set()
        for node in self._nodes:
            before = [value.node for value in node.inputs]
            if self._owners[node] is None:
                depths[node] = 1 + max(
                    (depths.get(each, 0) for each in before), default=0
                )
                if depths[node] > _LONGEST_SHARED_CHAIN or is_costly(node):
                    tainted.add(node)
            if not tainted.isdisjoint(before):
                tainted.add(node)
        return {
            number
            for number, values in self._results.items()
            if any(value.node in tainted for value in values)
        }

    def tied(self) -> set[int]:
        """The results that share a draw, as a matrix and its transpose do."""
        return self.entangled(lambda node: is_draw(node.op))

    def long(self) -> set[int]:
        """The results whose own steps would be slow to compile as one program."""
        costs: Counter[int] = Counter()
        for node, owner in self._owners.items():
            if owner is not None:
                costs[owner] += _cost(node)
        return {number for number, n in costs.items() if n > _MOST_FOR_ONE_PROGRAM}
