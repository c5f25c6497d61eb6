"""What a plan chose, as rules that hold no recipe and need no reading of the model.

Leaves with the same layout and the same schemes share a rule. Each rule is tried
before it is saved: it must resolve to the very draws that the plan holds.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jinit._apply.assembly import structure_of
from jinit._apply.plan import Plan, planned_leaves
from jinit._checkpoints.copying import contains_copy
from jinit._config.schemes import to_config
from jinit._core.draws import Draw
from jinit._core.errors import in_context
from jinit._core.geometry import Geometry
from jinit._core.scheme import Scheme, arguments_of, resolve
from jinit._params.param import spec_of, with_spec
from jinit._params.spec import cuts_of
from jinit._rules.actions import ActionLike, ResolvedScheme, keep
from jinit._rules.masking import mask_of, with_masks_cut
from jinit._rules.matching import Matcher
from jinit._rules.planned import PlannedLeaf, PlannedPart, draw_of
from jinit._rules.rules import Rule
from jinit._rules.saved import LeafLayout, SavedPaths, by_part, kernel_norm
from jinit._schemes.foreign import as_scheme, checked


def _scheme_of(part: PlannedPart) -> Scheme:
    """The scheme to save for a part. It raises if a file can't hold that."""
    if contains_copy(draw_of(part)):
        raise TypeError(
            "It is copied from a checkpoint, which a file of rules can't hold. Save a "
            "plan without copy_from, and put that rule first after load_rules."
        )
    is_magnitude = spec_of(part.param).magnitude is not None
    if is_magnitude and (part.rule is None or isinstance(part.action, ResolvedScheme)):
        return kernel_norm
    scheme = as_scheme(part.action)
    to_config(checked(part.action))  # raises for a plain function
    return scheme


def _in_tree(weight: Geometry) -> Geometry:
    """Sets `in_tree` on a weight and its kernel, as reading a saved plan does."""
    if weight.kernel is not None:
        weight = dataclasses.replace(weight, kernel=_in_tree(weight.kernel))
    return dataclasses.replace(weight, in_tree=True)


def _layout_of(leaf: PlannedLeaf) -> LeafLayout:
    """The axes, gates and projections by which the leaf's schemes were drawn."""
    spec = spec_of(leaf.param)
    weight = spec.weight
    if len(leaf.paths) > 1 and not cuts_of(spec):
        # Each path of a tie has its own axes. Those of the path that won count.
        winner = max(leaf.parts, key=lambda part: part.changes)
        weight = dataclasses.replace(
            spec_of(winner.param).weight, stack_axes=weight.stack_axes
        )
    return LeafLayout(
        leaf.param.shape,
        _in_tree(weight),
        spec.gates,
        spec.rows,
        spec.fused,
        spec.magnitude,
    )


def _are_equal(one: Draw, other: Draw) -> bool:
    """Whether two draws are of one kind, and have the same numbers."""
    if structure_of(one) != structure_of(other):
        return False
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def _draws_as_planned(
    action: ActionLike, layout: LeafLayout, leaf: PlannedLeaf
) -> bool:
    """Whether a rule with this action and layout gives each part its planned draw."""
    param = with_spec(leaf.param, layout.imposed_on(spec_of(leaf.param)))
    rule = Rule(SavedPaths(frozenset(leaf.paths), layout), action)
    matcher = Matcher([rule], {param.path: param}, [])
    for claim, part in zip(matcher.claims([param.path]), leaf.parts, strict=True):
        if claim.action == kernel_norm:
            continue
        scheme = as_scheme(with_masks_cut(claim.action, claim.part))
        weight = matcher.weight_of(claim)
        try:
            draw = resolve(scheme, weight, param.dtype)
        except ValueError:  # as from blocks that were meant for one gate
            return False
        if not _are_equal(draw, draw_of(part)):
            return False
    return True


def _action_for(
    schemes: Sequence[Scheme], layout: LeafLayout, leaf: PlannedLeaf
) -> ActionLike:
    """One scheme for the whole leaf if that will do, and else one for each part."""
    if len(set(schemes)) == 1 and _draws_as_planned(schemes[0], layout, leaf):
        return schemes[0]
    if _draws_as_planned(by_part(schemes), layout, leaf):
        return by_part(schemes)
    raise ValueError(
        "Its parts have rules that count rows or axes in different ways. Give it one "
        "rule, or one for each gate or projection, all under the same path."
    )


def _restart_among(schemes: Sequence[Scheme]) -> ActionLike:
    """The scheme that a statistic restarts at, without its norm's mask."""
    restart = next(scheme for scheme in schemes if scheme != keep)
    if mask_of(restart) is None:
        return restart
    return as_scheme(arguments_of(restart)["action"])


def _choice_for(leaf: PlannedLeaf) -> tuple[LeafLayout | None, ActionLike]:
    """The layout and the action to save for a leaf. Some actions need no layout."""
    schemes = [_scheme_of(part) for part in leaf.parts]
    if leaf.is_statistic:
        return None, _restart_among(schemes)
    if set(schemes) == {keep}:
        return None, keep
    layout = _layout_of(leaf)
    return layout, _action_for(schemes, layout, leaf)


def rules_of_plan(plan: Plan) -> list[Rule]:
    """Rules that do just what `plan` does, and hold every other parameter still."""
    paths_by_choice: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    # Parameters come first, since a statistic may have the path of one.
    for leaf in sorted(planned_leaves(plan), key=lambda leaf: leaf.is_statistic):
        try:
            layout, action = _choice_for(leaf)
        except (TypeError, ValueError) as error:
            context = f"The plan for {leaf.param.path!r} can't be saved"
            raise in_context(error, context) from None
        paths_by_choice[layout, leaf.is_statistic, action].extend(leaf.paths)

    rules = []
    for (layout, are_statistics, action), paths in paths_by_choice.items():
        selector = SavedPaths(frozenset(paths), layout, are_statistics)
        rules.append(Rule(selector, action, optional=True))
    return rules
