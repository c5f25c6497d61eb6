"""A guess never decides a value.

Where only names and shapes say what a leaf is, they may allow several readings. The
winning rule is then resolved under each of them. If its values come out alike, the
guess doesn't matter, as for `normal(0.02)`. If not, the call is refused.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jinit._apply.assembly import structure_of
from jinit._apply.starts import mean_of
from jinit._checkpoints.copying import CopyFrom
from jinit._checkpoints.targets import Target
from jinit._core.draws import Draw
from jinit._core.errors import bullets
from jinit._core.scheme import resolve
from jinit._jax.tracers import is_traced
from jinit._model.tree import Tree
from jinit._params import aliases
from jinit._params.alternatives import Alternative, KernelAlternatives
from jinit._params.param import Param, spec_of, with_spec
from jinit._params.paths import join, parent_of
from jinit._rules.actions import actions_in, keep, nested_actions
from jinit._rules.advice import HOW_TO_READ
from jinit._rules.masking import Masked, with_masks_cut
from jinit._rules.matching import Claim, Matcher
from jinit._rules.rules import Rule, whole_recipe_in
from jinit._schemes.arranged import Arranged
from jinit._schemes.foreign import Foreign, as_scheme, names_axes
from jinit._schemes.orthogonal import Orthogonal
from jinit._schemes.structured import Diagonal

_MOST_NAMED = 10


def check_guesses(
    tree: Tree,
    layers: Mapping[str, Param],
    rules: Sequence[Rule],
    targets: Mapping[int, Target],
    matcher: Matcher,
    zero_paths: Collection[str],
) -> None:
    """Raises if a guess would decide the values of any of these parameters.

    `zero_paths` are the leaves that the model starts at zero on purpose.
    """
    guessed = {n: target for n, target in targets.items() if target.leaf.guessed}
    if not guessed:
        return
    recipe, kernels = whole_recipe_in(rules), KernelAlternatives(layers)
    complaints = []
    for number, target in guessed.items():
        leaf = target.leaf
        if recipe and _is_unplaced(target):
            doubt = f"may or may not be a weight for recipes.{recipe} to draw"
            complaints.append(f"{leaf.path} {leaf.shape} {doubt}")
            continue
        alternatives = list(kernels.of(leaf))
        is_drawn_by_recipe = any(claim.is_by_recipe for claim in target.claims)
        if is_drawn_by_recipe and _may_have_offset(tree, number, layers, zero_paths):
            with_offset = dataclasses.replace(spec_of(leaf), offset=1.0)
            alternatives.append(Alternative(with_offset, "used as 1 + scale"))
        for alternative in alternatives:
            if _changes_values(alternative, target, matcher):
                doubt = f"may be {alternative.description}"
                complaints.append(f"{leaf.path} {leaf.shape} {doubt}")
                break
    if complaints:
        advice = HOW_TO_READ
        if any(leaf.traced for leaf in layers.values()):
            advice = "The computation doesn't tell. Pass param.replace(...) in layers=."
        raise ValueError(
            "Names and shapes don't tell what these parameters are, and their values "
            f"depend on it:{bullets(complaints, _MOST_NAMED)}\n{advice} Or give them a "
            "rule of their own: a scheme with its axes, a constant, or jinit.keep."
        )


def _is_unplaced(target: Target) -> bool:
    """Whether it is a matrix of which nothing is known, and which no rule has won."""
    for claim in target.claims:
        part = claim.part
        is_unknown = part.role == part.layer == "other" and len(part.shape) >= 2
        if is_unknown and claim.rule is None:
            return True
    return False


def _may_have_offset(
    tree: Tree, number: int, layers: Mapping[str, Param], zero_paths: Collection[str]
) -> bool:
    """Whether this leaf is the scale of a norm that could use it as `1 + scale`."""
    leaf = layers[tree.leaves[number].path]
    if (leaf.layer, leaf.role) != ("norm", "scale") or leaf.norm == "batch":
        return False
    mean = mean_of(tree.leaves[number].value, leaf)
    if mean == 1:  # No model starts such a norm at a gain of 2.
        return False
    # In a tree with modules, only the user's own norms are guessed. In a bare tree, a
    # scale with a bias looks like a stock layer's, unless its values lie around 0.
    if tree.modules or leaf.norm == "rms" or not _has_bias(leaf, layers):
        return True
    if mean == 0:  # which may be a placeholder
        return leaf.path in zero_paths
    return mean is not None and mean < 0.5


def _has_bias(scale: Param, layers: Mapping[str, Param]) -> bool:
    """Whether the module of this scale has a bias too."""
    return any(join(parent_of(scale.path), name) in layers for name in aliases.OFFSET)


def _changes_values(alternative: Alternative, target: Target, matcher: Matcher) -> bool:
    """Whether the rules that won a leaf would draw other values under this reading."""
    other_leaf = with_spec(target.leaf, alternative.spec)
    other_matcher = matcher.supposing(other_leaf)
    # A reading with one more stack axis has more parts, which are all alike.
    for claim, other_part in zip(target.claims, other_leaf.parts, strict=False):
        action = claim.action
        if claim.winner is None or action == keep or actions_in(action, CopyFrom):
            continue
        if claim.reason:  # `auto` has its own, harmless answer, and the plan says so.
            continue
        has_users_axes = any(map(names_axes, nested_actions(action)))
        if alternative.moves_axes and has_users_axes and not claim.is_by_recipe:
            continue
        try:
            other_claim = other_matcher.claim(other_part, claim.winner)
            other_draw = _draw(other_claim, other_matcher)
        except ValueError:  # The action doesn't fit that reading, so it isn't meant.
            continue
        if not _are_alike(_draw(claim, matcher), other_draw):
            return True
    return False


def _draw(claim: Claim, matcher: Matcher) -> Draw:
    """What the claim's action draws for its part."""
    scheme = as_scheme(with_masks_cut(claim.action, claim.part))
    return resolve(scheme, matcher.weight_of(claim), claim.part.dtype)


def _are_alike(draw: Draw, other: Draw) -> bool:
    """Whether two draws give a leaf the same distribution."""
    # Of a traced number, only the fans that it came from can be compared.
    if is_traced(*jax.tree.leaves(draw)) and draw.fans() != other.fans():
        return False
    if _are_equal(draw, other):
        return True
    return _are_equal(_without_layout(draw), _without_layout(other))


def _are_equal(draw: Any, other: Any) -> bool:
    """Whether two draws are of one kind, and agree in the numbers that are known."""
    if structure_of(draw) != structure_of(other):
        return False
    for number, other_number in zip(*map(jax.tree.leaves, (draw, other)), strict=True):
        if not is_traced(number) and not np.array_equal(number, other_number):
            return False
    return True


def _without_layout(draw: Draw) -> Any:
    """The draw without the axis order of those parts that ignore it, for comparing."""

    def simplified(node: Any) -> Any:
        """One part of the draw, in a form that is equal for equivalent layouts."""
        if isinstance(node, Masked):  # The mask is for the whole leaf in any reading.
            return _without_layout(node.inner), _without_layout(node.rest)
        if not isinstance(node, Arranged):
            return node
        inner, is_matrix = node.inner, len(node.shape) == 2
        # These two fill a matrix alike from either side.
        if isinstance(inner, Orthogonal | Diagonal) and is_matrix:
            return dataclasses.replace(inner, shape=tuple(sorted(node.shape)))
        # A user's function is tried on two small shapes, to see if it counts fans.
        if isinstance(inner, Foreign) and inner.has_one_size_for((4, 6), (4, 2, 3)):
            return inner
        if isinstance(inner, Foreign) and is_matrix:
            is_square = len(set(node.shape)) == 1
            if is_square or inner.has_one_size_for((4, 6), (6, 4)):
                return Arranged(inner, tuple(sorted(node.shape)), ())
        return node

    return jax.tree.map(
        simplified, draw, is_leaf=lambda node: isinstance(node, Arranged | Masked)
    )
