"""`diagnose`: one batch forward and back."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jinit._diagnostics.model import TracedModel
from jinit._diagnostics.report import Report
from jinit._diagnostics.runs import ModelRuns
from jinit._frameworks.adapter import Rngs


def diagnose(
    model: object,
    /,
    *args: Any,
    forward: Callable[..., Any] | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    rngs: Rngs | None = None,
    loss: Callable[[Any], jax.Array] | None = None,
) -> Report:
    """Runs one batch forward and back, and says whether the model looks fit to train.

    Call it as `diagnose(model, variables, *args)` for Linen, and as
    `diagnose(model, *args)` for a model that holds its parameters. Nothing in the
    model changes.

    Args:
        model: A Linen, NNX or Equinox module, or with `forward` any tree.
        *args: For Linen the variables, then the model's inputs.
        forward: `forward(tree, *inputs)`, for a model that is not simply called:
            Haiku's `apply`, a plain function, a method, a model under `vmap`.
        model_kwargs: Keyword arguments for the model.
        rngs: A key or a dict of keys, as for dropout. NNX models get it as `rngs=`.
        loss: Maps the model's output to a scalar. By default unit noise is sent back.
            With it, only the outputs that it reads are measured.

    Returns:
        A `Report`, with a row for each layer and a verdict.

    Examples:
        >>> net = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(4)])
        >>> x = jax.random.normal(key, (16, 8))
        >>> jinit.diagnose(net, jinit.init(key, net, x), x).verdict
        'No signal vanishes, explodes or turns NaN in these 2 layers.'
        >>> equal = {"up": jnp.ones((8, 32)), "down": jnp.ones((32, 4))}
        >>> mlp = lambda p, x: jnp.tanh(x @ p["up"] / 8) @ p["down"]
        >>> jinit.diagnose(equal, x, forward=mlp).verdict.partition(":")[0]
        'The units of up are copies of each other'
    """
    traced = TracedModel(
        model,
        args,
        "diagnose",
        forward=forward,
        model_kwargs=model_kwargs,
        rngs=rngs,
        loss=loss,
    )
    return Report(ModelRuns(traced))
