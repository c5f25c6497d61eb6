"""Layer-sequential unit-variance initialization (Mishkin and Matas, 2016)."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jinit._apply.planning import plan_leaves
from jinit._core.errors import bullets
from jinit._diagnostics.layers import LayerCall
from jinit._diagnostics.measuring import ArrayStats
from jinit._diagnostics.model import TracedModel
from jinit._diagnostics.probing import evaluate
from jinit._display.progress import Progress
from jinit._frameworks.adapter import Rngs
from jinit._params.param import Param, without_owners
from jinit._rules.actions import keep
from jinit._rules.rules import Rule
from jinit._rules.selectors import Required, SelectorLike, as_selector, where

_TOLERANCE = 0.1
_TRIES = 10
_LAYERS = ("dense", "conv", "conv_transpose", "attention")


def _is_kernel(param: Param) -> bool:
    """Whether it is a kind of kernel that `lsuv` rescales."""
    return param.role == "kernel" and param.layer in _LAYERS


def _times(kernel: Any, factor: Any) -> Any:
    return (kernel * factor).astype(kernel.dtype)


class _Rescaler:
    """Holds a factor for each layer's kernel, and measures the model under them."""

    def __init__(self, traced: TracedModel, layers: Sequence[LayerCall]) -> None:
        self._traced = traced
        self._arrays = jax.device_put(traced.arrays)
        # By leaf, with one factor for each layer of a stack.
        self._factors = {
            layer.use.view.leaf: np.ones(layer.stack_shape, np.float32)
            for layer in layers
        }
        self._taps = list(dict.fromkeys(layer.tap for layer in layers))

        def measure(arrays: list[Any], factors: dict[int, Any]) -> Any:
            for leaf, factor in factors.items():
                arrays[leaf] = _times(arrays[leaf], factor)
            return evaluate(traced.jaxpr, self._taps, arrays, {})[1]

        # The factors are arguments, so one compiled program serves every layer.
        self._program = jax.jit(measure)
        self._readings = self._program(self._arrays, self._factors)

    def _output(self, layer: LayerCall) -> ArrayStats:
        """The statistics of a layer's output, under the present factors."""
        reading = jax.device_get(self._readings[self._taps.index(layer.tap)])
        return ArrayStats(*layer.tap.own_steps(reading))

    def rescale(self, layer: LayerCall) -> str | None:
        """Brings a layer to unit variance. If it can't, it says why and leaves it."""
        factors = self._factors[layer.use.view.leaf].reshape(-1)
        entry = (layer.index or 0) % factors.size

        def output_with(factor: float) -> ArrayStats:
            factors[entry] = factor
            self._readings = self._program(self._arrays, self._factors)
            return self._output(layer)

        output, factor = self._output(layer), 1.0
        tried: list[tuple[float, float]] = []
        while len(tried) < _TRIES and not _has_unit_std(output, _TOLERANCE / 2):
            if output.nonfinite or output.std <= 1e-30 * factor:
                break
            tried.append((factor, output.std))
            factor = _next_factor(tried)
            output = output_with(factor)
        return None if _has_unit_std(output, _TOLERANCE) else _obstacle(output_with(1))

    def result(self) -> Any:
        """The model, with each kernel multiplied by its factor."""
        values = [leaf.value for leaf in self._traced.tree.leaves]
        for leaf, factor in self._factors.items():
            if (factor != 1).any():
                values[leaf] = _times(self._arrays[leaf], factor)
        return self._traced.tree.skeleton.fill(values)


def _next_factor(tried: Sequence[tuple[float, float]]) -> float:
    """The next factor to try on a kernel, from pairs of a factor and the std it gave.

    It solves `variance = a * factor² + b` for 1, where b is the bias's share.
    """
    factor, std = tried[-1]
    if len(tried) > 1:
        before, std_before = tried[-2]
        if abs(std / std_before - 1) < 1e-3 and std < 1:
            return 100 * factor  # The kernel doesn't show beside the bias yet.
        slope = (std**2 - std_before**2) / (factor**2 - before**2)
        if slope > 0 and slope * factor**2 + 1 > std**2:
            return math.sqrt(factor**2 + (1 - std**2) / slope)
    return factor / std


def _has_unit_std(output: ArrayStats, tolerance: float) -> bool:
    return not output.nonfinite and abs(output.std - 1) < tolerance


def _obstacle(output: ArrayStats) -> str:
    """Why no factor on its kernel gives a layer unit variance."""
    if not output.ran:
        return "it is in a branch that this batch does not take"
    if output.nonfinite:
        return "its output is not finite"
    if not output.std:
        return "its output is constant, as from a zero kernel or input"
    return (
        f"its std stays at {output.std:.3g}, since its bias dominates, or it "
        "normalizes its kernel"
    )


def _skip_test(
    traced: TracedModel, skip: "SelectorLike | None"
) -> Callable[[Param], bool]:
    """`skip` as a test. Raises, with the nearest paths, if it matches nothing."""
    if skip is None:
        return lambda part: False
    selector = as_selector(skip)
    rule = Rule(Required(selector, where(role="kernel"), "skip="), keep)
    without_module_rules = {
        path: without_owners(param) for path, param in traced.params.items()
    }
    plan_leaves(traced.tree, without_module_rules, [rule], "keep")
    return selector


def _first_calls(
    traced: TracedModel, is_skipped: Callable[[Param], bool]
) -> list[LayerCall]:
    """The first call of each layer that is to be rescaled."""
    calls: dict[tuple[str, int | None], LayerCall] = {}
    for layer in traced.layers:
        layer_parts, stack_size = layer.param.parts, math.prod(layer.stack_shape)
        count, remainder = divmod(len(layer_parts), stack_size)
        if layer.index is not None and not remainder:
            layer_parts = layer_parts[layer.index * count :][:count]
        if _is_kernel(layer.param) and not any(map(is_skipped, layer_parts)):
            calls.setdefault((layer.param.path, layer.index), layer)
    return list(calls.values())


def _unmeasured(traced: TracedModel, is_skipped: Callable[[Param], bool]) -> list[str]:
    """The paths of kernels that belong to no measured layer, and are not skipped."""
    measured = {layer.param.path for layer in traced.layers if _is_kernel(layer.param)}
    paths = []
    for path, param in traced.params.items():
        # Where no kernel was found at all, any matrix may be one.
        may_be_kernel = _is_kernel(param) or (not measured and len(param.shape) > 1)
        is_wanted = may_be_kernel and not all(map(is_skipped, param.parts))
        if is_wanted and path not in measured:
            paths.append(path)
    return paths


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
    and attention's projections. A kernel that is used several times is scaled for
    its first use.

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

    Raises:
        ValueError: If no scale can fix a layer. It names the `skip=` to pass.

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
        is_skipped = _skip_test(traced, skip)
        layers = _first_calls(traced, is_skipped)
        rescaler = _Rescaler(traced, layers)
        paths = _unmeasured(traced, is_skipped)
        unused = "no layer's output shows its effect (unused, or in a while loop)"
        problems = [f"{path}: {unused}" for path in paths]
        bar.stage("rescaling", len(layers))
        for layer in layers:
            is_tied = len(traced.tree.leaves[layer.use.view.leaf].paths) > 1
            obstacle = "its kernel is shared" if is_tied else rescaler.rescale(layer)
            if obstacle:
                paths.append(layer.param.path)
                problems.append(f"{layer.name}: {obstacle}")
            bar.advance()
    if problems:
        raise ValueError(
            f"lsuv can't bring these layers to unit variance:{bullets(problems, 10)}\n"
            "To leave them as they are, add their kernels to skip=, as in "
            f"skip={list(dict.fromkeys(paths))[:10]}."
        )
    return rescaler.result()
