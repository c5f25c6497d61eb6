"""`copy_from`: parameters taken from another tree, or from a checkpoint."""

import dataclasses
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

from jinit._checkpoints.adapting import Resize
from jinit._checkpoints.checkpoint import Checkpoint
from jinit._checkpoints.trees import TreeSource, tree_source
from jinit._core.draws import DETERMINISTIC, Draw, Slot, draw_type
from jinit._core.errors import check_choice
from jinit._core.scheme import Action, InitializerLike
from jinit._frameworks.conventions import running_statistic
from jinit._params.paths import path_of
from jinit._rules.matching import Claim
from jinit._schemes.foreign import as_scheme


@draw_type
class Copy(Draw):
    """`values`, except where `mask` is False: there, what `rest` draws.

    Both are `Lazy` in a plan, and arrays by the time of sampling.
    """

    own_traits = DETERMINISTIC
    values: Any
    mask: Any = None
    rest: Draw | None = None

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        if self.rest is None:
            return slot.finish(self.values)
        return jnp.where(
            self.mask, slot.finish(self.values), self.rest.sample(key, slot)
        )


def contains_copy(draw: Draw) -> bool:
    """Whether any of a draw's values come from a source."""
    return isinstance(draw, Copy) or any(map(contains_copy, draw.children()))


def _root_of(at: str) -> str:
    return f"{path_of([at])}/".removeprefix("params/").rstrip("/")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CopyFrom(Action):
    source: TreeSource | Checkpoint
    at: str
    grow: Action | Literal["mean"] | None
    resize: Resize | None = None

    def root(self, claim: Claim) -> str:
        """The part of our paths that the source's names leave out."""
        module = claim.winner.root if claim.winner else ""
        # A tree's paths have `at` in them already.
        if isinstance(self.source, TreeSource):
            return module
        return module + _root_of(self.at)

    def brings(self, claim: Claim, path: str) -> bool:
        """Whether a leaf that is no parameter comes along with the claimed one."""
        if isinstance(self.source, TreeSource):
            return bool(self.source.paths_for([path], self.root(claim), False))
        statistic = running_statistic(path)
        return not (statistic and self.source.ignores(f"{statistic[0]}.running_mean"))

    def __repr__(self) -> str:
        given = {"at": self.at, "grow": self.grow, "resize": self.resize}
        shown = [f", {name}={value!r}" for name, value in given.items() if value]
        return f"copy_from(...{''.join(shown)})"


def copy_from(
    source: object,
    *,
    at: str = "",
    grow: InitializerLike | None = None,
    resize: Resize | None = None,
) -> Action:
    """Takes parameters, and their layers' batch statistics, from another model.

    A missing path or a wrong shape is an error that lists every mismatch.

    Args:
        source: A `checkpoint`, or any tree of arrays, such as a model or what Orbax
            restores.
        at: The path in the target tree at which the source's root sits.
        grow: An initializer for what a smaller source lacks, or "mean" for the mean of
            the old rows, as suits new tokens. A window grows around its centre.
        resize: "slice" takes the first layers and the leading entries of a larger
            source. "channels" adapts a convolution to other inputs, "inflate" gives its
            window a leading axis, and "grid" interpolates a square position table.

    Returns:
        An action for a rule, or for `blend`, `scaled` or `with_rows`.

    Examples:
        >>> copy = jinit.copy_from({"w": jnp.ones(2)}, at="encoder", grow=jinit.zeros)
        >>> jinit.reinit(key, {"encoder": {"w": jnp.full(3, 7.0)}}, {"**": copy})
        {'encoder': {'w': Array([1., 1., 0.], dtype=float32)}}
    """
    if not isinstance(at, str) or any(sign in at for sign in "*{"):
        raise TypeError(f"at={at!r} must be a plain path, such as 'encoder'.")
    if resize is not None:
        check_choice("resize", resize, get_args(Resize))
    if not isinstance(source, Checkpoint):
        source = tree_source(
            source, _root_of(at), adapts=bool(resize) or grow is not None
        )
    if isinstance(grow, str) and grow == "mean":
        return CopyFrom(source, at, "mean", resize)
    if grow is None or isinstance(grow, Action):
        return CopyFrom(source, at, grow, resize)
    return CopyFrom(source, at, as_scheme(grow), resize)
