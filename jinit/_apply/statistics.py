"""Running statistics are no parameters, but follow the parameters of their norm."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from jinit._checkpoints.copying import CopyFrom
from jinit._core.errors import Scalar
from jinit._core.geometry import Geometry, without_axes
from jinit._core.scheme import Action, Scheme, resolve
from jinit._jax.tracers import is_traced
from jinit._model.tree import Leaf
from jinit._params.param import Param, parts, spec_of, stack_sizes
from jinit._params.paths import ancestors
from jinit._params.spec import Spec
from jinit._params.stock import plain
from jinit._rules.actions import Blend, blend, keep
from jinit._rules.matching import Claim, Matcher
from jinit._schemes.deferred import deferred_in

_log = logging.getLogger("jinit")


def _as_param(leaf: Leaf, beside: Sequence[Claim], matcher: Matcher) -> Param:
    """A statistic is stacked as the parameters beside it are."""
    weight = plain(leaf.shape)
    if beside and (axes := spec_of(beside[0].part).weight.stack_axes):
        sizes = tuple(size for axis, size in enumerate(leaf.shape) if axis in axes)
        if sizes == stack_sizes(beside[0].part):
            weight = Geometry(without_axes(leaf.shape, axes), stack_axes=axes)
    spec, owners = Spec("norm", "other", weight), matcher.owners_above(leaf.path)
    return Param(leaf.path, leaf.shape, leaf.dtype, spec, _owners=owners)


def _own_claim(part: Param, matcher: Matcher) -> list[Claim]:
    """What the rules say of a norm that has no parameter to go by."""
    winner = matcher.winner(part)
    try:
        return [matcher.claim(part, winner)]
    except Exception as error:  # a function written for parameters may fail in any way
        _log.debug("%s leaves the statistic %r alone: %r", winner, part.path, error)
        return []


def _copying(claim: Claim, path: str) -> Action | None:
    """The action for the statistic at `path`, if the claim's source has it."""
    action = claim.action
    share: Scalar | None = None
    if isinstance(action, Scheme) and claim.part.path != path:
        draw = resolve(action, spec_of(claim.part).weight, claim.part.dtype)
        action = next((each.action for each in deferred_in(draw)), keep)
        if isinstance(draw, Blend) and (
            is_traced(total := draw.shrink + draw.perturb) or total
        ):
            share = draw.perturb / total
    if not isinstance(action, CopyFrom) or not action.found(claim, [path]):
        return None
    # What a grown layer gains keeps the statistics that it had.
    action = dataclasses.replace(action, grow=action.grow and keep)
    return action if share is None else blend(action, 1 - share, share)


def _followed(part: Param, candidates: Sequence[Claim]) -> Claim:
    for claim in candidates:
        if claim.winner and (action := _copying(claim, part.path)):
            claim.winner.has_won = True
            return Claim(part, claim.winner, action)
    return Claim(part)


def statistics_claims(
    statistics: Mapping[int, Leaf],
    claims: Mapping[str, Sequence[Claim]],
    matcher: Matcher,
) -> Iterator[tuple[int, Param, list[Claim]]]:
    """Each statistic's number, its `Param`, and a claim for each of its parts."""
    by_module: dict[str, list[Claim]] = defaultdict(list)
    for path, own in claims.items() if statistics else ():
        by_module[path.rpartition("/")[0]] += own
    for number, leaf in statistics.items():
        module, above = [*ancestors(leaf.path), "", ""][:2]
        # A running average may be a submodule of its norm.
        beside = by_module.get(module) or [
            claim for claim in by_module.get(above, ()) if claim.part.layer == "norm"
        ]
        whole, found = _as_param(leaf, beside, matcher), []
        for part in parts(whole):
            same_layer = [c for c in beside if part.index in (None, c.part.index)]
            found.append(
                _followed(part, same_layer if beside else _own_claim(part, matcher))
            )
        yield number, whole, found
