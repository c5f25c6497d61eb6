"""From rules to a draw for every leaf. Nothing is allocated here."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

from jinit._apply.assembly import assemble
from jinit._apply.statistics import Statistics, statistics_claims
from jinit._apply.weight_norm import plan_magnitude
from jinit._checkpoints.copier import Copier
from jinit._checkpoints.copying import CopyFrom
from jinit._checkpoints.doubts import needs_computation
from jinit._checkpoints.targets import Target
from jinit._core.draws import Draw
from jinit._core.errors import bullets, check_choice, in_context
from jinit._core.scheme import Scheme, resolve
from jinit._frameworks.walk import PARAMETER, STATISTIC
from jinit._model.tree import Tree
from jinit._params.param import Param, spec_of
from jinit._rules.actions import ModelView, PerParam
from jinit._rules.for_recipes import warn_of_unplaced
from jinit._rules.matching import Claim, Matcher
from jinit._rules.planned import PlannedLeaf, PlannedPart
from jinit._rules.rules import Rule
from jinit._rules.selectors import as_selector
from jinit._schemes.deferred import Deferred, settled
from jinit._schemes.foreign import as_scheme

Unmatched: TypeAlias = Literal["keep", "error"]


class _Planner:
    def __init__(self, targets: Sequence[Target]) -> None:
        self.copier = Copier(targets)
        self._resolved: dict[object, Draw] = {}

    def leaf(self, target: Target, claims: Sequence[Claim]) -> PlannedLeaf:
        leaf, draws = target.leaf, []
        for claim in claims:
            try:
                draws.append(self._draw(claim, target))
            except (TypeError, ValueError) as error:
                raise in_context(error, str(claim)) from error
        parts = tuple(
            PlannedPart(
                claim.part,
                claim.rule,
                claim.action,
                draw,
                claim.reason,
                self.copier.source(claim),
            )
            for claim, draw in zip(claims, draws, strict=True)
        )
        join = functools.partial(assemble, leaf)
        changes = any(part.changes for part in parts)
        whole = self.copier.whole(target, draws, join) if changes else None
        return PlannedLeaf(leaf, target.paths, parts, whole, not target.is_parameter)

    def leaves(self, targets: Mapping[int, Target]) -> dict[int, PlannedLeaf]:
        planned: dict[int, PlannedLeaf] = {}
        by_path: dict[str, PlannedLeaf] = {}
        # A weight norm's magnitude comes after its kernel, which it may follow.
        for n in sorted(
            targets, key=lambda n: bool(spec_of(targets[n].leaf).magnitude)
        ):
            target = targets[n]
            plan = functools.partial(self.leaf, target)
            magnitude = spec_of(target.leaf).magnitude
            if magnitude and (kernel := by_path.get(magnitude.kernel)):
                planned[n] = plan_magnitude(target.leaf, target.claims, kernel, plan)
            else:
                planned[n] = plan(target.claims)
            by_path |= dict.fromkeys(target.paths, planned[n])
        kept = (
            n for n, each in targets.items() if each.is_parameter or planned[n].draw
        )
        return {n: planned[n] for n in kept}

    def _draw(self, claim: Claim, target: Target) -> Draw:
        part = claim.part

        def settle(inner: Deferred) -> Draw:
            if inner.shape != part.shape:
                raise ValueError(
                    f"{inner.action!r} fills a whole part, not one block or row of it."
                )
            action = inner.action
            if isinstance(action, PerParam) and claim.winner:
                scope = ModelView(claim.winner.rule.selector, [], {})
                return draw_of(action.choose(claim.winner.view(part), scope))
            return draw_of(action)

        def draw_of(action: object) -> Draw:
            if isinstance(action, CopyFrom):
                return settled(self.copier.part(action, claim, target), settle)
            return settled(self._resolve(as_scheme(action), part), settle)

        return draw_of(claim.action)

    def _resolve(self, scheme: Scheme, part: Param) -> Draw:
        """Equal layers share one draw, by which a stack knows that none differs."""
        request = (scheme, spec_of(part).weight, part.dtype)
        try:
            hash(request)
        except TypeError:  # the scheme has a traced number
            return resolve(*request)
        if request not in self._resolved:
            self._resolved[request] = resolve(*request)
        return self._resolved[request]


def plan_leaves(
    tree: Tree,
    layers: Mapping[str, Param],
    rules: Sequence[Rule],
    unmatched: Unmatched,
    statistics: Statistics = "keep",
) -> dict[int, PlannedLeaf]:
    """What happens to each parameter and each changed statistic, by leaf number."""
    check_choice("unmatched", unmatched, ("keep", "error"))
    leaves = dict(enumerate(tree.leaves))
    state = [leaf.path for leaf in tree.leaves if leaf.purpose != PARAMETER]
    matcher = Matcher(rules, layers, state)
    claims = {
        number: matcher.claims(leaf.paths)
        for number, leaf in leaves.items()
        if leaf.purpose == PARAMETER
    }
    targets = {
        n: Target([layers[path] for path in leaves[n].paths], own)
        for n, own in claims.items()
    }
    running = {n: leaf for n, leaf in leaves.items() if leaf.purpose == STATISTIC}
    quantized = {n: leaf for n, leaf in leaves.items() if leaf.is_quantized}
    by_path = {path: own for n, own in claims.items() for path in leaves[n].paths}
    for number, param, own in (
        *statistics_claims(running, by_path, matcher, statistics),
        *statistics_claims(quantized, by_path, matcher, "keep"),
    ):
        views = [dataclasses.replace(param, path=path) for path in leaves[number].paths]
        targets[number] = Target(views, own, is_parameter=False)
    planner = _Planner(list(targets.values()))
    planned = planner.leaves(targets)

    matcher.check_all_used()
    planner.copier.check()
    missed = [
        leaves[n].path for n in claims if not all(p.rule for p in planned[n].parts)
    ]
    if missed and unmatched == "error":
        raise ValueError(
            "No rule matches these parameters, and unmatched='error'. Add rules for "
            "them, with jinit.keep for those that should stay:" + bullets(missed, 30)
        )
    warn_of_unplaced(rules, (planned[number] for number in claims))
    return planned


def plan_plain_copy(
    tree: Tree, layers: Mapping[str, Param], rules: Sequence[Rule], unmatched: Unmatched
) -> dict[int, PlannedLeaf] | None:
    """The plan, if one source fills a model of stock layers as it is.

    Their classes say all that such a copy needs, which saves tracing the forward pass.
    """
    if len(rules) != 1 or rules[0].selector != as_selector("**"):
        return None
    action = rules[0].action
    if not isinstance(action, CopyFrom) or action.grow or action.resize:
        return None
    if any(spec_of(each).inferred for each in layers.values()):
        return None
    if needs_computation(action.source, layers.values()):
        return None
    try:
        return plan_leaves(tree, layers, rules, unmatched)
    except ValueError:  # the computation may place more, and improves the message
        return None
