"""Which rule wins each part, and the errors for rules that win nothing."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from jinit._core.errors import bullets, in_context
from jinit._params.param import Param, context_of, owners_of, parts
from jinit._params.paths import ancestors
from jinit._params.spec import ModuleRules
from jinit._rules.actions import (
    ActionLike,
    Explained,
    ModelView,
    PerParam,
    as_effective,
    keep,
)
from jinit._rules.advice import HOW_TO_READ, advice
from jinit._rules.for_recipes import NeedsComputation
from jinit._rules.rules import Rule, as_rules, origin_of
from jinit._rules.selectors import Required, Selector, places_in

_ORDINARY, _MODULE, _FALLBACK = range(3)
_MOST_COMPLAINTS = 20


@dataclasses.dataclass(eq=False)
class RankedRule:
    """A rule at its place in the order."""

    rule: Rule
    rank: tuple[int, ...]  # lower wins
    label: str
    owner: ModuleRules | None = None
    has_won: bool = False

    @property
    def is_ordinary(self) -> bool:
        return self.rank[0] == _ORDINARY

    @property
    def root(self) -> str:
        """The prefix that the rule's author leaves out of their paths."""
        return f"{self.owner.path}/" if self.owner and self.owner.path else ""

    def view(self, part: Param) -> Param:
        if not self.root:
            return part
        return dataclasses.replace(part, path=part.path.removeprefix(self.root))

    def matches(self, part: Param) -> bool:
        try:
            return bool(self.rule.selector(self.view(part)))
        except Exception as error:
            raise in_context(error, f"{self} failed on {part!r}") from error

    def __str__(self) -> str:
        return f"{self.label} {self.rule!r}"


@dataclasses.dataclass(frozen=True, eq=False)
class Claim:
    """A part, the rule that won it, and what that rule does there."""

    part: Param
    winner: RankedRule | None = None
    action: ActionLike = keep
    reason: str = ""

    @property
    def rule(self) -> Rule | None:
        return self.winner.rule if self.winner else None

    def __str__(self) -> str:
        return f"{self.part.path!r}, under {self.winner}"


class Matcher:
    def __init__(
        self, rules: Sequence[Rule], leaves: Mapping[str, Param], state: Sequence[str]
    ) -> None:
        self._leaves = leaves
        self._parts = {path: parts(leaf) for path, leaf in leaves.items()}
        self._state = state  # the paths of arrays that are no parameters
        ranked = [
            RankedRule(
                rule, (_FALLBACK if rule.fallback else _ORDINARY, n), f"rules[{n}]"
            )
            for n, rule in enumerate(rules)
        ]
        self._ordinary = [each for each in ranked if each.is_ordinary]
        self._fallback = [each for each in ranked if not each.is_ordinary]
        owners = {owner: None for leaf in leaves.values() for owner in owners_of(leaf)}
        self._modules = {owner: _ranked_rules_of(owner) for owner in owners}
        self._scopes: dict[RankedRule, ModelView] = {}
        if leaves and not any(map(context_of, leaves.values())):
            self._check_needs_no_computation()

    def _check_needs_no_computation(self) -> None:
        own = (each for ranked in self._modules.values() for each in ranked)
        for ranked in (*self._ordinary, *own, *self._fallback):
            origin, selector = origin_of(ranked.rule), ranked.rule.selector
            # A recipe says for itself what it can do without.
            if origin and isinstance(selector, NeedsComputation):
                raise ValueError(selector.complaint(origin.recipe.__name__))
            if not origin and (fields := places_in(selector)):
                raise ValueError(
                    f"{ranked} asks for {fields[0]!r}, which only the model's "
                    f"computation tells. {HOW_TO_READ}"
                )

    def owners_above(self, path: str) -> tuple[ModuleRules, ...]:
        by_path = {owner.path: owner for owner in self._modules}
        return tuple(by_path[each] for each in ancestors(path) if each in by_path)

    def claims(self, paths: Sequence[str]) -> list[Claim]:
        """A claim for each part of the leaf with these paths: several, for a tie."""
        first, *others = (self._parts[path] for path in paths)
        for number, view in enumerate(others):
            # A tie's paths can be compared part by part only if they cut it alike.
            if [part.shape for part in view] != [part.shape for part in first]:
                path = view[0].path
                others[number] = [dataclasses.replace(p, path=path) for p in first]
        found = []
        for aliases in zip(first, *others, strict=True):
            winner, part = self._winner_of_tie(aliases)
            found.append(self.claim(part, winner))
        return found

    def claim(self, part: Param, winner: RankedRule | None) -> Claim:
        if winner is None:
            return Claim(part)
        action, reason = winner.rule.action, ""
        if isinstance(action, PerParam):
            try:
                action = action.choose(winner.view(part), self._scope(winner))
            except (TypeError, ValueError) as error:
                raise in_context(error, str(Claim(part, winner))) from error
        if isinstance(action, Explained):
            reason, action = action.reason, action.action
        if origin_of(winner.rule):
            action = as_effective(part, action)
        return Claim(part, winner, action, reason)

    def winner(self, part: Param) -> RankedRule | None:
        own = (each for owner in owners_of(part) for each in self._modules[owner])
        for ranked in (*self._ordinary, *own, *self._fallback):
            if ranked.matches(part):
                return ranked
        return None

    def _winner_of_tie(
        self, aliases: Sequence[Param]
    ) -> tuple[RankedRule | None, Param]:
        """The rule for one part under all its paths, and the path that it matched."""
        bids = [(ranked, part) for part in aliases if (ranked := self.winner(part))]
        if not bids:
            return None, aliases[0]
        best, chosen = min(bids, key=lambda bid: bid[0].rank)
        for ranked, part in bids:
            ranked.has_won = True
            is_rival = ranked.is_ordinary and ranked is not best
            if is_rival and ranked.rule.action != best.rule.action:
                raise ValueError(
                    f"{chosen.path!r} and {part.path!r} are one tied parameter, but "
                    f"{best} and {ranked} disagree on it. Put a rule for both paths "
                    f"first: '{{{chosen.path},{part.path}}}'."
                )
        return best, chosen

    def _within_reach(self, ranked: RankedRule) -> Iterator[Param]:
        for own in self._parts.values():
            if ranked.owner is None or ranked.owner in owners_of(own[0]):
                yield from own

    def _scope(self, ranked: RankedRule) -> ModelView:
        if ranked not in self._scopes:
            seen = map(ranked.view, self._within_reach(ranked))
            leaves = self._leaves
            if ranked.root:
                inside = (p for p in leaves.values() if p.path.startswith(ranked.root))
                leaves = {leaf.path: leaf for leaf in map(ranked.view, inside)}
            self._scopes[ranked] = ModelView(ranked.rule.selector, seen, leaves)
        return self._scopes[ranked]

    def check_all_used(self) -> None:
        own = (each for ranked in self._modules.values() for each in ranked)
        every = (*self._ordinary, *own, *self._fallback)
        complaints = [found for each in every if (found := self._complaint(each))]
        if len(complaints) == 1:
            raise ValueError(complaints[0]())
        if complaints:
            # Only those that are shown get worded, since advice searches every path.
            lines = [word() for word in complaints[:_MOST_COMPLAINTS]]
            lines += [""] * (len(complaints) - len(lines))
            raise ValueError(
                "Some rules win nothing:" + bullets(lines, _MOST_COMPLAINTS)
            )

    def _complaint(self, ranked: RankedRule) -> Callable[[], str] | None:
        selector = ranked.rule.selector
        if isinstance(selector, Required):
            for each in selector.alternatives:
                if not any(map(each, self._scope(ranked).parts)):
                    start = f"{selector.argument} matches no parameter with {each!r}."
                    return functools.partial(self._advised, start, ranked, each)
        elif ranked.rule.optional:
            return None
        if ranked.has_won:
            return None
        may_be_overridden = ranked.owner is not None or isinstance(selector, Required)
        if may_be_overridden and self._is_overridden(ranked):
            return None
        return functools.partial(self._why_it_wins_nothing, ranked)

    def _is_overridden(self, ranked: RankedRule) -> bool:
        """Whether a rule from outside a module or a recipe takes this one's parts."""
        matched = filter(ranked.matches, self._within_reach(ranked))
        return any(
            winner.owner is not ranked.owner or winner.rank[0] < ranked.rank[0]
            for winner in filter(None, map(self.winner, matched))
        )

    def _why_it_wins_nothing(self, ranked: RankedRule) -> str:
        part = next(filter(ranked.matches, self._within_reach(ranked)), None)
        if part is None:
            start = f"{ranked} matches no parameter."
            advised = self._advised(start, ranked, ranked.rule.selector)
            return f"{advised} If that is fine, mark it optional=True."
        return (
            f"{ranked} wins nothing: it is shadowed by {self.winner(part)}, which "
            f"takes {part.path!r} first. Move it before that rule, or remove it."
        )

    def _advised(self, start: str, ranked: RankedRule, selector: Selector) -> str:
        return f"{start} {advice(selector, self._scope(ranked).parts, self._state)}"


def _ranked_rules_of(owner: ModuleRules) -> list[RankedRule]:
    label, depth = f"{owner.class_name}.init_rules()", 0
    if owner.path:
        label, depth = f"{label} at {owner.path!r}", owner.path.count("/") + 1
    try:
        rules = as_rules(owner.rules)
    except (TypeError, ValueError) as error:
        raise in_context(error, label) from None
    ranked = [
        RankedRule(rule, (_MODULE, -depth, rule.fallback, n), label, owner)
        for n, rule in enumerate(rules)
    ]
    return sorted(ranked, key=lambda each: each.rank)
