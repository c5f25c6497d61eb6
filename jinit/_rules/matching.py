"""Which rule wins each part, and the errors for rules that win nothing.

A *part* is what a rule sees of a leaf: all of it, one layer of a stack, or one gate.
Rules are tried in three tiers: the user's, those of the modules around the part from
the innermost out, and the fallbacks. The first that matches wins. The result is a
`Claim`: the part, the winner, and the winner's action with `per_param` decided.
"""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jinit._core.errors import bullets, in_context
from jinit._core.geometry import Geometry, Section
from jinit._params.param import Param, context_of, owners_of, spec_of
from jinit._params.paths import ancestors
from jinit._params.spec import ModuleRules
from jinit._rules.actions import (
    ActionLike,
    Explained,
    ModelView,
    PerParam,
    actions_in,
    as_effective,
    choose_action,
    keep,
)
from jinit._rules.advice import HOW_TO_READ, NeedsComputation, advice
from jinit._rules.rules import Rule, as_rules, origin_of, whole_recipe_in
from jinit._rules.selectors import Required, Selector, UserFunctionError, places_in

_ORDINARY, _MODULE, _FALLBACK = range(3)
_MOST_COMPLAINTS = 20


@dataclasses.dataclass(eq=False)
class RankedRule:
    """A rule, with its rank in the order of trying, and where it came from."""

    rule: Rule
    rank: tuple[int, ...]  # the tier, then the place in it. Lower wins
    label: str  # what errors call it, such as "rules[2]"
    owner: ModuleRules | None = None  # the module that gave it
    has_won: bool = False

    @property
    def tier(self) -> int:
        return self.rank[0]

    @property
    def root(self) -> str:
        """For a module's rule, the module's path, which its own paths leave out."""
        return f"{self.owner.path}/" if self.owner and self.owner.path else ""

    def relative(self, part: Param) -> Param:
        """The part with its path as this rule sees it: without the `root`."""
        if not self.root:
            return part
        return dataclasses.replace(part, path=part.path.removeprefix(self.root))

    def matches(self, part: Param) -> bool:
        """Whether the rule selects the part. An error gets the rule's name."""
        try:
            return bool(self.rule.selector(self.relative(part)))
        except UserFunctionError as error:
            raise UserFunctionError(f"{self}: {error}") from error.__cause__

    def __str__(self) -> str:
        return f"{self.label} {self.rule!r}"


@dataclasses.dataclass(frozen=True, eq=False)
class Claim:
    """A part, the rule that won it, and what that rule does there."""

    part: Param
    winner: RankedRule | None = None
    action: ActionLike = keep
    reason: str = ""  # why a recipe chose that action

    @property
    def rule(self) -> Rule | None:
        return self.winner.rule if self.winner else None

    @property
    def is_by_recipe(self) -> bool:
        return self.rule is not None and origin_of(self.rule) is not None

    def __str__(self) -> str:
        return f"{self.part.path!r}, under {self.winner}"


def _rank_module_rules(owner: ModuleRules) -> list[RankedRule]:
    """A module's own rules in their order. A deeper module's rank before them."""
    label, depth = f"{owner.class_name}.init_rules()", 0
    if owner.path:
        label, depth = f"{label} at {owner.path!r}", owner.path.count("/") + 1
    try:
        rules = as_rules(owner.rules)
    except (TypeError, ValueError) as error:
        raise in_context(error, label) from None
    ranked_rules = [
        RankedRule(rule, (_MODULE, -depth, rule.fallback, number), label, owner)
        for number, rule in enumerate(rules)
    ]
    return sorted(ranked_rules, key=lambda ranked: ranked.rank)


class Matcher:
    """Matches the rules of one call, and those of the model's modules, to its parts."""

    def __init__(
        self,
        rules: Sequence[Rule],
        leaves: Mapping[str, Param],
        state_paths: Sequence[str],
    ) -> None:
        self._leaves = leaves
        self._parts = {path: leaf.parts for path, leaf in leaves.items()}
        self._state_paths = state_paths  # of the arrays that are no parameters
        self._views: dict[RankedRule, ModelView] = {}

        self._tiers: dict[int, list[RankedRule]] = {_ORDINARY: [], _FALLBACK: []}
        for number, rule in enumerate(rules):
            tier = _FALLBACK if rule.fallback else _ORDINARY
            ranked = RankedRule(rule, (tier, number), f"rules[{number}]")
            self._tiers[tier].append(ranked)
        owners = dict.fromkeys(itertools.chain(*map(owners_of, leaves.values())))
        self._module_rules = {owner: _rank_module_rules(owner) for owner in owners}

        if leaves and not any(map(context_of, leaves.values())):
            self._check_needs_no_computation()

    def supposing(self, leaf: Param) -> "Matcher":
        """A copy of this matcher, in which `leaf` replaces the leaf at its path."""
        other = copy.copy(self)
        other._leaves = {**self._leaves, leaf.path: leaf}
        other._parts = {**self._parts, leaf.path: leaf.parts}
        other._views = {}
        return other

    def _in_order(self, owners: Iterable[ModuleRules]) -> Iterator[RankedRule]:
        """The given rules and those of these modules, in the order of trying them."""
        yield from self._tiers[_ORDINARY]
        for owner in owners:
            yield from self._module_rules[owner]
        yield from self._tiers[_FALLBACK]

    def owners_above(self, path: str) -> tuple[ModuleRules, ...]:
        """The modules around `path` that have rules, the innermost first."""
        by_path = {owner.path: owner for owner in self._module_rules}
        return tuple(by_path[above] for above in ancestors(path) if above in by_path)

    def whole_recipe(self) -> RankedRule | None:
        """A rule of the first recipe that is for all of the model, if there is one."""
        for ranked in self._tiers[_FALLBACK]:
            if whole_recipe_in([ranked.rule]):
                return ranked
        return None

    def winner(self, part: Param) -> RankedRule | None:
        """The first rule that matches."""
        for ranked in self._in_order(owners_of(part)):
            if ranked.matches(part):
                return ranked
        return None

    def claims(self, paths: Sequence[str]) -> list[Claim]:
        """A claim for each part of one leaf. It has several `paths` if it is a tie."""
        first = self._parts[paths[0]]
        parts_by_path: list[Sequence[Param]] = [first]
        for path in paths[1:]:
            others = self._parts[path]
            # A tie's paths can be compared part by part only if they cut it alike.
            if [part.shape for part in others] != [part.shape for part in first]:
                others = tuple(dataclasses.replace(part, path=path) for part in first)
            parts_by_path.append(others)
        return list(map(self._claim_tied, zip(*parts_by_path, strict=True)))

    def _claim_tied(self, aliases: Sequence[Param]) -> Claim:
        """The claim on one part. `aliases` is that part under each of its paths."""
        winners = []
        for part in aliases:
            ranked = self.winner(part)
            if ranked is not None:
                winners.append((ranked, part))
        if not winners:
            return Claim(aliases[0])
        best, best_part = min(winners, key=lambda pair: pair[0].rank)
        for ranked, part in winners:
            ranked.has_won = True
            is_rival = ranked.tier == _ORDINARY and ranked is not best
            if is_rival and ranked.rule.action != best.rule.action:
                raise ValueError(
                    f"{best_part.path!r} and {part.path!r} are one tied parameter, but "
                    f"{best} and {ranked} disagree on it. Put a rule for both paths "
                    f"first: '{{{best_part.path},{part.path}}}'."
                )
        return self.claim(best_part, best)

    def claim(self, part: Param, winner: RankedRule) -> Claim:
        """Chooses what the winning rule does to this part."""
        action, reason = self.choose(winner.rule.action, part, winner), ""
        if isinstance(action, Explained):
            reason = action.reason
            action = self.choose(action.action, part, winner)
        if origin_of(winner.rule):
            action = as_effective(part, action)
        return Claim(part, winner, action, reason)

    def choose(self, action: ActionLike, part: Param, winner: RankedRule) -> ActionLike:
        """`action`, with each `per_param` in it decided for this part."""
        if not actions_in(action, PerParam):
            return action
        context = Claim(part, winner)
        try:
            return choose_action(action, winner.relative(part), self._view(winner))
        except UserFunctionError as error:
            raise UserFunctionError(f"{context}: {error}") from error.__cause__
        except (TypeError, ValueError) as error:  # a recipe refuses this part
            raise in_context(error, str(context)) from error

    def weight_of(self, claim: Claim) -> Geometry:
        """The part's geometry, which notes if the rule singles out its sections.

        A section is one gate or projection. A rule for a whole fused leaf counts blocks
        and rows across the leaf. A rule for one section counts them within that.
        """
        weight = spec_of(claim.part).weight
        if not weight.sections:
            return weight
        sections = tuple(
            dataclasses.replace(cut, is_singled_out=self._singles_out(claim, cut))
            for cut in weight.sections
        )
        return dataclasses.replace(weight, sections=sections)

    def _singles_out(self, claim: Claim, section: Section) -> bool:
        """Whether the rule is for this section, and for no other on the same axis."""
        if claim.winner is None or actions_in(claim.winner.rule.action, PerParam):
            return True
        for part in self._parts.get(claim.part.path, ()):
            if part.index != claim.part.index:
                continue
            is_other = spec_of(part).weight.section_on(section.axis) != section
            if is_other and claim.winner.matches(part):
                return False
        return True

    def _within_reach(self, ranked: RankedRule) -> Iterator[Param]:
        """The parts that a rule is tried on: all, or those in its module."""
        for leaf_parts in self._parts.values():
            if ranked.owner is None or ranked.owner in owners_of(leaf_parts[0]):
                yield from leaf_parts

    def _view(self, ranked: RankedRule) -> ModelView:
        """The model as this rule sees it. A module's rule sees only that module."""
        if ranked not in self._views:
            leaves = {
                path.removeprefix(ranked.root): ranked.relative(leaf)
                for path, leaf in self._leaves.items()
                if path.startswith(ranked.root)
            }
            reach = map(ranked.relative, self._within_reach(ranked))
            self._views[ranked] = ModelView(reach, leaves)
        return self._views[ranked]

    def _check_needs_no_computation(self) -> None:
        """Raises for a rule that asks what only the forward pass can tell."""
        for ranked in self._in_order(self._module_rules):
            origin, selector = origin_of(ranked.rule), ranked.rule.selector
            # A recipe says for itself what it can't do without.
            if origin and isinstance(selector, NeedsComputation):
                raise ValueError(selector.complaint(origin.recipe.__name__))
            if not origin and places_in(selector):
                raise ValueError(
                    f"{ranked} asks for {places_in(selector)[0]!r}, which only the "
                    f"model's computation tells. {HOW_TO_READ}"
                )

    def check_all_used(self) -> None:
        """Raises if a rule has won nothing, and is not allowed to."""
        unused = list(filter(self._is_unused, self._in_order(self._module_rules)))
        # Advice searches every path, so only the complaints that are shown get worded.
        lines = [self._why_unused(ranked) for ranked in unused[:_MOST_COMPLAINTS]]
        if len(unused) == 1:
            raise ValueError(lines[0])
        if unused:
            lines += [""] * (len(unused) - len(lines))  # to be counted as "n more"
            raise ValueError(
                "Some rules win nothing:" + bullets(lines, _MOST_COMPLAINTS)
            )

    def _is_unused(self, ranked: RankedRule) -> bool:
        """Whether a rule has won nothing, and has no excuse.

        An optional rule has one. So has a module's rule, or a selector that the user
        gave a recipe, if an outside rule has taken its parts.
        """
        is_required = isinstance(ranked.rule.selector, Required)
        if self._unmatched_requirement(ranked) is not None:
            return True
        if ranked.has_won or (ranked.rule.optional and not is_required):
            return False
        may_be_overridden = ranked.owner is not None or is_required
        return not (may_be_overridden and self._is_overridden(ranked))

    def _unmatched_requirement(self, ranked: RankedRule) -> Selector | None:
        """A selector that the user gave to a recipe, if it matches nothing."""
        if isinstance(ranked.rule.selector, Required):
            for selector in ranked.rule.selector.alternatives:
                if not any(map(selector, self._view(ranked).parts)):
                    return selector
        return None

    def _is_overridden(self, ranked: RankedRule) -> bool:
        """Whether a rule from outside a module or a recipe takes this one's parts."""
        matched = filter(ranked.matches, self._within_reach(ranked))
        return any(
            winner.owner is not ranked.owner or winner.tier < ranked.tier
            for winner in filter(None, map(self.winner, matched))
        )

    def _why_unused(self, ranked: RankedRule) -> str:
        """The complaint about an unused rule, with advice."""
        selector, reach = ranked.rule.selector, self._view(ranked).parts
        unmatched = self._unmatched_requirement(ranked)
        if isinstance(selector, Required) and unmatched is not None:
            hint = advice(unmatched, reach, self._state_paths)
            return (
                f"{selector.argument} matches no parameter with {unmatched!r}. {hint}"
            )
        part = next(filter(ranked.matches, self._within_reach(ranked)), None)
        if part is None:
            hint = advice(selector, reach, self._state_paths)
            return (
                f"{ranked} matches no parameter. {hint} If that is fine, mark it "
                "optional=True."
            )
        return (
            f"{ranked} wins nothing: it is shadowed by {self.winner(part)}, which "
            f"takes {part.path!r} first. Move it before that rule, or remove it."
        )
