"""Layer-sequential unit-variance initialization (Mishkin and Matas, 2016)."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jinit._apply.planning import plan_leaves
from jinit._core.errors import bullets
from jinit._diagnostics.diagnose import region_of
from jinit._diagnostics.marking import MarkedModel
from jinit._diagnostics.probing import evaluate
from jinit._diagnostics.rows import Row, rows_of
from jinit._display.progress import Progress
from jinit._frameworks.adapter import Rngs
from jinit._frameworks.walk import PARAMETER
from jinit._params.param import Param, parts, spec_of, stack_axes_of, stack_sizes
from jinit._rules.actions import keep
from jinit._rules.rules import Rule
from jinit._rules.selectors import Required, SelectorLike, as_selector, where

_TOLERANCE = 0.1
_TRIES = 10
_LAYERS = ("dense", "conv", "conv_transpose", "attention")


def _factor_shape(kernel: Param, count: int) -> tuple[int, ...]:
    """The shape of one factor for each of the `count` layers that a scan runs."""
    axes, sizes = stack_axes_of(kernel), stack_sizes(kernel)
    choices = [axes[:n] for n in range(len(axes) + 1)] + [(axis,) for axis in axes]
    chosen = next(
        (c for c in choices if math.prod(sizes[axes.index(a)] for a in c) == count), ()
    )
    return tuple(
        size if axis in chosen else 1 for axis, size in enumerate(kernel.shape)
    )


def _is_kernel(param: Param) -> bool:
    return param.role == "kernel" and param.layer in _LAYERS


def _times(kernel: Any, factor: Any) -> Any:
    return (kernel * factor).astype(kernel.dtype)


class _Rescaler:
    def __init__(self, marked: MarkedModel) -> None:
        self._marked = marked
        jaxpr = marked.trace(lambda output: ())
        self._region = region = region_of(jaxpr)
        self._probes = region.probes()
        self._arrays = jax.device_put(marked.arrays)
        leaves = marked.tree.leaves
        self._slots = {
            path: n
            for n, leaf in enumerate(leaves)
            if leaf.purpose == PARAMETER
            for path in leaf.paths
        }

        def measure(arrays: list[Any], factors: dict[int, Any]) -> Any:
            scaled = [
                _times(x, factors[n]) if n in factors else x
                for n, x in enumerate(arrays)
            ]
            return evaluate(jaxpr, region, scaled, self._probes)[1]

        shapes = jax.eval_shape(measure, self._arrays, {})
        self.rows = self._as_rows(
            jax.tree.map(lambda each: np.zeros(each.shape), shapes)
        )
        self._factors = {
            self._slots[kernel.path]: np.ones(
                _factor_shape(kernel, row.stack), np.float32
            )
            for row in self.rows
            if (kernel := self.kernel(row))
        }
        # The factors are arguments, so one compiled program serves every layer.
        self._measure = jax.jit(measure)

    def _as_rows(self, statistics: Any) -> list[Row]:
        return rows_of(self._region, self._marked.layers, statistics, self._probes)

    def kernel(self, row: Row) -> Param | None:
        param = self._marked.layers[row.path]
        return param if _is_kernel(param) else None

    def factor(self, row: Row) -> tuple[int, int]:
        """Which leaf's factors scale this layer, and which one of them."""
        slot = self._slots[self._marked.layers[row.path].path]
        return slot, (row.index or 0) % self._factors[slot].size

    def is_tied(self, row: Row) -> bool:
        return len(self._marked.tree.leaves[self.factor(row)[0]].paths) > 1

    def measure(self) -> None:
        self.rows = self._as_rows(
            jax.device_get(self._measure(self._arrays, self._factors))
        )

    def fix(self, position: int) -> None:
        """Rescales one layer, or leaves it be if no scale gives unit variance."""
        slot, entry = self.factor(self.rows[position])
        factors = self._factors[slot].reshape(-1)
        tried: list[tuple[float, float]] = []
        for _ in range(_TRIES):
            row, factor = self.rows[position], float(factors[entry])
            if (
                _is_unit(row, _TOLERANCE / 2)
                or row.nonfinite
                or row.std <= 1e-30 * factor
            ):
                break
            tried.append((factor, row.std))
            factors[entry] = _next_factor(tried)
            self.measure()
        if not _is_unit(self.rows[position], _TOLERANCE) and factors[entry] != 1:
            factors[entry] = 1
            self.measure()

    def result(self) -> Any:
        values = [leaf.value for leaf in self._marked.tree.leaves]
        for slot, factor in self._factors.items():
            if (factor != 1).any():
                values[slot] = _times(self._arrays[slot], factor)
        return self._marked.tree.skeleton.fill(values)


def _next_factor(tried: Sequence[tuple[float, float]]) -> float:
    """Solves `variance = a * factor² + b` for 1, where b is the bias's share."""
    factor, std = tried[-1]
    if len(tried) > 1:
        before, std_before = tried[-2]
        if abs(std / std_before - 1) < 1e-3 and std < 1:
            return 100 * factor  # the kernel doesn't show beside the bias yet
        slope = (std**2 - std_before**2) / (factor**2 - before**2)
        if slope > 0 and (squared := factor**2 + (1 - std**2) / slope) > 0:
            return math.sqrt(squared)
    return factor / std


def _is_unit(row: Row, tolerance: float) -> bool:
    return not row.nonfinite and abs(row.std - 1) < tolerance


def _complaint(row: Row, is_shared: bool) -> str:
    if row.nonfinite:
        return f"{row.name}: its output is not finite"
    if not row.std:
        return f"{row.name}: its output is constant, as from a zero kernel or input"
    cause = (
        "its kernel is shared"
        if is_shared
        else "its bias dominates, or it normalizes its kernel"
    )
    return f"{row.name}: its std stays at {row.std:.3g}, since {cause}"


def lsuv(
    model: object,
    /,
    *args: Any,
    model_kwargs: Mapping[str, Any] | None = None,
    rngs: Rngs | None = None,
    skip: "SelectorLike | None" = None,
    progress: bool | None = None,
) -> Any:
    """Rescales kernels in running order, until each output's std is within 0.1 of 1.

    Call it as `lsuv(model, variables, *args)` for Linen, and as `lsuv(model, *args)`
    for NNX. It covers dense and convolutional layers and attention's projections. A
    layer that no scale can fix stays as it was, and a warning names it.

    Args:
        model: A Linen or an NNX module.
        *args: For Linen the variables, then one batch of the model's inputs.
        model_kwargs: Keyword arguments for the model.
        rngs: As for `diagnose`.
        skip: A selector for the kernels to leave alone, such as "head/**".
        progress: As for `init`.

    Returns:
        New variables for Linen, a new model for NNX. What was passed is unchanged.

    Examples:
        >>> net, x = nn.Dense(64), 5 * jax.random.normal(key, (32, 16))
        >>> variables = jinit.lsuv(net, jinit.init(key, net, x), x)
        >>> round(float(net.apply(variables, x).std()), 2)
        1.0

    Reference: Mishkin and Matas, 2016.
    """
    is_skipped = as_selector(skip) if skip is not None else None
    with Progress("jinit.lsuv", progress) as bar:
        bar.stage("compiling")
        marked = MarkedModel(model, args, model_kwargs, rngs, "lsuv")
        if is_skipped is not None:
            # Raises, with the nearest paths, if the selector matches nothing.
            rule = Rule(Required(is_skipped, where(role="kernel"), "skip="), keep)
            without_module_rules = {
                path: Param(path, param.shape, param.dtype, spec_of(param))
                for path, param in marked.params.items()
            }
            plan_leaves(marked.tree, without_module_rules, [rule], "keep")
        rescaler = _Rescaler(marked)

        def is_wanted(row: Row) -> bool:
            if (kernel := rescaler.kernel(row)) is None:
                return False
            own = parts(kernel)
            part = own[(row.index or 0) * len(own) // row.stack]
            return is_skipped is None or not is_skipped(part)

        wanted = [n for n, row in enumerate(rescaler.rows) if is_wanted(row)]
        rescaler.measure()
        bar.stage("rescaling", len(wanted))
        done, shared = set(), set()
        for position in wanted:
            row = rescaler.rows[position]
            if rescaler.factor(row) in done or rescaler.is_tied(row):
                shared.add(position)
            else:
                done.add(rescaler.factor(row))
                rescaler.fix(position)
            bar.advance()
    rows = rescaler.rows
    failed = [
        _complaint(rows[n], n in shared)
        for n in wanted
        if not _is_unit(rows[n], _TOLERANCE)
    ]
    measured = {kernel.path for row in rows if (kernel := rescaler.kernel(row))}
    failed += [
        f"{path}: no layer's output shows its effect (unused, used directly, "
        "or in a cond)"
        for path, param in marked.params.items()
        if path not in measured
        and (_is_kernel(param) or (not measured and len(param.shape) > 1))
        and not (is_skipped is not None and all(map(is_skipped, parts(param))))
    ]
    if failed:
        warnings.warn(
            "lsuv could not bring these layers to unit variance. To leave them alone, "
            "pass skip=." + bullets(failed),
            stacklevel=2,
        )
    return rescaler.result()
