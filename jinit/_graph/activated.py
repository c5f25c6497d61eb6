"""Which of a kernel's units pass a nonlinearity: in a gated unit, only the gate's."""

import itertools
from collections.abc import Sequence

from jinit._graph.layout import AxisMap, through
from jinit._graph.nodes import REARRANGING
from jinit._graph.uses import Use


def activated_units(uses: Sequence[Use]) -> frozenset[tuple[int, int]]:
    """Each such unit of one layer, as an output axis of its weight and an index."""
    units: set[tuple[int, int]] = set()
    for use in uses:
        layer_axes = [
            axis for axis in range(len(use.view.shape)) if axis not in use.view.place
        ]
        for layout in set(_layouts_at_nonlinearities(use)):
            for number, axis in enumerate(layer_axes):
                if axis not in use.in_axes:
                    indices = layout.indices(axis).tolist()
                    units.update(itertools.product([number], indices))
    return frozenset(units)


def _layouts_at_nonlinearities(use: Use) -> list[AxisMap]:
    """Follows a kernel's output through linear steps, and notes where it is bent."""
    layouts = []
    pending = [(use.node, use.layout)] if use.layout else []
    while pending:
        source, layout = pending.pop()
        for node in source.users:
            if node.kind in ("elementwise", "select"):
                layouts.append(layout)
            elif node.kind == "linear" or node.kind in REARRANGING:
                moved = through(layout, node, node.inputs.index(source))
                pending.append((node, moved or layout))
    return layouts
