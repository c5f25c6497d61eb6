"""The names that Flax adds to JAX's initializers."""

from jinit._core.scheme import Scheme
from jinit._schemes.basic import ones, zeros


def zeros_init() -> Scheme:
    """`zeros`, as Flax spells it.

    Returns:
        `zeros`.

    Examples:
        >>> jinit.zeros_init()(key, (2,))
        Array([0., 0.], dtype=float32)
    """
    return zeros


def ones_init() -> Scheme:
    """`ones`, as Flax spells it.

    Returns:
        `ones`.

    Examples:
        >>> jinit.ones_init()(key, (2,))
        Array([1., 1.], dtype=float32)
    """
    return ones
