"""Finds the results that would repeat each other's work if each were made alone.

The engine normally makes each leaf by itself. But 32 slices of one orthogonal matrix
would then each repeat its factorization, so such leaves have to be made together.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from jinit._engine.graph import Step, Value, upstream
from jinit._engine.ops import ScanOp
from jinit._jax.primitives import Prim

# Costs are times to compile, where one step of arithmetic costs 1.
_COST_OF_A_DRAW = 30
_COST_OF_COUPLING = 10
_MAX_COST_OF_ONE_RESULT = 300
_MIN_COST_FOR_STAGES = 150
_MAX_SHARED_CHAIN = 32  # in steps


def draws(step: Step) -> bool:
    """Whether a step draws random bits, or is a loop, which usually does."""
    return step.op.name == Prim.RANDOM_BITS or isinstance(step.op, ScanOp)


def couples(step: Step) -> bool:
    """Whether an element of the result needs many input elements, as in a sum."""
    return not step.op.is_local


def draws_or_couples(step: Step) -> bool:
    return draws(step) or couples(step)


def _cost(step: Step) -> int:
    """Roughly how long a step takes to compile."""
    if draws(step):
        return _COST_OF_A_DRAW
    return _COST_OF_COUPLING if couples(step) else 1


def is_short(values: Sequence[Value]) -> bool:
    """Whether one program for all these values compiles as soon as stages would."""
    # The compiler writes a kernel for each result, as it does for a coupling step.
    cost = sum(map(_cost, upstream(values))) + _COST_OF_COUPLING * len(values)
    return cost < _MIN_COST_FOR_STAGES


class Sharing:
    """Which steps only one result needs, and which are shared between several.

    A result has a number, and consists of one or more values. Steps with a serial
    below `since` don't count.
    """

    def __init__(self, results: Mapping[int, Sequence[Value]], since: int = 0) -> None:
        self._results = results
        self._owners: dict[Step, int | None] = {}  # a result's number, or None: shared
        roots: list[Value] = []
        for number, values in results.items():
            self._claim(values, number)
            roots += values
        self._steps = upstream(roots, since)
        for step in reversed(self._steps):
            self._claim(step.inputs, self._owners[step])

    def _claim(self, values: Sequence[Value], owner: int | None) -> None:
        """Gives the values' steps to `owner`. One with another owner becomes shared."""
        for value in values:
            if value.step and self._owners.setdefault(value.step, owner) != owner:
                self._owners[value.step] = None

    def entangled(self, is_costly: Callable[[Step], bool]) -> set[int]:
        """The results that share a costly step, or a long chain of cheap ones."""
        chain_lengths: Counter[Step | None] = Counter()  # of shared steps, up to each
        affected: set[Step] = set()  # such shared steps, and all that follows them
        for step in self._steps:
            before = [value.step for value in step.inputs]
            if not affected.isdisjoint(before):
                affected.add(step)
            elif self._owners[step] is None:
                longest = max((chain_lengths[earlier] for earlier in before), default=0)
                chain_lengths[step] = longest + 1
                if chain_lengths[step] > _MAX_SHARED_CHAIN or is_costly(step):
                    affected.add(step)
        return {
            number
            for number, values in self._results.items()
            if not affected.isdisjoint(value.step for value in values)
        }

    def tied(self) -> set[int]:
        """The results that share a draw, as a matrix and its transpose do."""
        return self.entangled(draws)

    def slow_to_compile(self) -> set[int]:
        """The results whose own steps would be slow to compile as one program."""
        costs: Counter[int] = Counter()
        for step, owner in self._owners.items():
            if owner is not None:
                costs[owner] += _cost(step)
        return {owner for owner in costs if costs[owner] > _MAX_COST_OF_ONE_RESULT}
