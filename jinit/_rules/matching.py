"""Which rule wins each part, and the errors for rules that win nothing."""

import dataclasses
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence

from jinit._core.errors import bullets, in_context
from jinit._params.param import Param, owners_of
from jinit._params.paths import ancestors
from jinit._params.spec import ModuleRules
from jinit._rules.globs import compile_glob
from jinit._rules.rules import Rule, as_rules
from jinit._rules.selectors import Required, Selector, globs_in

_ORDINARY, _MODULE, _FALLBACK = range(3)


@dataclasses.dataclass(eq=False)
class Entry:
    """A rule at its place in the order."""

    rule: Rule
    rank: tuple[int, ...]  # lower wins
    label: str
    owner: ModuleRules | None = None
    has_won: bool = False

    @property
    def is_ordinary(self) -> bool:
        return self.rank[0] == _ORDINARY

    def view(self, part: Param) -> Param:
        """The part as the rule's author sees it: relative to their module."""
        if self.owner is None or not self.owner.path:
            return part
        return dataclasses.replace(part, path=part.path[len(self.owner.path) + 1 :])

    def matches(self, part: Param) -> bool:
        try:
            return bool(self.rule.selector(self.view(part)))
        except Exception as error:
            raise in_context(error, f"{self} failed on {part!r}") from error

    def __str__(self) -> str:
        return f"{self.label} {self.rule!r}"


class Matcher:
    def __init__(
        self,
        rules: Sequence[Rule],
        parts: Mapping[str, Sequence[Param]],
        others: Sequence[str],
    ) -> None:
        self._parts = parts
        self._others = others  # the paths of arrays that are no parameters
        entries = [
            Entry(rule, (_FALLBACK if rule.fallback else _ORDINARY, n), f"rules[{n}]")
            for n, rule in enumerate(rules)
        ]
        self._ordinary = [each for each in entries if each.is_ordinary]
        self._fallback = [each for each in entries if not each.is_ordinary]
        owners = {
            owner: None for each in parts.values() for owner in owners_of(each[0])
        }
        self._modules = {owner: _module_entries(owner) for owner in owners}

    def owners_above(self, path: str) -> tuple[ModuleRules, ...]:
        by_path = {owner.path: owner for owner in self._modules}
        return tuple(by_path[each] for each in ancestors(path) if each in by_path)

    def winner(self, part: Param) -> Entry | None:
        own = (entry for owner in owners_of(part) for entry in self._modules[owner])
        for entry in (*self._ordinary, *own, *self._fallback):
            if entry.matches(part):
                return entry
        return None

    def winner_of_tie(self, parts: Sequence[Param]) -> tuple[Entry | None, Param]:
        """The rule for one part under all its paths, and the path that it matched."""
        claims = [(entry, part) for part in parts if (entry := self.winner(part))]
        if not claims:
            return None, parts[0]
        best, chosen = min(claims, key=lambda claim: claim[0].rank)
        for entry, part in claims:
            entry.has_won = True
            if (
                entry.is_ordinary
                and entry is not best
                and entry.rule.action != best.rule.action
            ):
                raise ValueError(
                    f"{chosen.path!r} and {part.path!r} are one tied parameter, but "
                    f"{best} and {entry} disagree on it. Put a rule for both paths "
                    f"first: '{{{chosen.path},{part.path}}}'."
                )
        return best, chosen

    def _scope(self, entry: Entry) -> Iterator[Param]:
        for parts in self._parts.values():
            if entry.owner is None or entry.owner in owners_of(parts[0]):
                yield from parts

    def matched_by(self, entry: Entry) -> list[Param]:
        return [part for part in self._scope(entry) if entry.matches(part)]

    def check_all_used(self) -> None:
        own = (entry for entries in self._modules.values() for entry in entries)
        entries = (*self._ordinary, *own, *self._fallback)
        problems = [text for each in entries if (text := self._complaint(each))]
        if problems:
            text = (
                problems[0]
                if len(problems) == 1
                else "Some rules win nothing:" + bullets(problems, 20)
            )
            raise ValueError(text)

    def _complaint(self, entry: Entry) -> str | None:
        selector = entry.rule.selector
        if isinstance(selector, Required):
            for each in selector.alternatives:
                if not any(each(entry.view(part)) for part in self._scope(entry)):
                    advice = self._advice(entry, each)
                    return (
                        f"{selector.argument} matches no parameter with "
                        f"{each!r}. {advice}"
                    )
        elif entry.rule.optional:
            return None
        if entry.has_won:
            return None
        matched = self.matched_by(entry)
        if not matched:
            return (
                f"{entry} matches no parameter. {self._advice(entry, selector)} "
                "If that is fine, mark it optional=True."
            )
        shadows = [winner for part in matched if (winner := self.winner(part))]
        # A module's or a recipe's rule may be overridden from outside.
        if any(
            each.owner is not entry.owner or each.rank[0] < entry.rank[0]
            for each in shadows
        ) and (entry.owner is not None or isinstance(selector, Required)):
            return None
        return (
            f"{entry} wins nothing: it is shadowed by {shadows[0]}, which takes "
            f"{matched[0].path!r} first. Move it before that rule, or remove it."
        )

    def _advice(self, entry: Entry, selector: Selector) -> str:
        globs = [compile_glob(glob) for glob in globs_in(selector)]
        parts = [entry.view(part) for part in self._scope(entry)]
        for path in self._others:
            if any(
                glob(path) and not any(glob(p.path) for p in parts) for glob in globs
            ):
                return f"{path!r} exists, but is state rather than a parameter."
        return _nearest(selector, parts)


def _module_entries(owner: ModuleRules) -> list[Entry]:
    label = f"{owner.class_name}.init_rules()" + (
        f" at {owner.path!r}" if owner.path else ""
    )
    try:
        rules = as_rules(owner.rules)
    except (TypeError, ValueError) as error:
        raise in_context(error, label) from None
    depth = len(owner.path.split("/")) if owner.path else 0
    entries = [
        Entry(rule, (_MODULE, -depth, rule.fallback, n), label, owner)
        for n, rule in enumerate(rules)
    ]
    return sorted(entries, key=lambda entry: entry.rank)


def _nearest(selector: Selector, parts: Sequence[Param]) -> str:
    paths = list(dict.fromkeys(part.path for part in parts))
    if not paths:
        return "The tree has no parameters."
    for glob in globs_in(selector):
        if any(map(compile_glob(glob), paths)):
            continue
        unwrapped = glob.removeprefix("params/").removesuffix("/value").strip("/")
        plain = unwrapped.replace(".", "/")
        deep = re.sub(r"(?<![^/])\*(?![^/])", "**", plain)
        for guess in (
            unwrapped,
            plain,
            f"{plain}/**",
            deep,
            f"**/{plain}",
            f"**/{plain}/**",
        ):
            if hit := next(filter(compile_glob(guess), paths), None):
                return f"Did you mean {guess!r}, which matches {hit!r}?"
        words = glob.replace("*", "").strip("/")
        count = len(words.split("/"))

        def likeness(path: str, words: str = words, count: int = count) -> float:
            ends = (
                path,
                *(
                    "/".join(s)
                    for s in (path.split("/")[-count:], path.split("/")[:count])
                ),
            )
            return max(
                difflib.SequenceMatcher(None, words, each).ratio() for each in ends
            )

        nearest = sorted(paths, key=likeness, reverse=True)[:3]
        return f"The nearest paths are {', '.join(map(repr, nearest))}."
    kinds = sorted({f"{part.layer} {part.role}" for part in parts})
    return f"The tree has: {', '.join(kinds)}; at paths such as {paths[0]!r}."
