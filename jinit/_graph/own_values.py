"""What a model's own init gives each leaf, as far as that shows without running it."""

from typing import Any

import jax
import numpy as np

from jinit._graph.building import GraphBuilder
from jinit._graph.constants import array_of, quantiles
from jinit._graph.nodes import Node
from jinit._jax.jaxprs import is_literal, opened
from jinit._jax.primitives import RANDOM, Loop, is_sampler
from jinit._jax.tracers import is_traced
from jinit._params.context import OwnValue
from jinit._random.precision import kind_of

_MOST_FETCHED = 2**20  # entries of an array that is worth fetching from an accelerator


def held_value(array: Any, is_from_init: bool) -> OwnValue:
    """What an array holds. One that a traced init returns as it is came from no key."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return OwnValue("absent")
    if is_traced(array) or kind_of(array.dtype) not in ("f", "i"):
        return OwnValue("drawn")
    if isinstance(array, jax.Array):
        if array.is_deleted():
            return OwnValue("absent")
        devices = array.devices()
        is_at_hand = len(devices) == 1 and devices.pop().platform == "cpu"
        is_small = array.size <= _MOST_FETCHED
        if not array.is_fully_addressable or not (is_at_hand or is_small):
            return OwnValue("drawn")
    values = quantiles(np.asarray(array))
    return OwnValue("fixed" if is_from_init or len(values) == 1 else "drawn", values)


class _InitBuilder(GraphBuilder):
    """Reads no more of an init than it takes to tell what comes from no key."""

    def equations(self, jaxpr: Any) -> list[Any]:
        """The equations that a result needs, which leaves out the forward pass."""
        needed = {var for var in jaxpr.outvars if not is_literal(var)}
        equations = []
        for equation in reversed(jaxpr.eqns):
            if not needed.isdisjoint(equation.outvars):
                equations.append(equation)
                needed.update(var for var in equation.invars if not is_literal(var))
        return equations[::-1]

    def drawn(self, variables: Any) -> list[Node]:
        """A node of random values for each of a jaxpr's variables."""
        return [self.typed(RANDOM, [], var.aval) for var in variables]

    def apply(self, equation: Any, inputs: list[Node]) -> list[Node]:
        # One of JAX's samplers has dozens of equations, and none of them matters here.
        if is_sampler(equation):
            return self.drawn(equation.outvars)
        return super().apply(equation, inputs)

    def loop(self, loop: Loop, inputs: list[Node], avals: Any) -> list[Node]:
        """One step stands for all, so what may differ between steps counts as drawn."""
        constants, count = inputs[loop.constants], len(inputs[loop.carries])
        changing = opened(loop.body)[0].invars[len(constants) :]
        results = self.run(loop.body, constants + self.drawn(changing))
        stacks = [
            self.move(result, tuple(range(1, len(aval.shape))), aval.shape)
            for result, aval in zip(results[count:], avals[count:], strict=True)
        ]
        return self.drawn(changing[:count]) + stacks


def traced_values(closed: Any) -> list[OwnValue]:
    """What each output of a traced init will hold."""
    builder = _InitBuilder()
    with np.errstate(all="ignore"):
        outputs = builder.run(closed, builder.drawn(opened(closed)[0].invars))
        return [_own_value(node) for node in outputs]


def _own_value(node: Node) -> OwnValue:
    if node.value is not None:
        return OwnValue("fixed", (node.value,))
    return OwnValue("fixed" if node.is_fixed else "drawn", quantiles(array_of(node)))
