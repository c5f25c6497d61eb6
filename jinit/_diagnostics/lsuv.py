"""Layer-sequential unit-variance initialization (Mishkin and Matas, 2016)."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jinit._apply.planning import plan_leaves
from jinit._core.errors import bullets
from jinit._diagnostics.layers import Layer
from jinit._diagnostics.measuring import Pooled
from jinit._diagnostics.model import TracedModel
from jinit._diagnostics.probing import evaluate
from jinit._diagnostics.rows import pooled, tap_of
from jinit._display.progress import Progress
from jinit._display.warnings import warn
from jinit._frameworks.adapter import Rngs
from jinit._params.param import Param, parts, spec_of
from jinit._rules.actions import keep
from jinit._rules.rules import Rule
from jinit._rules.selectors import Required, SelectorLike, as_selector, where

_TOLERANCE = 0.1
_TRIES = 10
_LAYERS = ("dense", "conv", "conv_transpose", "attention")


def _is_kernel(param: Param) -> bool:
    return param.role == "kernel" and param.layer in _LAYERS


def _times(kernel: Any, factor: Any) -> Any:
    return (kernel * factor).astype(kernel.dtype)


def _factor_of(layer: Layer) -> tuple[int, int]:
    """Which leaf's factors scale this layer, and which one of them."""
    return layer.use.view.leaf, layer.index or 0


class _Rescaler:
    def __init__(self, traced: TracedModel, layers: Sequence[Layer]) -> None:
        self._traced = traced
        self._arrays = jax.device_put(traced.arrays)
        # One factor for each layer of a stack.
        self._factors = {
            layer.use.view.leaf: np.ones(layer.stack_shape, np.float32)
            for layer in layers
        }
        self._taps = list(dict.fromkeys(map(tap_of, layers)))

        def measure(arrays: list[Any], factors: dict[int, Any]) -> Any:
            scaled = [
                _times(x, factors[n]) if n in factors else x
                for n, x in enumerate(arrays)
            ]
            return evaluate(traced.jaxpr, self._taps, scaled, {})[1]

        # The factors are arguments, so one compiled program serves every layer.
        self._program = jax.jit(measure)
        self._measure()

    def _measure(self) -> None:
        readings = jax.device_get(self._program(self._arrays, self._factors))
        self._readings = {tap: readings[n] for n, tap in enumerate(self._taps)}

    def output(self, layer: Layer) -> Pooled:
        return pooled(layer, self._readings[tap_of(layer)])

    def fix(self, layer: Layer) -> None:
        """Rescales one layer, or leaves it be if no scale gives unit variance."""
        leaf, entry = _factor_of(layer)
        factors = self._factors[leaf].reshape(-1)
        entry %= factors.size
        tried: list[tuple[float, float]] = []
        for _ in range(_TRIES):
            output, factor = self.output(layer), float(factors[entry])
            if (
                _is_unit(output, _TOLERANCE / 2)
                or output.nonfinite
                or output.std <= 1e-30 * factor
            ):
                break
            tried.append((factor, output.std))
            factors[entry] = _next_factor(tried)
            self._measure()
        if not _is_unit(self.output(layer), _TOLERANCE) and factors[entry] != 1:
            factors[entry] = 1
            self._measure()

    def result(self) -> Any:
        values = [leaf.value for leaf in self._traced.tree.leaves]
        for leaf, factor in self._factors.items():
            if (factor != 1).any():
                values[leaf] = _times(self._arrays[leaf], factor)
        return self._traced.tree.skeleton.fill(values)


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


def _is_unit(output: Pooled, tolerance: float) -> bool:
    return not output.nonfinite and abs(output.std - 1) < tolerance


def _complaint(output: Pooled, is_shared: bool) -> str:
    if not output.ran:
        return "it is in a branch that this batch does not take"
    if output.nonfinite:
        return "its output is not finite"
    if not output.std:
        return "its output is constant, as from a zero kernel or input"
    cause = (
        "its kernel is shared"
        if is_shared
        else "its bias dominates, or it normalizes its kernel"
    )
    return f"its std stays at {output.std:.3g}, since {cause}"


def _skipping(
    traced: TracedModel, skip: "SelectorLike | None"
) -> Callable[[Param], bool]:
    if skip is None:
        return lambda part: False
    selector = as_selector(skip)
    # Raises, with the nearest paths, if the selector matches nothing.
    rule = Rule(Required(selector, where(role="kernel"), "skip="), keep)
    without_module_rules = {
        path: Param(path, param.shape, param.dtype, spec_of(param))
        for path, param in traced.params.items()
    }
    plan_leaves(traced.tree, without_module_rules, [rule], "keep")
    return selector


def _parts_of(layer: Layer) -> list[Param]:
    own = parts(layer.param)
    if len(own) % layer.stack:
        return own
    count, index = len(own) // layer.stack, layer.index or 0
    return own[index * count : (index + 1) * count]


def lsuv(
    model: object,
    /,
    *args: Any,
    forward: Callable[..., Any] | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    rngs: Rngs | None = None,
    skip: "SelectorLike | None" = None,
    progress: bool | None = None,
) -> Any:
    """Rescales kernels in running order, until each output's std is within 0.1 of 1.

    Call it as `lsuv(model, variables, *args)` for Linen, and as `lsuv(model, *args)`
    for a model that holds its parameters. It covers dense and convolutional layers
    and attention's projections. A layer that no scale can fix stays as it was, and a
    warning names it.

    Args:
        model: A Linen, NNX or Equinox module, or with `forward` any tree.
        *args: For Linen the variables, then one batch of the model's inputs.
        forward: As for `diagnose`.
        model_kwargs: Keyword arguments for the model.
        rngs: As for `diagnose`.
        skip: A selector for the kernels to leave alone, such as "head/**".
        progress: As for `init`.

    Returns:
        New variables for Linen, else a new model or tree. What was passed is unchanged.

    Examples:
        >>> net, x = nn.Dense(64), 5 * jax.random.normal(key, (32, 16))
        >>> variables = jinit.lsuv(net, jinit.init(key, net, x), x)
        >>> round(float(net.apply(variables, x).std()), 2)
        1.0

    Reference: Mishkin and Matas, 2016.
    """
    with Progress("jinit.lsuv", progress) as bar:
        bar.stage("compiling")
        traced = TracedModel(
            model, args, "lsuv", forward=forward, model_kwargs=model_kwargs, rngs=rngs
        )
        is_skipped = _skipping(traced, skip)
        kernels = [layer for layer in traced.layers if _is_kernel(layer.param)]
        wanted = [each for each in kernels if not any(map(is_skipped, _parts_of(each)))]
        rescaler = _Rescaler(traced, wanted)
        bar.stage("rescaling", len(wanted))
        done, shared = set(), set()
        for layer in wanted:
            is_tied = len(traced.tree.leaves[layer.use.view.leaf].paths) > 1
            if _factor_of(layer) in done or is_tied:
                shared.add(layer)
            else:
                done.add(_factor_of(layer))
                rescaler.fix(layer)
            bar.advance()
    failed = [
        f"{layer.name}: {_complaint(output, layer in shared)}"
        for layer in wanted
        if not _is_unit(output := rescaler.output(layer), _TOLERANCE)
    ]
    measured = {layer.param.path for layer in kernels}
    failed += [
        f"{path}: no layer's output shows its effect (unused, or in a while loop)"
        for path, param in traced.params.items()
        if path not in measured
        and (_is_kernel(param) or (not measured and len(param.shape) > 1))
        and not all(map(is_skipped, parts(param)))
    ]
    if failed:
        warn(
            "lsuv could not bring these layers to unit variance. To leave them alone, "
            "pass skip=." + bullets(failed)
        )
    return rescaler.result()
