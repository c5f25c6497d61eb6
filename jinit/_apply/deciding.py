"""From rules to a draw for every part. Nothing is allocated here."""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jinit._apply.assembly import assemble
from jinit._checkpoints.copying import Copy, CopyFrom
from jinit._core.arguments import show
from jinit._core.distributions import Keep
from jinit._core.draws import Draw
from jinit._core.errors import bullets, check_choice, in_context
from jinit._core.geometry import Geometry
from jinit._core.scheme import expected_moments, resolve
from jinit._frameworks.walk import PARAMETER, STATISTIC
from jinit._jax.tracers import is_traced
from jinit._model.tree import Leaf, Tree
from jinit._params.param import Param, parts, spec_of
from jinit._params.paths import ancestors
from jinit._params.spec import Spec, pieces
from jinit._params.stock import plain
from jinit._rules.actions import Chooser, as_action, keep
from jinit._rules.matching import Entry, Matcher
from jinit._rules.rules import Rule
from jinit._schemes.foreign import as_scheme

_KEEP = Keep()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Part:
    """What a plan does to one part of a leaf.

    Attributes:
        param: The part: its path, shape, role, `index` and `gate`.
        rule: The rule that won it, or None.
        action: What that rule does here, with `per_param` resolved.
    """

    param: Param
    rule: Rule | None
    action: Any
    _draw: Draw

    @property
    def changes(self) -> bool:
        return not isinstance(self._draw, Keep)

    @property
    def fan_in(self) -> float | None:
        """The fan that the scheme counted, or else the layer's."""
        return self._fan(0, self.param.fan_in)

    @property
    def fan_out(self) -> float | None:
        """The fan that the scheme counted, or else the layer's."""
        return self._fan(1, self.param.fan_out)

    @functools.cached_property
    def std(self) -> float | None:
        """The expected std of the new values, if the scheme knows it."""
        moments = None if 0 in self.param.shape else expected_moments(self._draw)
        return None if moments is None else float(moments.std)

    def _fan(self, which: int, default: float | None) -> float | None:
        counted = self._draw.fans()[which]
        return default if counted is None or is_traced(counted) else counted

    def __repr__(self) -> str:
        where = [
            f"{n}={v!r}"
            for n in ("index", "gate")
            if (v := getattr(self.param, n)) is not None
        ]
        numbers = [
            f"{name}={getattr(self, name)}" for name in ("fan_in", "fan_out", "std")
        ]
        return f"Part({', '.join([*where, f'action={show(self.action)}', *numbers])})"


@dataclasses.dataclass(frozen=True, eq=False)
class Decision:
    """What happens to one leaf."""

    leaf: Param
    paths: Sequence[str]
    parts: tuple[Part, ...]
    draw: Draw | None  # None: it stays as it is
    is_statistic: bool = False


class _Decider:
    def __init__(
        self, tree: Tree, layers: Mapping[str, Param], rules: Sequence[Rule]
    ) -> None:
        self._layers = layers
        self._parts = {path: parts(param) for path, param in layers.items()}
        others = [leaf.path for leaf in tree.leaves if leaf.purpose != PARAMETER]
        self.matcher = Matcher(rules, self._parts, others)
        self.mismatches: dict[str, None] = {}
        self._choosers: dict[Entry, Callable[[Param], Any]] = {}
        self._draws: dict[Any, Draw] = {}

    def decide(self, leaf: Leaf) -> Decision:
        views = [self._parts[path] for path in leaf.paths]
        # A tie's paths can be compared part by part only if they cut it alike.
        shapes = [[part.shape for part in view] for view in views]
        views = [
            view
            if own == shapes[0]
            else [dataclasses.replace(p, path=view[0].path) for p in views[0]]
            for view, own in zip(views, shapes, strict=True)
        ]
        whole = self._layers[leaf.path]
        decided = []
        for number, aliases in enumerate(zip(*views, strict=True)):
            entry, part = self.matcher.winner_of_tie(aliases)
            if entry is None:
                decided.append(Part(part, None, keep, _KEEP))
                continue
            try:
                action = self._action(entry, part)
                draw = self._draw(action, leaf, part, number)
            except (TypeError, ValueError) as error:
                raise in_context(error, f"{part.path!r}, under {entry}") from error
            decided.append(Part(part, entry.rule, action, draw))
        return Decision(
            whole, leaf.paths, tuple(decided), self._joined(leaf, whole, decided)
        )

    def _action(self, entry: Entry, part: Param) -> Any:
        action, matched = (
            entry.rule.action,
            functools.partial(self.matcher.matched_by, entry),
        )
        if isinstance(action, Chooser):
            if entry not in self._choosers:
                self._choosers[entry] = action.chooser(
                    lambda: [entry.view(p) for p in matched()]
                )
            action = as_action(self._choosers[entry](entry.view(part)))
        while isinstance(action, Chooser):
            action = as_action(action.chooser(matched)(entry.view(part)))
        if isinstance(action, CopyFrom) and entry.owner is not None:
            return action.under(entry.owner.path)
        return action

    def _source_view(self, action: CopyFrom, leaf: Leaf, path: str) -> Param:
        """The leaf under a path that the source has, of those that it is tied under."""
        found = next(
            (each for each in (path, *leaf.paths) if each in action.arrays), path
        )
        return dataclasses.replace(self._layers[leaf.path], path=found)

    def _draw(self, action: Any, leaf: Leaf, part: Param, number: int) -> Draw:
        if isinstance(action, CopyFrom):
            whole = self._source_view(action, leaf, part.path)
            if mismatch := action.mismatch(whole) or action.untied(leaf.paths):
                self.mismatches[mismatch] = None
                return _KEEP
            regions = [piece.region for piece in pieces(spec_of(whole))]
            return action.draw(whole, part, regions[number % len(regions)])
        scheme = as_scheme(action)
        try:
            identity: Any = (scheme, spec_of(part).weight, part.dtype)
            hash(identity)
        except TypeError:
            return resolve(scheme, spec_of(part).weight, part.dtype)
        if identity not in self._draws:
            self._draws[identity] = resolve(scheme, spec_of(part).weight, part.dtype)
        return self._draws[identity]

    def _joined(self, leaf: Leaf, whole: Param, decided: Sequence[Part]) -> Draw | None:
        if not any(part.changes for part in decided):
            return None
        action = decided[0].action
        if isinstance(action, CopyFrom) and all(
            part.action is action for part in decided
        ):
            source = action.arrays[
                self._source_view(action, leaf, decided[0].param.path).path
            ]
            if source.shape == whole.shape:
                return Copy(source, None)
        return assemble(whole, [part._draw for part in decided])

    def statistic(
        self, leaf: Leaf, by_module: Mapping[str, Sequence[Part]]
    ) -> Decision | None:
        """A batch statistic follows its layer's parameters, where those are copied."""
        module, above = [*ancestors(leaf.path), "", ""][:2]
        # Haiku keeps each running average in a submodule of its norm.
        beside = by_module.get(module) or [
            part for part in by_module.get(above, ()) if part.param.layer == "norm"
        ]
        weight = plain(leaf.shape)
        if beside and (axes := spec_of(beside[0].param).weight.stack_axes):
            sizes = dict(enumerate(leaf.shape))
            if tuple(sizes.pop(axis, None) for axis in axes) == beside[0].param._stack:
                weight = Geometry(tuple(sizes.values()), stack_axes=axes)
        owners = self.matcher.owners_above(leaf.path)
        whole = Param(
            leaf.path,
            leaf.shape,
            leaf.dtype,
            Spec("norm", "other", weight),
            _owners=owners,
        )
        decided = []
        for part in parts(whole):
            claims = [
                (p.rule, p.action)
                for p in beside
                if part.index in (None, p.param.index)
            ]
            if not beside and (entry := self.matcher.winner(part)):
                claims = [(entry.rule, self._copy_for_statistic(entry, part))]
            decided.append(self._follow(whole, part, claims))
        if not any(part.changes for part in decided):
            return None
        draw = assemble(whole, [part._draw for part in decided])
        return Decision(whole, leaf.paths, tuple(decided), draw, is_statistic=True)

    def _copy_for_statistic(self, entry: Entry, part: Param) -> CopyFrom | None:
        """What a rule copies into a norm that has no parameter to go by."""
        # A function written for parameters may fail on this, and then it is no copy.
        with contextlib.suppress(Exception):
            if isinstance(action := self._action(entry, part), CopyFrom):
                entry.has_won = True
                return action
        return None

    def _follow(
        self, whole: Param, part: Param, claims: Sequence[tuple[Any, Any]]
    ) -> Part:
        for rule, action in claims:
            if isinstance(action, CopyFrom) and whole.path in action.arrays:
                # What a grown layer gains keeps the statistics that it had.
                grown = dataclasses.replace(action, grow=action.grow and keep)
                if mismatch := grown.mismatch(whole):
                    self.mismatches[mismatch] = None
                else:
                    return Part(part, rule, action, grown.draw(whole, part, ()))
        return Part(part, None, keep, _KEEP)


def decide(
    tree: Tree, layers: Mapping[str, Param], rules: Sequence[Rule], unmatched: str
) -> dict[int, Decision]:
    """A decision for each parameter and each copied statistic, by leaf number."""
    check_choice("unmatched", unmatched, ("keep", "error"))
    decider = _Decider(tree, layers, rules)
    decisions = {
        n: decider.decide(leaf)
        for n, leaf in enumerate(tree.leaves)
        if leaf.purpose == PARAMETER
    }
    by_module: dict[str, list[Part]] = defaultdict(list)
    for decision in decisions.values():
        for path in decision.paths:
            by_module[path.rpartition("/")[0]] += decision.parts
    missed = [
        each.leaf.path
        for each in decisions.values()
        if not all(p.rule for p in each.parts)
    ]
    for number, leaf in enumerate(tree.leaves):
        if leaf.purpose == STATISTIC and (
            followed := decider.statistic(leaf, by_module)
        ):
            decisions[number] = followed
    decider.matcher.check_all_used()
    if decider.mismatches:
        raise ValueError(
            "copy_from cannot fill these parameters. Check at=, or give them another "
            "rule first:" + bullets(list(decider.mismatches))
        )
    if missed and unmatched == "error":
        raise ValueError(
            "No rule matches these parameters, and unmatched='error'. Add rules for "
            "them, with jinit.keep for those that should stay:" + bullets(missed, 30)
        )
    return decisions
