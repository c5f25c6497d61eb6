"""`copy_from`: parameters taken from another tree, or from a checkpoint."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

from jinit._checkpoints.checkpoint import Checkpoint, RenameLike
from jinit._checkpoints.names import idle_renames
from jinit._checkpoints.resizing import Resize
from jinit._checkpoints.trees import tree_as_checkpoint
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
        values = slot.finish(self.values)
        if self.rest is None:
            return values
        return jnp.where(self.mask, values, self.rest.sample(key, slot))


def contains_copy(draw: Draw) -> bool:
    """Whether any of a draw's values come from a source."""
    return isinstance(draw, Copy) or any(map(contains_copy, draw.children()))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CopyFrom(Action):
    """What `copy_from` returns."""

    source: Checkpoint
    at: str
    grow: Action | Literal["mean"] | None
    resize: Resize | None = None
    head_size: int | None = None

    def root(self, claim: Claim) -> str:
        """The path in our model at which the source's root sits, for this claim."""
        module = claim.winner.root if claim.winner else ""
        return module + f"{path_of([self.at])}/".removeprefix("params/").rstrip("/")

    def brings(self, claim: Claim, path: str) -> bool:
        """Whether to copy the statistic or buffer at `path`: `ignore` may name it."""
        names = [path.removeprefix(self.root(claim)).lstrip("/")]
        statistic = running_statistic(names[0])
        if statistic:
            norm, kind = statistic
            names += [f"{norm}.{kind}".lstrip("."), f"{norm}.running_mean".lstrip(".")]
        return not any(map(self.source.ignores, names))

    def __repr__(self) -> str:
        given = {"at": self.at, "grow": self.grow, "resize": self.resize}
        shown = [f", {name}={value!r}" for name, value in given.items() if value]
        return f"copy_from(...{''.join(shown)})"


def copy_from(
    source: object,
    *,
    at: str = "",
    rename: RenameLike | None = None,
    ignore: str | Iterable[str] = (),
    grow: InitializerLike | None = None,
    resize: Resize | None = None,
    head_size: int | None = None,
) -> Action:
    """Takes parameters from another model, with their statistics and buffers.

    The copy computes what its source did, or it raises. One error lists the leaves that
    have no source, the tensors that have no place, and those that don't fit.

    Args:
        source: A `checkpoint`, or any tree of arrays, such as a model or what Orbax
            restores.
        at: The path in the target tree at which the source's root sits.
        rename: Maps runs of the source's segments to ours, as for `checkpoint`.
        ignore: Globs for what to leave out of the source, such as "head/**".
        grow: An initializer for what a smaller source lacks, or "mean" for the mean of
            the old rows, as suits new tokens. A window grows around its centre.
        resize: "slice" takes the first layers and the leading entries of a larger
            source. "channels" adapts a convolution to other inputs, "inflate" gives its
            window a leading axis, and "grid" interpolates a square position table.
        head_size: The size of the source's attention heads. Growing or slicing an
            attention needs it if the source's shapes don't show it.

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
    if head_size is not None and (not isinstance(head_size, int) or head_size < 1):
        raise ValueError(f"head_size={head_size!r} must be a positive integer.")
    if not isinstance(source, Checkpoint):
        source = tree_as_checkpoint(source)

    narrowed = source.with_options(rename, ignore)
    new_renames = narrowed.renames.keys() - source.renames.keys()
    idle = idle_renames(new_renames, source.plain_tensors)
    if idle:
        raise ValueError(
            f"rename= has {sorted(idle)}, but no name in the source has these whole "
            f"segments. Its names are like {next(iter(source.tensors), '')!r}."
        )
    if isinstance(grow, str) and grow == "mean":
        return CopyFrom(narrowed, at, "mean", resize, head_size)
    if grow is not None and not isinstance(grow, Action):
        grow = as_scheme(grow)
    return CopyFrom(narrowed, at, grow, resize, head_size)
