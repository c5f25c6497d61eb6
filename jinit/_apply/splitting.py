"""Taking a traced init apart into one small job for each leaf."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax

from jinit._apply import placement
from jinit._engine.interpreter import interpret, known, unknown
from jinit._engine.jobs import default_device
from jinit._engine.loops import with_loops_merged
from jinit._engine.stages import Jobs, jobs_for
from jinit._engine.values import Node, Value, upstream
from jinit._jax.jaxprs import uses_64_bits
from jinit._model.tracing import ObservedModel


class NeedsDataError(ValueError):
    pass


def _on_host(sharding: Any) -> Any:
    alone = jax.sharding.make_single_device_sharding(default_device())
    return (sharding or placement.replicated() or alone).with_memory_kind("pinned_host")


class Split:
    """The model's own values for some leaves, each cut loose from the forward pass."""

    def __init__(self, observed: ObservedModel, key: Any, wanted: set[int]) -> None:
        self._leaves = observed.tree.leaves
        jaxpr, keys = observed.jaxpr, jax.tree.leaves(key)
        self._is_wide = bool(jax.config.jax_enable_x64) or uses_64_bits(jaxpr)
        given = [
            known(each, aval) for each, aval in zip(keys, jaxpr.in_avals, strict=False)
        ]
        self._shape_only = [unknown(aval) for aval in jaxpr.in_avals[len(keys) :]]
        # Replaced leaves are read too, but only for the sharding that they ask for.
        with jax.set_mesh(None), self.precision():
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
            sharding = placement.on_devices(typed or values[number].sharding)
            is_on_host = aval.memory_space == jax.memory.Space.Host
            self.shardings[number] = _on_host(sharding) if is_on_host else sharding
            if aval.weak_type and number in wanted:
                self.weak.add(number)

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """The setting for its jobs, since an init may enable 64 bits for itself."""
        context: contextlib.AbstractContextManager[Any] = jax.enable_x64(self._is_wide)
        return context

    def jobs(self, shardings: Mapping[int, Any]) -> Jobs:
        """Each job, under the numbers of the leaves that it makes."""
        if self._shape_only:
            self._check_needs_no_data()
        merged = with_loops_merged(list(self._values.values()))
        with self.precision():
            return jobs_for(dict(zip(self._values, merged, strict=True)), shardings)

    def _check_needs_no_data(self) -> None:
        from_data: set[Node] = set()

        def needs_data(value: Value) -> bool:
            return value.node in from_data or value in self._shape_only

        for node in upstream(list(self._values.values())):
            if any(map(needs_data, node.inputs)):
                from_data.add(node)
        for number, value in self._values.items():
            if needs_data(value):
                raise NeedsDataError(
                    f"The initial value of {self._leaves[number].path!r} depends on "
                    "the model's input, of which only the shape was given. "
                    "Pass an array."
                )
