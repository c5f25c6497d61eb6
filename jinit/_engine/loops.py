"""A scan as one loop for each result, or one for all that share their work."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from jinit._engine.ops import Loop
from jinit._engine.pointwise import repeated, simplified, with_quick_erf_inv
from jinit._engine.sharing import Sharing, draws_or_couples
from jinit._engine.values import Node, Program, Value, cut, upstream
from jinit._random.keys import is_key_dtype


@dataclasses.dataclass(eq=False)
class Scan:
    operands: dict[Value, Value]  # of the body's placeholders, the carries first
    results: Sequence[Value]  # of the body, the next carries first
    carry_count: int
    length: int
    reverse: bool
    begins: int  # a node with a lower serial number is computed outside

    def __post_init__(self) -> None:
        carries = list(self.operands)[: self.carry_count]
        self._next = dict(zip(carries, self.results, strict=False))
        self._needs: dict[int, tuple[list[Value], list[Value]]] = {}
        stacked = list(enumerate(self.results))[self.carry_count :]
        wanted = {number: [each] for number, each in stacked if each is not None}
        self._tied = Sharing(wanted, self.begins).tied()

    def result(self, number: int, shape: tuple[int, ...]) -> Value:
        """A loop with only the carries that this result needs, or no loop at all."""
        carries, stacked, inner = [], [], self.results[number]
        if number < self.carry_count:
            carries = [list(self._next)[number]]
            if not self.length:
                return self.operands[carries[0]]
        simple = simplified(inner)
        if self.operands.keys().isdisjoint(self._cut([simple])[1]):
            return repeated(simple, shape)
        if not carries:
            if number not in self._tied:
                simple = with_quick_erf_inv(simple)
            stacked = [repeated(simple, inner.shape)]
        while True:
            _, sources = self._cut([*map(self._next.__getitem__, carries), *stacked])
            missing = [v for v in sources if v in self._next and v not in carries]
            if not missing:
                break
            carries += missing
        self._needs[number] = carries, stacked
        node = self.loop([number])
        node.origin = (self, number)
        return Value(shape, inner.dtype, node)

    def _cut(self, outputs: Sequence[Value]) -> tuple[Program, list[Value]]:
        return cut(outputs, self.begins)

    def _body_of(self, number: int) -> list[Value]:
        carries, stacked = self._needs[number]
        return [*(self._next[each] for each in carries), *stacked]

    def sharing_work(self, numbers: Sequence[int]) -> list[int]:
        # Every result may count steps or split a key for itself.
        carried = {
            each.node
            for each in self._next.values()
            if each.size > 2 and not is_key_dtype(each.dtype)
        }

        def is_costly(node: Node) -> bool:
            return node in carried or draws_or_couples(node)

        sharing = Sharing({n: self._body_of(n) for n in numbers}, self.begins)
        return sorted(sharing.entangled(is_costly))

    def loop(self, numbers: Sequence[int]) -> Node:
        """One loop, with an output for each of these results in ascending order."""
        needs = [self._needs[number] for number in numbers]
        carries = list(dict.fromkeys(v for own, _ in needs for v in own))
        outputs = [self._next[each] for each in carries]
        outputs += [each for _, stacked in needs for each in stacked]
        body, sources = self._cut(with_loops_merged(outputs, self.begins))
        places = tuple(carries.index(v) if v in self._next else None for v in sources)
        rest = [v for v in sources if v not in self._next]
        op = Loop(
            body,
            places,
            tuple(each in self.operands for each in rest),
            len(carries),
            tuple(carries.index(own[0]) for own, stacked in needs if not stacked),
            self.length,
            self.reverse,
        )
        return Node(op, [self.operands.get(v, v) for v in (*carries, *rest)])


def with_loops_merged(roots: Sequence[Value], begins: int = 0) -> list[Value]:
    """`roots`, with the loops of one scan made one where they share their work.

    It waits for the wanted values, or the forward pass would join the layers' loops.
    """
    nodes = upstream(roots, begins)
    loops: dict[Scan, dict[int, Node]] = defaultdict(dict)
    for node in nodes:
        if node.origin is not None:
            scan, number = node.origin
            loops[scan][number] = node
    merged: dict[Node, tuple[Node, int]] = {}
    for scan, members in loops.items():
        if len(members) > 1 and (numbers := scan.sharing_work(list(members))):
            whole = scan.loop(numbers)
            merged |= {members[n]: (whole, place) for place, n in enumerate(numbers)}
    if not merged:
        return list(roots)

    copies: dict[Node, Node] = {}

    def moved(value: Value) -> Value:
        if value.node is None or value.node.serial < begins:
            return value
        node, output = merged.get(value.node, (value.node, value.output))
        return dataclasses.replace(value, node=copies[node], output=output)

    for node in nodes:
        node, _ = merged.get(node, (node, 0))
        if node not in copies:
            copies[node] = Node(node.op, [moved(each) for each in node.inputs])
    return [moved(each) for each in roots]
