"""The edge of chaos in the mean-field theory of deep networks."""

import itertools
import math

import jax

from jinit._core.arguments import show
from jinit._core.errors import check_number
from jinit._schemes.gains import Activation, as_activation, mean_square

# The signal variances among which a fixed point is looked for.
_VARIANCES = [10 ** (step / 4) for step in range(-40, 17)]


def critical_point(activation: Activation, bias_variance: float) -> float:
    """The weight variance, times fan in, at which gradients neither grow nor shrink.

    It solves `weight_variance * E[f'(x)²] = 1`, where x has the variance q that a deep
    network settles at: `q = weight_variance * E[f(x)²] + bias_variance`. Use it as
    `orthogonal(sqrt(result))` or `variance_scaling(result, "fan_in", "normal")`.
    It raises if signals move away from that q, as they do for GELU and SiLU.

    Reference: Schoenholz, Gilmer, Ganguli and Sohl-Dickstein, 2017.

    Args:
        activation: An elementwise function, or its name in `jax.nn`.
        bias_variance: The variance of the biases.

    Returns:
        The weight variance times the fan in.

    Examples:
        >>> round(jinit.critical_point("tanh", 0.05), 3)
        1.761
    """
    function = as_activation(activation)
    bias_variance = float(bias_variance)
    check_number("bias_variance", bias_variance, at_least=0)

    def slope(x: jax.Array) -> jax.Array:
        tangent: jax.Array = jax.jvp(function, (x,), (jax.numpy.ones_like(x),))[1]
        return tangent

    def weight_variance(q: float) -> float:
        energy = mean_square(slope, math.sqrt(q))
        return 1 / energy if energy else math.inf

    def excess(q: float) -> float:
        """How far q is above the variance that the next layer gets, at criticality."""
        return (
            q - weight_variance(q) * mean_square(function, math.sqrt(q)) - bias_variance
        )

    def if_stable(q: float) -> float:
        """The weight variance at the fixed point q. Raises if signals leave it."""
        weight, nearby = weight_variance(q), max(q, 1e-3)
        before = mean_square(function, math.sqrt(nearby))
        after = mean_square(function, math.sqrt(1.01 * nearby))
        if weight * (after - before) / (0.01 * nearby) > 1 + 1e-4:
            raise ValueError(
                f"The critical point of {show(activation)}, a weight variance of "
                f"{weight:.4g}, is unstable: it holds at a signal variance of {q:.3g}, "
                "and a larger signal grows with depth. Use jinit.gain or jinit.lsuv."
            )
        return weight

    # Imported here, since it is slow to load and nothing else needs it.
    from scipy.optimize import brentq

    with jax.enable_x64(True):
        weights = [weight_variance(q) for q in _VARIANCES]
        # For ReLU and its kin the answer is the same at every q.
        if max(weights) <= min(weights) * (1 + 1e-9) < math.inf:
            return weights[0]
        if not bias_variance and abs(excess(_VARIANCES[0])) < 1e-14:
            return if_stable(_VARIANCES[0])
        for low, high in itertools.pairwise(_VARIANCES):
            if excess(low) < 0 <= excess(high):
                return if_stable(brentq(excess, low, high, xtol=1e-12 * low))
    raise ValueError(
        f"{show(activation)} has no edge of chaos at bias_variance={bias_variance}: no "
        "finite variance is both fixed and critical. Try another bias variance, or "
        "jinit.gain."
    )
