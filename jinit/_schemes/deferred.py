"""Other actions inside a combinator, as in `scaled(copy_from(source), 2)`."""

from jinit._core.draws import Draw, Traits, draw_type, static
from jinit._core.geometry import Shape
from jinit._core.scheme import Action


@draw_type
class Deferred(Draw):
    """Makes a direct call refuse such an action. A plan replaces it beforehand."""

    own_traits = Traits("fci", is_random=False, reads_old=True)
    action: Action = static()
    shape: Shape = static()
