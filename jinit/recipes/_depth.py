"""How deep a residual network is."""

from jinit._rules.actions import ModelView
from jinit.recipes._recipe import RESIDUAL_KERNELS


def branch_count(model: ModelView) -> int:
    """How many branches write to the stream. A shared one counts each time it runs."""
    calls_by_branch = {
        part.depth: part.calls
        for part in model.parts
        if RESIDUAL_KERNELS(part) and part.depth is not None
    }
    return sum(calls_by_branch.values())
