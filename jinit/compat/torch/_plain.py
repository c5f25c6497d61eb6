"""PyTorch's schemes that ignore the layer."""

from jinit._core.errors import Scalar, check_interval, check_number
from jinit._core.factory import factory
from jinit._core.scheme import Scheme
from jinit._schemes import basic


@factory
def uniform(a: Scalar = 0.0, b: Scalar = 1.0) -> Scheme:
    """Uniform on [a, b).

    Args:
        a: The lower bound.
        b: The upper bound.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.uniform(2.0, 3.0)
        >>> round(float(init(key, (400, 400)).mean()), 2)
        2.5
    """
    return basic.uniform(low=a, high=b)


@factory
def normal(mean: Scalar = 0.0, std: Scalar = 1.0) -> Scheme:
    """An untruncated normal.

    Args:
        mean: The mean.
        std: The standard deviation.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.normal(0.0, 0.1)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.1
    """
    return basic.normal(std, mean=mean)


@factory
def trunc_normal(
    mean: Scalar = 0.0, std: Scalar = 1.0, a: Scalar = -2.0, b: Scalar = 2.0
) -> Scheme:
    """A normal cut to (a, b). The bounds are absolute: at std=0.02 they cut nothing.

    Args:
        mean: The mean before the cut.
        std: The standard deviation before the cut.
        a: The lower bound.
        b: The upper bound.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.trunc_normal(0.0, 1.0)
        >>> round(float(init(key, (400, 400)).std()), 2)
        0.88
    """
    check_number("mean", mean)
    check_number("std", std, above=0)
    check_number("a", a, infinite=True)
    check_number("b", b, infinite=True)
    check_interval(a=a, b=b, strict=True)
    return basic.truncated_normal(
        std, None, (a - mean) / std, (b - mean) / std, mean=mean
    )


@factory
def constant(val: basic.Fill) -> Scheme:
    """Fills with `val`.

    Args:
        val: A number, or an array that broadcasts.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.constant(0.5)
        >>> init(key, (2,))
        Array([0.5, 0.5], dtype=float32)
    """
    return basic.constant(val)


@factory
def ones() -> Scheme:
    """Fills with ones.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.ones()
        >>> init(key, (2,))
        Array([1., 1.], dtype=float32)
    """
    return basic.ones


@factory
def zeros() -> Scheme:
    """Fills with zeros.

    Returns:
        The initializer.

    Examples:
        >>> init = jinit.compat.torch.zeros()
        >>> init(key, (2,))
        Array([0., 0.], dtype=float32)
    """
    return basic.zeros
