"""`diagnose`: one batch forward and back."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinit._diagnostics.probing import Region, evaluate, survey
from jinit._diagnostics.report import Report
from jinit._diagnostics.rows import rows_of
from jinit._diagnostics.subject import Subject, is_float
from jinit._schemes.basic import normal


def _projection(output: Any) -> jax.Array:
    """A loss whose gradient at the output is unit noise, whatever that output is."""
    total = jnp.zeros((), np.float32)
    for number, leaf in enumerate(filter(is_float, jax.tree.leaves(output))):
        # Not key(0), which the user's input may well have come from.
        noise = normal(1.0)(jax.random.key(0x6A696E69 + number), leaf.shape, np.float32)
        total += (leaf.astype(np.float32) * noise).sum()
    return total


def region_of(jaxpr: Any) -> Region:
    region = survey(jaxpr)
    if not region.contents:
        raise ValueError(
            "No layer with parameters ran, so there is nothing to measure. Check the model's arguments."
        )
    return region


def gradient_program(jaxpr: Any, region: Region) -> Any:
    """(probes, arrays) -> (backward statistics, forward statistics)."""

    def run(probes: Any, arrays: list[Any]) -> tuple[Any, Any]:
        (value,), statistics = evaluate(jaxpr, region, arrays, probes)
        return value, statistics

    return jax.jit(jax.grad(run, has_aux=True))


def diagnose(
    model: Any,
    /,
    *args: Any,
    model_kwargs: Mapping[str, Any] | None = None,
    rngs: Any = None,
    loss: Callable[[Any], Any] | None = None,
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

    >>> net = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(4)])
    >>> x = jax.random.normal(key, (16, 8))
    >>> jinit.diagnose(net, jinit.init(key, net, x), x).verdict
    'No signal vanishes, explodes or turns NaN in these 2 layers.'
    """
    subject = Subject(model, args, model_kwargs, rngs, "diagnose")

    def scalar_loss(output: Any) -> Any:
        value = (loss or _projection)(output)
        if not is_float(value) or value.shape:
            raise TypeError(
                "loss must map the model's output to one float. Take the mean over the batch."
            )
        return value

    jaxpr = subject.trace(scalar_loss)
    region = region_of(jaxpr)
    backward, forward = jax.device_get(
        gradient_program(jaxpr, region)(region.probes(), subject.arrays)
    )
    rows = rows_of(region, subject.layers, forward, backward)
    return Report(rows, sorted(subject.layers.keys() - {row.path for row in rows}))
