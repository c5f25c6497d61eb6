"""`diagnose`: one batch forward and back."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinit._diagnostics.marking import MarkedModel, is_float
from jinit._diagnostics.probing import Region, evaluate, survey
from jinit._diagnostics.report import Report
from jinit._diagnostics.rows import Row, rows_of
from jinit._frameworks.adapter import Rngs
from jinit._params.param import stack_axes_of
from jinit._schemes.basic import normal


def _projection(output: Any) -> jax.Array:
    """A loss whose gradient at the output is unit noise, whatever that output is."""
    total = jnp.zeros((), np.float32)
    for number, leaf in enumerate(filter(is_float, jax.tree.leaves(output))):
        # Not key(0), which the user's input may well have come from.
        noise = normal(1.0)(jax.random.key(0x6A696E69 + number), leaf.shape, np.float32)
        # Infinities mask logits, so only NaN may spoil the sum.
        total += (jnp.where(jnp.isinf(leaf), 0, leaf).astype(np.float32) * noise).sum()
    return total


def region_of(jaxpr: Any) -> Region:
    region = survey(jaxpr)
    if not region.contents:
        raise ValueError(
            "No layer with parameters ran, so there is nothing to measure. "
            "Check the model's arguments."
        )
    return region


def gradient_program(jaxpr: Any, region: Region) -> Any:
    """(probes, arrays) -> ((loss, forward statistics), backward statistics)."""

    def run(probes: Any, arrays: list[Any]) -> tuple[Any, Any]:
        (value,), statistics = evaluate(jaxpr, region, arrays, probes)
        return value, statistics

    return jax.jit(jax.value_and_grad(run, has_aux=True))


def _annotated(rows: list[Row], marked: MarkedModel) -> list[Row]:
    # An output that the loss ignores is not dead.
    if rows[-1].activation is None:
        rows[-1] = dataclasses.replace(rows[-1], dead=0.0)
    if all(row.std and row.has_gradient for row in rows):
        return rows
    values = {
        path: leaf.value for leaf in marked.tree.parameters for path in leaf.paths
    }

    def is_zeroed(row: Row) -> bool:
        param = marked.layers[row.path]
        axes = stack_axes_of(param)
        layers = np.moveaxis(np.asarray(values[param.path]), axes, range(len(axes)))
        own = layers.reshape(row.stack if axes else 1, -1)[
            (row.index or 0) * bool(axes)
        ]
        return param.role != "bias" and not own.any()

    return [dataclasses.replace(row, is_zeroed=is_zeroed(row)) for row in rows]


def diagnose(
    model: object,
    /,
    *args: Any,
    model_kwargs: Mapping[str, Any] | None = None,
    rngs: Rngs | None = None,
    loss: Callable[[Any], jax.Array] | None = None,
) -> Report:
    """Runs one batch forward and back, and reports each layer's signal and gradient.

    Call it as `diagnose(model, variables, *args)` for Linen, and as
    `diagnose(model, *args)` for NNX. Nothing in the model changes.

    Args:
        model: A Linen or an NNX module.
        *args: For Linen the variables, then the model's inputs.
        model_kwargs: Keyword arguments for the model.
        rngs: A key or a dict of keys, as for dropout. NNX models get it as `rngs=`.
        loss: Maps the model's output to a scalar. By default unit noise is sent back.

    Returns:
        A `Report`, with a row for each layer and a verdict.

    Examples:
        >>> net = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(4)])
        >>> x = jax.random.normal(key, (16, 8))
        >>> jinit.diagnose(net, jinit.init(key, net, x), x).verdict
        'No signal vanishes, explodes or turns NaN in these 2 layers.'
    """
    marked = MarkedModel(model, args, model_kwargs, rngs, "diagnose")

    def scalar_loss(output: Any) -> Any:
        value = (loss or _projection)(output)
        if not is_float(value) or value.shape:
            raise TypeError(
                "loss must map the model's output to one float. "
                "Take the mean over the batch."
            )
        return value

    jaxpr = marked.trace(scalar_loss)
    region = region_of(jaxpr)
    program = gradient_program(jaxpr, region)
    (value, forward), backward = jax.device_get(program(region.probes(), marked.arrays))
    rows = _annotated(rows_of(region, marked.layers, forward, backward), marked)
    return Report(
        rows, float(value), sorted(marked.layers.keys() - {row.path for row in rows})
    )
