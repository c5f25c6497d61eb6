"""From rules to a draw for every leaf. Nothing is allocated here.

Each leaf goes through the same steps, once:

1. Match: the first rule that fits wins each part, and `per_param` chooses its action.
2. Resolve: each action becomes a draw, such as a normal with its std, or a copy.
3. Assemble: the draws of the parts become one draw for the leaf.

`execution` then runs those draws.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, TypeAlias, get_args

from jinit._apply.assembly import assemble
from jinit._apply.guesses import check_guesses
from jinit._apply.starts import meant_zeros
from jinit._apply.statistics import Statistics, follower_targets
from jinit._apply.weight_norm import follow_kernel
from jinit._checkpoints.ambiguities import needs_computation
from jinit._checkpoints.copier import Copier
from jinit._checkpoints.copying import CopyFrom, contains_copy
from jinit._checkpoints.targets import Target
from jinit._core.draws import Draw
from jinit._core.errors import bullets, check_choice, in_context
from jinit._core.scheme import Action, expected_moments, resolve
from jinit._frameworks.walk import PARAMETER
from jinit._model.tree import Tree
from jinit._params.param import Param, spec_of
from jinit._rules.actions import ActionLike, ResolvedScheme, keep, replace_actions
from jinit._rules.masking import with_masks_cut
from jinit._rules.matching import Claim, Matcher
from jinit._rules.planned import PlannedLeaf, PlannedPart, draw_of
from jinit._rules.rules import Rule, origin_of
from jinit._rules.saved import saved_restarts, with_saved_layouts
from jinit._rules.selectors import Required, as_selector
from jinit._schemes.basic import zeros
from jinit._schemes.foreign import as_scheme

Unmatched: TypeAlias = Literal["keep", "error"]


class _Planner:
    """Resolves the claims on a tree's leaves, and assembles the draws."""

    def __init__(
        self, matcher: Matcher, copier: Copier, zero_paths: Collection[str]
    ) -> None:
        self._matcher = matcher
        self._copier = copier
        self._zero_paths = zero_paths  # of what the model starts at zero on purpose
        self._draws: dict[object, Draw] = {}

    def plan_all(self, targets: Mapping[int, Target]) -> dict[int, PlannedLeaf]:
        """A plan for each parameter, and for each other target that has a rule."""
        plans = {}
        changed_kernels: dict[str, tuple[Sequence[Claim], PlannedLeaf]] = {}
        # Under weight norm a magnitude follows its kernel, so magnitudes come last.
        magnitudes = {
            n: spec_of(target.leaf).magnitude for n, target in targets.items()
        }
        for number in sorted(targets, key=lambda n: magnitudes[n] is not None):
            target, magnitude = targets[number], magnitudes[number]
            if magnitude and magnitude.kernel in changed_kernels:
                kernel = changed_kernels[magnitude.kernel]
                plans[number] = self._plan_magnitude(target, *kernel)
            elif target.is_parameter or any(claim.winner for claim in target.claims):
                plan = plans[number] = self._plan_leaf(target, target.claims)
                if plan.draw is not None and magnitude is None:
                    changed_kernels |= dict.fromkeys(plan.paths, (target.claims, plan))
        return {number: plans[number] for number in targets if number in plans}

    def _plan_magnitude(
        self, target: Target, kernel_claims: Sequence[Claim], kernel: PlannedLeaf
    ) -> PlannedLeaf:
        """The plan for a weight norm's magnitude, whose kernel changes."""
        is_by_recipe = all(claim.is_by_recipe for claim in kernel_claims)
        if is_by_recipe and target.leaf.path in self._zero_paths:
            return self._plan_leaf(target, target.claims)
        claims, weight_norm = follow_kernel(target, kernel_claims, kernel)
        plan = self._plan_leaf(target, claims)
        is_kept_or_copied = plan.draw is None or contains_copy(plan.draw)
        if is_kept_or_copied and not weight_norm.follows.any():
            return plan
        return dataclasses.replace(plan, weight_norm=weight_norm)

    def _plan_leaf(self, target: Target, claims: Sequence[Claim]) -> PlannedLeaf:
        """Resolves a claim for each part of the target, and joins their draws."""
        parts = tuple(self._plan_part(claim, target) for claim in claims)
        draw = None
        if any(part.changes for part in parts):
            # Copies are laid over the rest, so that each is read right where it lands.
            draws = [draw_of(part) for part in parts]
            drawn = assemble(target.leaf, self._copier.without_copies(draws))
            draw = self._copier.with_copies(drawn, draws, target)
        is_statistic = not target.is_parameter
        return PlannedLeaf(target.leaf, target.paths, parts, draw, is_statistic)

    def _plan_part(self, claim: Claim, target: Target) -> PlannedPart:
        """Resolves one claim to its draw, and notes the tensors that it copies."""
        try:
            draw = self._resolve(claim.action, claim, target)
        except (TypeError, ValueError) as error:
            raise in_context(error, str(claim)) from error
        if self._fills_meant_zeros(claim, draw):
            reason = "the model starts it at zero"
            claim = dataclasses.replace(claim, action=zeros, reason=reason)
            draw = self._resolve(zeros, claim, target)
        part = PlannedPart(claim.part, claim.rule, claim.action, draw, claim.reason)
        if contains_copy(draw):
            return dataclasses.replace(part, source=self._copier.tensor_names(claim))
        return part

    def _fills_meant_zeros(self, claim: Claim, draw: Draw) -> bool:
        """Whether a recipe would overwrite zeros that the model means, unasked."""
        if claim.rule is None or claim.part.path not in self._zero_paths:
            return False
        if not claim.is_by_recipe or isinstance(claim.rule.selector, Required):
            return False
        return claim.action != keep and expected_moments(draw) != (0, 0)

    def _resolve(self, action: ActionLike, claim: Claim, target: Target) -> Draw:
        """What `action` draws for the claimed part."""
        if isinstance(action, CopyFrom):
            return self._resolve_copy(action, claim, target)

        def copy_as_scheme(copy: CopyFrom) -> ResolvedScheme:
            """A copy inside a combinator such as `blend`, which takes schemes."""
            draw = self._resolve_copy(copy, claim, target)
            return ResolvedScheme(draw, repr(copy), claim.part.shape)

        action = replace_actions(action, CopyFrom, copy_as_scheme)
        scheme = as_scheme(with_masks_cut(action, claim.part))
        request = (scheme, self._matcher.weight_of(claim), claim.part.dtype)
        try:
            hash(request)
        except TypeError:  # the scheme has a traced number
            return resolve(*request)
        # Equal layers share one draw, by which a stack knows that none differs.
        if request not in self._draws:
            self._draws[request] = resolve(*request)
        return self._draws[request]

    def _resolve_copy(self, copy: CopyFrom, claim: Claim, target: Target) -> Draw:
        """The copy of the claimed part, with `grow` for what the source lacks."""
        growth = None
        if isinstance(copy.grow, Action) and self._copier.lacks(copy, claim, target):
            assert claim.winner is not None
            grow = self._matcher.choose(copy.grow, claim.part, claim.winner)
            growth = self._resolve(grow, claim, target)
        return self._copier.copy_part(copy, claim, target, growth)


def _check_all_matched(plans: Sequence[PlannedLeaf]) -> None:
    """Raises if any part of these leaves has no rule."""
    missed = []
    for plan in plans:
        if any(part.rule is None for part in plan.parts):
            missed.append(plan.param.path)
    if missed:
        raise ValueError(
            "No rule matches these parameters, and unmatched='error'. Add rules for "
            "them, with jinit.keep for those that should stay:" + bullets(missed, 30)
        )


def plan_leaves(
    tree: Tree,
    layers: Mapping[str, Param],
    rules: Sequence[Rule],
    unmatched: Unmatched,
    statistics: Statistics | None = "keep",
) -> dict[int, PlannedLeaf]:
    """What happens to each parameter and each changed statistic, by leaf number."""
    check_choice("unmatched", unmatched, get_args(Unmatched))
    if statistics is not None:
        check_choice("statistics", statistics, get_args(Statistics))

    layers = with_saved_layouts(layers, rules)
    state_paths = [leaf.path for leaf in tree.leaves if leaf.purpose != PARAMETER]
    matcher = Matcher(rules, layers, state_paths)
    parameters = {}
    for number, leaf in tree.numbered_parameters:
        by_path = [layers[path] for path in leaf.paths]
        parameters[number] = Target(by_path, matcher.claims(leaf.paths))
    targets = parameters | follower_targets(
        tree, parameters.values(), matcher, statistics, saved_restarts(rules)
    )

    copier = Copier(list(targets.values()))
    zero_paths = meant_zeros(tree, layers) if any(map(origin_of, rules)) else set()
    plans = _Planner(matcher, copier, zero_paths).plan_all(targets)

    matcher.check_all_used()
    copier.check()
    if unmatched == "error":
        _check_all_matched([plans[number] for number in parameters])
    check_guesses(tree, layers, rules, parameters, matcher, zero_paths)
    return {
        number: plan
        for number, plan in plans.items()
        if number in parameters or plan.draw is not None
    }


def plan_plain_copy(
    tree: Tree, layers: Mapping[str, Param], rules: Sequence[Rule], unmatched: Unmatched
) -> dict[int, PlannedLeaf] | None:
    """The plan, if one source fills a model of stock layers as it is. Else None.

    Their classes say all that such a copy needs, which saves tracing the forward pass.
    """
    if len(rules) != 1 or rules[0].selector != as_selector("**"):
        return None
    action = rules[0].action
    if not isinstance(action, CopyFrom) or action.grow or action.resize:
        return None
    if any(spec_of(leaf).inferred for leaf in layers.values()):
        return None
    if needs_computation(action.source, layers.values()):
        return None
    try:
        return plan_leaves(tree, layers, rules, unmatched)
    except ValueError:  # the computation may place more, and improves the message
        return None
