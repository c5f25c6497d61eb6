"""Makes the jobs for many leaves at once, so that work they share is done once.

A leaf that shares nothing is one job. Leaves that share costly work are one job too, if
that compiles quickly. Otherwise their graph is cut into short stages, and each stage is
a job that feeds later ones. Stages repeat, as the passes of a Python loop or the layers
of a network do, and a repeated stage is not compiled again.

A step *couples* if an element of its result needs many input elements, as in a sum.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jinit._engine.graph import GraphCopy, Step, Value, upstream
from jinit._engine.jobs import Job, JobOutput, JobTemplate, is_in_one_devices_memory
from jinit._engine.ops import FunctionOp, is_plain_slice, slice_at
from jinit._engine.sharing import Sharing, couples, draws, draws_or_couples, is_short
from jinit._jax.primitives import Prim

_MAX_STAGE_STEPS = 48
_MAX_REPEATED_STEPS = 12  # so many steps may be repeated by every stage that needs them


def jobs_for(values: Mapping[int, Value], shardings: Sequence[Any]) -> list[Job]:
    """The jobs that make these leaves. Both arguments go by the leaves' numbers."""
    # A program runs on one list of devices, so only leaves in one place can share one.
    by_place: dict[Hashable, dict[int, Value]] = defaultdict(dict)
    for number, value in values.items():
        place = shardings[number]
        if not is_in_one_devices_memory(place):
            place = getattr(place, "mesh", place)
        by_place[place][number] = value
    tied = _sharing(values).tied()
    jobs = []
    for neighbours in by_place.values():
        jobs += _jobs_in_one_place(neighbours, shardings, tied)
    return jobs


def _sharing(values: Mapping[int, Value]) -> Sharing:
    """Which steps these leaves share."""
    return Sharing({number: [value] for number, value in values.items()})


def _operands(steps: Sequence[Step]) -> Iterable[Value]:
    """The inputs of all these steps."""
    return itertools.chain.from_iterable(step.inputs for step in steps)


def _stays_on(sharding: Any, values: Sequence[Value]) -> bool:
    """Whether no step on the way to `values` asks for other devices."""
    return all(
        value.sharding in (None, sharding) for value in _operands(upstream(values))
    )


def _jobs_in_one_place(
    values: Mapping[int, Value], shardings: Sequence[Any], tied: set[int]
) -> list[Job]:
    """The jobs for leaves on the same devices. Those in `tied` share a draw."""

    def one_job(numbers: Sequence[int]) -> Job:
        template = JobTemplate(
            [values[number] for number in numbers],
            [shardings[number] for number in numbers],
            is_tied=not tied.isdisjoint(numbers),
        )
        return template.job(numbers, {})

    sharing = _sharing(values)
    sharding = shardings[next(iter(values))]
    if is_in_one_devices_memory(sharding):
        together = sorted(
            sharing.entangled(draws_or_couples) | sharing.slow_to_compile()
        )
        roots = [values[number] for number in together]
        is_staged = not is_short(roots) and _stays_on(sharding, roots)
    else:
        # On a mesh, no device could hold a stage's whole result. A shared draw is
        # cheap to repeat there, since each device draws only its shard.
        together = sorted(sharing.entangled(couples))
        is_staged = False

    jobs = [one_job([number]) for number in sorted(values.keys() - together)]
    if is_staged:
        jobs += _staged_jobs({number: values[number] for number in together}, sharding)
    elif together:
        jobs.append(one_job(together))
    return jobs


def _stage_ends(steps: Sequence[Step], leaves: Mapping[int, Value]) -> set[Step]:
    """The steps at which a stage ends. It holds all steps back to earlier ends."""
    ends = {value.step for value in leaves.values() if value.step}
    stage_so_far: dict[Step, set[Step]] = {}  # a step, and those since the last ends

    def draws_up_to(step: Step) -> set[Step]:
        """The random draws in a step's stage so far."""
        return set(filter(draws, stage_so_far[step]))

    def is_costly_to_repeat(step: Step) -> bool:
        """Whether a step's stage so far is long, or has a random draw."""
        return len(stage_so_far[step]) > _MAX_REPEATED_STEPS or bool(draws_up_to(step))

    def inputs_in_stage(step: Step) -> list[Step]:
        """The steps that this one reads, but for those that end a stage."""
        inputs = [value.step for value in step.inputs if value.step]
        return [earlier for earlier in inputs if earlier not in ends]

    for step in steps:
        # Where several draws meet, each becomes a stage, which can run in chunks.
        drawn_inputs = list(filter(draws_up_to, inputs_in_stage(step)))
        if len(set().union(*map(draws_up_to, drawn_inputs))) > 1:
            ends.update(drawn_inputs)
        # Apart from a coupling step, the steps before it can serve other layers too.
        if couples(step):
            ends.update(filter(is_costly_to_repeat, inputs_in_stage(step)))
        earlier_parts = [stage_so_far[earlier] for earlier in inputs_in_stage(step)]
        stage_so_far[step] = {step}.union(*earlier_parts)
        is_full = len(stage_so_far[step]) > _MAX_STAGE_STEPS
        # Otherwise each reader of an unstack would be a program of its own.
        if is_full or couples(step) or step.op.name == Prim.UNSTACK:
            ends.add(step)

    # Going backwards, end a stage at any costly step that several stages would repeat.
    needed_by: dict[Step, set[Step]] = defaultdict(set)  # stages, by their ends
    for step in reversed(steps):
        if len(needed_by[step]) > 1 and is_costly_to_repeat(step):
            ends.add(step)
        for earlier in inputs_in_stage(step):
            needed_by[earlier] |= {step} if step in ends else needed_by[step]
    return ends


def _staged_jobs(leaves: Mapping[int, Value], sharding: Any) -> list[Job]:
    """A job for each stage on the way to these leaves, in running order."""
    steps = upstream(list(leaves.values()))
    ends = _stage_ends(steps, leaves)
    leaves_of: dict[Step | None, list[int]] = defaultdict(list)
    for number, value in leaves.items():
        leaves_of[value.step].append(number)
    read_outputs: dict[Step | None, dict[int, Value]] = defaultdict(dict)
    for value in _operands(steps):
        read_outputs[value.step][value.output] = value

    # In a copy of the graph, placeholders stand for the results of earlier stages.
    copy = GraphCopy()
    placeholders: dict[tuple[Step | None, int], Value] = {}
    made_by: dict[Value, JobOutput] = {}
    jobs = []
    for step in steps:
        inputs = [
            placeholders.get((value.step, value.output)) or copy.value(value)
            for value in step.inputs
        ]
        copy.swap(step, _with_offsets_as_arguments(Step(step.op, inputs)))
        if step not in ends:
            continue

        # The job's outputs are leaves first, and then what only later stages read.
        first_leaf: dict[int, int] = {}  # for each output of the step that is a leaf
        for number in leaves_of[step]:
            first_leaf.setdefault(leaves[number].output, number)
        outputs = {output: leaves[number] for output, number in first_leaf.items()}
        outputs |= read_outputs[step]
        values = list(map(copy.value, outputs.values()))
        template = JobTemplate(values, [sharding] * len(values), is_stage=True)
        job = template.job(list(first_leaf.values()), made_by)
        jobs.append(job)
        for position, (output, value) in enumerate(outputs.items()):
            placeholders[step, output] = Value(value.shape, value.dtype)
            made_by[placeholders[step, output]] = JobOutput(job, position)

        # An array that is several leaves is copied, so that each has its own buffer.
        for number in leaves_of[step]:
            leaf = leaves[number]
            if number != first_leaf[leaf.output]:
                spec = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
                original = made_by[placeholders[step, leaf.output]]
                jobs.append(Job([spec], None, [original], [number]))
    return jobs


def _with_offsets_as_arguments(step: Step) -> Step:
    """Makes a slice take its offsets, so that one program cuts all slices of a size."""
    if not is_plain_slice(step.op):
        return step
    starts, stops = step.op.param("start_indices"), step.op.param("limit_indices")
    if max(stops, default=0) > np.iinfo(np.int32).max:
        return step
    sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
    offsets = [Value((), np.dtype(np.int32), data=np.int32(start)) for start in starts]
    return Step(FunctionOp(slice_at, (sizes,)), [*step.inputs, *offsets])
