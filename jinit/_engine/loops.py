"""Takes a scan apart into one loop for each of its results.

A scanned model's init is one scan that draws every layer's parameters and also runs the
forward pass, in a carry. Each result gets a loop with only the carries that it needs,
so the forward pass drops out. A loop that is left with no carry becomes a `vmap`.

Results that share costly work would repeat it. So their loops are merged again, once it
is known which results are wanted.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from jinit._core.geometry import Shape
from jinit._engine.graph import GraphCopy, Step, Value, cut, upstream
from jinit._engine.ops import ScanOp
from jinit._engine.pointwise import repeated, simplified, with_quick_erf_inv
from jinit._engine.sharing import Sharing, draws_or_couples
from jinit._random.keys import is_key_dtype


class _LoopNeeds(NamedTuple):
    """What the loop for one result has to compute."""

    carries: list[Value]  # if the result is a final carry, that one is first
    stacked: list[Value]  # otherwise, the one value of the body to stack


@dataclasses.dataclass(eq=False)
class Scan:
    """A scan whose body has been interpreted. Its results go by their numbers."""

    operands: dict[Value, Value]  # for each placeholder in the body, the carries first
    body_results: Sequence[Value]  # the next carries first; None if not wanted
    carry_count: int
    length: int
    reverse: bool
    body_start: int  # a step with a lower serial is computed before the scan

    def __post_init__(self) -> None:
        self._carries = list(self.operands)[: self.carry_count]
        self._next_carry = dict(zip(self._carries, self.body_results, strict=False))
        self._needs: dict[int, _LoopNeeds] = {}
        stacked = {
            number: [value]
            for number, value in enumerate(self.body_results)
            if number >= self.carry_count and value is not None
        }
        self._tied = Sharing(stacked, self.body_start).tied()

    def result(self, number: int, shape: Shape) -> Value:
        """One result, from a loop with only the carries that it needs, or no loop."""
        is_carry = number < self.carry_count
        if is_carry and self.length == 0:
            return self.operands[self._carries[number]]
        in_body = self.body_results[number]
        simple = simplified(in_body)
        _, sources = cut([simple], self.body_start)
        if self.operands.keys().isdisjoint(sources):
            return repeated(simple, shape)  # every pass gives the same

        if is_carry:
            needs = _LoopNeeds([self._carries[number]], [])
        else:
            if number not in self._tied:
                simple = with_quick_erf_inv(simple)
            needs = _LoopNeeds([], [repeated(simple, in_body.shape)])
        # A carry that is read must be computed, and that may read further carries.
        while missing := self._missing_carries(needs):
            needs.carries.extend(missing)
        self._needs[number] = needs
        step = self.loop([number])
        step.origin = (self, number)
        return Value(shape, in_body.dtype, step)

    def _body_outputs(self, needs: _LoopNeeds) -> list[Value]:
        """What one pass must give: the next carries, and then what is stacked."""
        return [self._next_carry[carry] for carry in needs.carries] + needs.stacked

    def _missing_carries(self, needs: _LoopNeeds) -> list[Value]:
        """The carries that a loop reads, but doesn't compute yet."""
        _, sources = cut(self._body_outputs(needs), self.body_start)
        return [
            source
            for source in sources
            if source in self._next_carry and source not in needs.carries
        ]

    def sharing_work(self, numbers: Sequence[int]) -> list[int]:
        """Those of these results that share a costly step of the body, in order."""
        # Counters and keys are cheap, so every loop may carry its own.
        large_carries = {
            value.step
            for value in self._next_carry.values()
            if value.size > 2 and not is_key_dtype(value.dtype)
        }
        bodies = {number: self._body_outputs(self._needs[number]) for number in numbers}
        entangled = Sharing(bodies, self.body_start).entangled(
            lambda step: step in large_carries or draws_or_couples(step)
        )
        return sorted(entangled)

    def loop(self, numbers: Sequence[int]) -> Step:
        """One loop that gives these results, whose numbers must ascend."""
        carries: list[Value] = []
        stacked: list[Value] = []
        wanted_carries = []
        for number in numbers:
            needs = self._needs[number]
            carries += [carry for carry in needs.carries if carry not in carries]
            stacked += needs.stacked
            if number < self.carry_count:
                wanted_carries.append(carries.index(self._carries[number]))
        outputs = self._body_outputs(_LoopNeeds(carries, stacked))
        outputs = with_loops_merged(outputs, self.body_start)  # of scans in the body
        body, sources = cut(outputs, self.body_start)
        carry_numbers = {carry: number for number, carry in enumerate(carries)}
        others = [source for source in sources if source not in carry_numbers]
        op = ScanOp(
            body,
            carry_at=tuple(map(carry_numbers.get, sources)),
            is_scanned=tuple(source in self.operands for source in others),
            carry_count=len(carries),
            wanted_carries=tuple(wanted_carries),
            length=self.length,
            reverse=self.reverse,
        )
        return Step(op, [self.operands.get(value, value) for value in carries + others])


def with_loops_merged(roots: Sequence[Value], since: int = 0) -> list[Value]:
    """`roots`, with the loops of one scan merged where they share their work.

    Pass only wanted values. The forward pass shares work with every layer's kernel, so
    it would merge all their loops.
    """
    steps = upstream(roots, since)
    loops_of: dict[Scan, dict[int, Step]] = defaultdict(dict)
    for step in steps:
        if step.origin is not None:
            scan, number = step.origin
            loops_of[scan][number] = step

    merged: dict[Step, tuple[Step, int]] = {}  # the common loop, and which output
    for scan, loops in loops_of.items():
        numbers = scan.sharing_work(list(loops))
        if numbers:
            common = scan.loop(numbers)
            for output, number in enumerate(numbers):
                merged[loops[number]] = common, output
    if not merged:
        return list(roots)

    copy = GraphCopy()
    for step in steps:
        substitute, output = merged.get(step, (step, 0))
        copy.swap(step, copy.add(substitute), output)
    return list(map(copy.value, roots))
