"""Which entries of a model's parameters belong to each unit of a layer."""

from typing import NamedTuple

import numpy as np

from jinit._core.geometry import Shape

NO_UNIT = -1
LAYERS_WITH_UNITS = ("dense", "conv", "conv_transpose")


class Wiring(NamedTuple):
    """How the units of one kernel are connected.

    The units are numbered row by row in `shape`. Each array broadcasts to a parameter,
    and holds the number of the unit that each entry serves, or `NO_UNIT`.

    Attributes:
        shape: The kernel's sizes on its output axes, and on those of a stack.
        incoming: For the kernel itself.
        alongside: By path, for what has an entry for each unit, as biases and norms do.
        outgoing: By path, for the kernels that read the units.
        obstacle: Why the units can't be followed, or "". If they can't, the other
            fields are incomplete.
    """

    shape: Shape
    incoming: np.ndarray
    alongside: dict[str, np.ndarray]
    outgoing: dict[str, np.ndarray]
    obstacle: str

    @property
    def neighbours(self) -> list[str]:
        """The paths of the other parameters that serve the units."""
        return [*self.alongside, *self.outgoing]
