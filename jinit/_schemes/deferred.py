"""Other actions inside a combinator, as in `scaled(copy_from(source), 2)`."""

from collections.abc import Callable

import jax

from jinit._core.draws import Draw, Traits, draw_type, static
from jinit._core.geometry import Shape
from jinit._core.scheme import Action


@draw_type
class Deferred(Draw):
    """Stands for an action until a plan knows the parameter that it acts on."""

    own_traits = Traits("fci", is_random=False, reads_old=True)
    action: Action = static()
    shape: Shape = static()


def _is_deferred(node: object) -> bool:
    return isinstance(node, Deferred)


def deferred_in(draw: Draw) -> list[Deferred]:
    return list(filter(_is_deferred, jax.tree.leaves(draw, _is_deferred)))


def settled(draw: Draw, settle: Callable[[Deferred], Draw]) -> Draw:
    if not draw.traits.reads_old or not deferred_in(draw):
        return draw
    result: Draw = jax.tree.map(
        lambda node: settle(node) if _is_deferred(node) else node,
        draw,
        is_leaf=_is_deferred,
    )
    return result
