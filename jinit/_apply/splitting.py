"""Taking a traced init apart into one small job for each leaf."""

from collections.abc import Mapping
from typing import Any

import jax

from jinit._apply import placement
from jinit._engine.interpreter import interpret, known, unknown
from jinit._engine.jobs import Job, Template
from jinit._engine.values import TooLargeError, Value
from jinit._model.tracing import Observed

# A longer slice has run layers on data. Those share their work, so they stay together.
_LONGEST_SLICE = 300


class NeedsDataError(ValueError):
    pass


class Split:
    """The model's own values for some leaves, each cut loose from the forward pass."""

    def __init__(self, observed: Observed, key: Any, wanted: set[int]) -> None:
        self._leaves = observed.tree.leaves
        jaxpr, keys = observed.jaxpr, jax.tree.leaves(key)
        given = [
            known(each, aval) for each, aval in zip(keys, jaxpr.in_avals, strict=False)
        ]
        self._shape_only = [unknown(aval) for aval in jaxpr.in_avals[len(keys) :]]
        # Replaced leaves are read too, but only for the sharding that they ask for.
        with jax.set_mesh(None):
            results = interpret(
                jaxpr, [*given, *self._shape_only], [True] * len(observed.outputs)
            )
        values: dict[int, Value] = dict(zip(observed.outputs, results, strict=True))
        self._values = {
            number: value for number, value in values.items() if number in wanted
        }
        self.shardings: dict[int, Any] = {}
        self.weak: set[int] = set()
        for number, aval in zip(observed.outputs, jaxpr.out_avals, strict=True):
            typed = aval.sharding if any(aval.sharding.spec) else None
            self.shardings[number] = placement.on_devices(
                typed or values[number].sharding
            )
            if aval.weak_type and number in wanted:
                self.weak.add(number)

    def jobs(self, shardings: Mapping[int, Any]) -> dict[tuple[int, ...], Job]:
        """Each job, under the numbers of the leaves that it makes."""
        jobs: dict[tuple[int, ...], Job] = {}
        entangled = []
        for number in self._values:
            try:
                jobs[number,] = self._job((number,), shardings, _LONGEST_SLICE)
            except TooLargeError:
                entangled.append(number)
        if entangled:
            jobs[tuple(entangled)] = self._job(
                tuple(entangled), shardings, float("inf")
            )
        return jobs

    def _job(
        self, numbers: tuple[int, ...], shardings: Mapping[int, Any], limit: float
    ) -> Job:
        values = [self._values[number] for number in numbers]
        template = Template(values, [shardings[number] for number in numbers], limit)
        if any(map(template.needs, self._shape_only)):
            raise NeedsDataError(
                f"The initial value of {self._leaves[numbers[0]].path!r} depends on "
                "the model's input, of which only the shape was given. Pass an array."
            )
        return template.job({})
