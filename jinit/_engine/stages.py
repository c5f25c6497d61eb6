"""Jobs for many results, with the work that they share done once.

A result that shares nothing is one job. On one device, the others are cut into short
stages, each of which feeds the later ones. Stages repeat, as the passes of a Python
loop or the layers of a network do, and a repeat is not compiled again.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jinit._engine.jobs import Job, Output, Pending, Template
from jinit._engine.ops import Primitive, Window
from jinit._engine.sharing import Sharing, couples, draws_or_couples, is_draw, is_short
from jinit._engine.values import Node, Value, upstream

# In steps: the most in one stage, and the most that several stages may each repeat.
_LONGEST_STAGE, _LONGEST_REPEAT = 48, 12

Jobs: TypeAlias = dict[tuple[int, ...], Job]  # by the results that each makes


def _is_one_device(sharding: Any) -> bool:
    if sharding is None:
        return True
    is_single = len(sharding.device_set) == 1 and sharding.is_fully_addressable
    return is_single and sharding.memory_kind != "pinned_host"


def _stays_on(sharding: Any, values: Sequence[Value]) -> bool:
    """Whether no step on the way to `values` asks for other devices."""
    read = (each for node in upstream(values) for each in node.inputs)
    return all(each.sharding in (None, sharding) for each in read)


def jobs_for(values: Mapping[int, Value], shardings: Mapping[int, Any]) -> Jobs:
    places: dict[Hashable, dict[int, Value]] = defaultdict(dict)
    for number, value in values.items():
        place = shardings[number]
        if not _is_one_device(place):  # a program runs on one list of devices
            place = getattr(place, "mesh", place)
        places[place][number] = value
    jobs: Jobs = {}
    tied = Sharing({number: [value] for number, value in values.items()}).tied()
    for together in places.values():
        jobs |= _jobs_in_one_place(together, shardings, tied)
    return jobs


def _jobs_in_one_place(
    values: Mapping[int, Value], shardings: Mapping[int, Any], tied: set[int]
) -> Jobs:
    def job(numbers: Sequence[int]) -> Job:
        chosen = [values[number] for number in numbers]
        places = [shardings[number] for number in numbers]
        return Template(chosen, places, is_tied=not tied.isdisjoint(numbers)).job({})

    sharing = Sharing({number: [value] for number, value in values.items()})
    sharding = shardings[next(iter(values))]
    if _is_one_device(sharding):
        numbers = sorted(sharing.entangled(draws_or_couples) | sharing.long())
        together = [values[number] for number in numbers]
        is_staged = not is_short(together) and _stays_on(sharding, together)
    else:
        # No device could hold a stage's whole result, and each redraws only its shard.
        numbers, is_staged = sorted(sharing.entangled(couples)), False
    if is_staged:
        jobs = _Stages({number: values[number] for number in numbers}, sharding).jobs()
    else:
        jobs = {tuple(numbers): job(numbers)} if numbers else {}
    done = {number for numbers in jobs for number in numbers}
    return {(n,): job([n]) for n in values if n not in done} | jobs


class _Stages:
    def __init__(self, values: Mapping[int, Value], sharding: Any) -> None:
        self._values, self._sharding = values, sharding
        self._nodes = upstream(list(values.values()))
        self._read = [each for node in self._nodes for each in node.inputs]

    def _ends(self) -> set[Node]:
        """The nodes at which a stage ends."""
        ends = {value.node for value in self._values.values() if value.node}
        since_end: dict[Node, set[Node]] = {}

        def draws(node: Node) -> set[Node]:
            return {each for each in since_end[node] if is_draw(each.op)}

        def is_costly(node: Node) -> bool:
            return len(since_end[node]) > _LONGEST_REPEAT or bool(draws(node))

        def open_inputs(node: Node) -> list[Node]:
            return [v.node for v in node.inputs if v.node and v.node not in ends]

        for node in self._nodes:
            # A draw that is a stage of its own has one program for every shape.
            drawn = {
                each: found for each in open_inputs(node) if (found := draws(each))
            }
            if len(set().union(*drawn.values())) > 1:
                ends.update(drawn)
            if couples(node):  # so that the steps before it serve other layers too
                ends.update(filter(is_costly, open_inputs(node)))
            since_end[node] = {node}.union(
                *map(since_end.__getitem__, open_inputs(node))
            )
            # Each reader of an unstack would be another program, for its own output.
            is_last = couples(node) or node.op.name == "unstack"
            if is_last or len(since_end[node]) > _LONGEST_STAGE:
                ends.add(node)

        stages: dict[Node, set[Node]] = defaultdict(set)  # that need each node
        for node in reversed(self._nodes):
            if len(stages[node]) > 1 and is_costly(node):
                ends.add(node)
            for each in open_inputs(node):
                stages[each] |= {node} if node in ends else stages[node]
        return ends

    def jobs(self) -> Jobs:
        ends = self._ends()
        wanted: dict[Node | None, dict[int, Value]] = defaultdict(dict)
        for number, value in self._values.items():
            wanted[value.node][number] = value
        read: dict[Node | None, dict[int, Value]] = defaultdict(dict)
        for value in self._read:
            read[value.node][value.output] = value

        copies: dict[Node | None, Node] = {}
        placeholders: dict[tuple[Node | None, int], Value] = {}
        pending: dict[Value, Pending] = {}

        def copied(value: Value) -> Value:
            if value.node is None:
                return value
            return dataclasses.replace(value, node=copies[value.node])

        jobs: Jobs = {}
        for node in self._nodes:
            inputs = [
                placeholders.get((v.node, v.output)) or copied(v) for v in node.inputs
            ]
            copies[node] = _with_offsets_as_arguments(Node(node.op, inputs))
            if node not in ends:
                continue
            # The first result that wants an output gets it, and any other a copy.
            takers = {v.output: n for n, v in reversed(wanted[node].items())}
            outputs = {n: wanted[node][taker] for n, taker in takers.items()} | read[
                node
            ]
            values = [copied(each) for each in outputs.values()]
            template = Template(values, [self._sharding] * len(values), is_stage=True)
            job = template.job(pending)
            job.by_products = len(outputs) - len(takers)
            if takers:
                jobs[tuple(takers.values())] = job
            for place, (output, value) in enumerate(outputs.items()):
                placeholder = Value(value.shape, value.dtype)
                placeholders[node, output] = placeholder
                pending[placeholder] = Pending(job, place)
            for number, value in wanted[node].items():
                if takers[value.output] != number:
                    source = pending[placeholders[node, value.output]]
                    copy = Output(value.shape, value.dtype, self._sharding)
                    jobs[number,] = Job([copy], None, [source])
        return jobs


def _with_offsets_as_arguments(node: Node) -> Node:
    """So that one program cuts every slice of a size."""
    op = node.op
    if not isinstance(op, Primitive) or op.name != "slice":
        return node
    starts, stops = op.param("start_indices"), op.param("limit_indices")
    if set(op.param("strides") or [1]) != {1} or max(stops, default=0) >= 2**31:
        return node
    sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
    offsets = [Value((), np.dtype(np.int32), data=np.int32(each)) for each in starts]
    return Node(Window(sizes), [*node.inputs, *offsets])
