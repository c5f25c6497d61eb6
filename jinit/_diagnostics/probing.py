"""Running a jaxpr with a probe at each marked layer, inside scans and remat too."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jinit._diagnostics.measuring import FIELDS, observe, tap, units_of
from jinit._jax.jaxprs import bind, callee, is_literal, opened, scan_counts

MARK = "jinit:"
_observe = jax.jit(observe, static_argnums=1)


@dataclasses.dataclass(frozen=True)
class Mark:
    path: str
    shape: tuple[int, ...]
    activation: str | None  # what the output goes straight into


@dataclasses.dataclass(frozen=True)
class Region:
    """A jaxpr's marks and the regions within it, by the numbers of their equations."""

    contents: dict[int, "Mark | Region"]
    length: int | None = None  # if it is the body of a scan
    reverse: bool = False

    def marks(self) -> Iterator[Mark]:
        for each in self.contents.values():
            yield from [each] if isinstance(each, Mark) else each.marks()

    def probes(self, sizes: tuple[int, ...] = ()) -> dict[int, Any]:
        """Zeros for each mark, with a leading axis for each scan around it."""
        sizes = sizes if self.length is None else (*sizes, self.length)
        return {
            number: np.zeros((*sizes, len(FIELDS), units_of(each.shape)), np.float32)
            if isinstance(each, Mark)
            else each.probes(sizes)
            for number, each in self.contents.items()
        }


def _activation(equation: Any) -> str | None:
    name = equation.primitive.name
    if name == "max":
        is_zero = (
            is_literal(v) and np.all(np.asarray(v.val) == 0) for v in equation.invars
        )
        return "relu" if any(is_zero) else None
    if (inner := callee(equation)) is not None:
        equations = opened(inner)[0].eqns
        return _activation(equations[0]) if len(equations) == 1 else None
    return {"tanh": "tanh", "logistic": "sigmoid"}.get(name)


def _body(equation: Any) -> Any:
    if equation.primitive.name == "scan":
        return equation.params["jaxpr"]
    # Opening these up would lose their custom derivative.
    return None if equation.primitive.name.startswith("custom_") else callee(equation)


def survey(closed: Any) -> Region:
    jaxpr = opened(closed)[0]
    contents: dict[int, Mark | Region] = {}
    users: dict[Any, list[Any]] = {}
    for equation in jaxpr.eqns:
        for var in equation.invars:
            if not is_literal(var):
                users.setdefault(var, []).append(equation)
    for number, equation in enumerate(jaxpr.eqns):
        params = equation.params
        if equation.primitive.name == "name" and params["name"].startswith(MARK):
            (output,) = equation.outvars
            after = users.get(output, [])
            activation = _activation(after[0]) if len(after) == 1 else None
            contents[number] = Mark(
                params["name"].removeprefix(MARK), output.aval.shape, activation
            )
        elif (body := _body(equation)) is not None and (inner := survey(body)).contents:
            contents[number] = Region(
                inner.contents, params.get("length"), params.get("reverse", False)
            )
    return Region(contents)


def marked_layers(closed: Any) -> set[str]:
    return {mark.path for mark in survey(closed).marks()}


def evaluate(
    closed: Any, region: Region, arguments: Sequence[Any], probes: dict[int, Any]
) -> tuple[list[Any], dict[int, Any]]:
    """The jaxpr's outputs, and forward statistics in the structure of `probes`."""
    jaxpr, constants = opened(closed)
    values = dict(
        zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True)
    )
    statistics: dict[int, Any] = {}

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if is_literal(v) else values[v] for v in variables]

    for number, equation in enumerate(jaxpr.eqns):
        inputs, inner = read(equation.invars), region.contents.get(number)
        with equation.ctx.manager:
            if inner is None:
                outputs = bind(equation.primitive, equation.params, inputs)
            elif isinstance(inner, Mark):
                statistics[number] = _observe(inputs[0], inner.activation)
                outputs = [tap(inputs[0], probes[number])]
            else:
                outputs, statistics[number] = _enter(
                    equation, inner, inputs, probes[number]
                )
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars), statistics


def _enter(
    equation: Any, region: Region, inputs: list[Any], probes: Any
) -> tuple[list[Any], Any]:
    run = functools.partial(evaluate, _body(equation), region)
    params = equation.params
    if "policy" in params:
        # Recomputed as in training, so that it needs no more memory than training.
        run = jax.checkpoint(run, policy=params["policy"])  # type: ignore[assignment]
    if region.length is None:
        return run(inputs, probes)
    constants, carries = scan_counts(equation)

    def step(carry: list[Any], scanned: tuple[list[Any], Any]) -> tuple[Any, Any]:
        outputs, statistics = run(
            [*inputs[:constants], *carry, *scanned[0]], scanned[1]
        )
        return outputs[:carries], (outputs[carries:], statistics)

    start, scanned = (
        inputs[constants : constants + carries],
        inputs[constants + carries :],
    )
    carry, (stacked, statistics) = lax.scan(
        step, start, (scanned, probes), region.length, region.reverse
    )
    return [*carry, *stacked], statistics
