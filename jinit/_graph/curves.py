"""Telling what an elementwise function is from its values, however it was written."""

import functools
import math
from typing import Literal, TypeAlias

import numpy as np

CurveKind: TypeAlias = Literal[
    "linear",
    "relu",  # exactly 0 below 0, so that units can die
    "rectifier",  # larger above 0 than below, as GELU, ELU and a leaky ReLU
    "softplus",  # a rectifier that is not 0 at 0
    "tanh",  # bounded, with both signs
    "sigmoid",  # bounded and positive
    "exponential",
    "root",  # a square root, or its inverse
    "other",
]

_STEP = 1e-4
_POINTS = (_STEP, 0.5, 1.0, 4.0, 1e3, 1e6)
GRID = np.array([*(-point for point in reversed(_POINTS)), 0.0, *_POINTS])


class Curve:
    """A function of one number, known by its `values` on `GRID`."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    @functools.cached_property
    def at(self) -> dict[float, float]:
        """The value at each point of the grid."""
        return dict(zip(GRID.tolist(), self.values.tolist(), strict=True))

    @property
    def slope(self) -> float:
        """The slope at 0."""
        return (self.at[_STEP] - self.at[-_STEP]) / (2 * _STEP)

    @functools.cached_property
    def kind(self) -> CurveKind:
        at = self.at
        rise, fall = at[4] - at[0], at[0] - at[-4]
        if _is_near(rise, fall) and _is_near(at[1e3] - at[0], 250 * rise):
            return "linear"
        if at[-1e3] == at[-1] == at[-0.5] == at[0] == 0 < at[4]:
            return "relu"
        is_positive = at[-1] > 0 and at[0] > 0 and not _is_near(at[1], at[0])
        if is_positive and _is_near(at[1] / at[0], at[0] / at[-1], 1e-6):
            return "exponential"
        span = abs(at[1e6] - at[-1e6])
        drift = abs(at[1e6] - at[1e3]) + abs(at[-1e6] - at[-1e3])
        if drift < span / 100 < math.inf and rise * fall > 0:
            return "tanh" if min(at[1e6], at[-1e6]) < -span / 100 else "sigmoid"
        if at[1e3] > 0:
            ratio = at[1e6] / at[1e3]
            if _is_near(ratio * ratio, 1e3) or _is_near(ratio * ratio, 1e-3):
                return "root"
        if rise > 1.1 * abs(fall):
            return "rectifier" if abs(at[0]) < 1e-6 else "softplus"
        return "other"


def _is_near(first: float, second: float, tolerance: float = 1e-3) -> bool:
    return math.isclose(first, second, rel_tol=tolerance)


IDENTITY = Curve(GRID)
