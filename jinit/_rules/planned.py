"""What a plan does to each leaf, and to each of its parts."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jinit._core.arguments import show
from jinit._core.distributions import Keep
from jinit._core.draws import Draw
from jinit._core.scheme import expected_moments
from jinit._jax.tracers import is_traced
from jinit._params.param import Param
from jinit._params.spec import Magnitude
from jinit._rules.actions import ActionLike
from jinit._rules.rules import Rule


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PlannedPart:
    """What a plan does to one part of a leaf.

    Attributes:
        param: The part: its path, shape, role, `index` and `gate`.
        rule: The rule that won it, or None.
        action: What that rule does here, with `per_param` resolved.
        reason: Why a recipe chose that action, if it says so.
        source: The names of the checkpoint's tensors that it is made from, if any.
    """

    param: Param
    rule: Rule | None
    action: ActionLike
    _draw: Draw
    reason: str = ""
    source: tuple[str, ...] = ()

    @property
    def changes(self) -> bool:
        """Whether the part gets new values."""
        return not isinstance(self._draw, Keep)

    @property
    def fan_in(self) -> float | None:
        """The fan that the scheme counted, or else the layer's."""
        return self._fan(0, self.param.fan_in)

    @property
    def fan_out(self) -> float | None:
        """The fan that the scheme counted, or else the layer's."""
        return self._fan(1, self.param.fan_out)

    @functools.cached_property
    def std(self) -> float | None:
        """The expected std of the new values, if the scheme knows it."""
        moments = None if 0 in self.param.shape else expected_moments(self._draw)
        return None if moments is None else float(moments.std)

    def _fan(self, which: int, default: float | None) -> float | None:
        """The fan in (0) or fan out (1) that the draw counted, or else `default`."""
        counted = self._draw.fans()[which]
        return default if counted is None or is_traced(counted) else counted

    def __repr__(self) -> str:
        shown = []
        for name in ("index", "gate", "projection"):
            if getattr(self.param, name) is not None:
                shown.append(f"{name}={getattr(self.param, name)!r}")
        shown.append(f"action={show(self.action)}")
        shown.append(f"fan_in={self.fan_in}, fan_out={self.fan_out}, std={self.std}")
        return f"Part({', '.join(shown)})"


def draw_of(part: PlannedPart) -> Draw:
    """The distribution of a part's new values, which users don't see."""
    return part._draw


class WeightNormPlan(NamedTuple):
    """How a weight norm's magnitude is set to the norm of its new kernel.

    Both masks have the magnitude's shape.
    """

    kernel: str  # its path
    magnitude: Magnitude
    redrawn: np.ndarray  # where its share of the kernel changes
    follows: np.ndarray  # where no other rule has claimed it


@dataclasses.dataclass(frozen=True, eq=False)
class PlannedLeaf:
    """A leaf's parts, and the one draw that makes them all."""

    param: Param
    paths: Sequence[str]  # several, for a tie
    parts: tuple[PlannedPart, ...]
    draw: Draw | None  # None: it stays as it is
    is_statistic: bool = False
    weight_norm: WeightNormPlan | None = None  # for a magnitude whose kernel changes
