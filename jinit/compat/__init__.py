"""Other frameworks' initializers, with their formulas, defaults and ways of counting.

The presets read shapes as Flax stores them, so they are right as a `kernel_init`.
`layout=` reads the framework's own.
"""

from jinit.compat import burn, mnn, paddle, singa, torch

__all__ = ["burn", "mnn", "paddle", "singa", "torch"]
