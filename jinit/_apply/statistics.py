"""Running statistics are no parameters, but follow the parameters of their norm."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeAlias, get_args

from jinit._checkpoints.copying import CopyFrom
from jinit._core.errors import Scalar, bullets, check_choice
from jinit._core.geometry import Geometry, without_axes
from jinit._core.scheme import Action, Scheme, resolve
from jinit._display.warnings import warn
from jinit._frameworks.conventions import statistic_start
from jinit._jax.tracers import is_traced
from jinit._model.tree import Leaf
from jinit._params.param import Param, parts, spec_of, stack_sizes
from jinit._params.paths import ancestors
from jinit._params.spec import Spec
from jinit._params.stock import by_name, plain
from jinit._random.precision import kind_of
from jinit._rules.actions import Blend, blend, keep
from jinit._rules.matching import Claim, Matcher
from jinit._schemes.basic import ones, zeros
from jinit._schemes.deferred import deferred_in

_log = logging.getLogger("jinit")

Statistics: TypeAlias = Literal["keep", "reset"]


def _as_param(leaf: Leaf, beside: Sequence[Claim], matcher: Matcher) -> Param:
    """A statistic is stacked as the parameters beside it are."""
    weight = plain(leaf.shape)
    if beside and (axes := spec_of(beside[0].part).weight.stack_axes):
        sizes = tuple(size for axis, size in enumerate(leaf.shape) if axis in axes)
        if sizes == stack_sizes(beside[0].part):
            weight = Geometry(without_axes(leaf.shape, axes), stack_axes=axes)
    spec, owners = Spec("norm", "other", weight), matcher.owners_above(leaf.path)
    name = leaf.path.rpartition("/")[2]
    if leaf.is_quantized and name in ("kernel", "w", "weight") and weight.shape[1:]:
        kernel = by_name(name, weight.shape)
        spec = Spec("other", "kernel", kernel).with_weight(stack_axes=weight.stack_axes)
    return Param(leaf.path, leaf.shape, leaf.dtype, spec, _owners=owners)


def _own_claim(part: Param, matcher: Matcher) -> list[Claim]:
    """What the rules say of a norm that has no parameter to go by."""
    winner = matcher.winner(part)
    try:
        return [matcher.claim(part, winner)]
    except Exception as error:  # a function written for parameters may fail in any way
        _log.debug("%s leaves the statistic %r alone: %r", winner, part.path, error)
        return []


def _copying(claim: Claim, part: Param) -> Action | None:
    """The action for a statistic, if the claim's source has it."""
    action, path = claim.action, part.path
    share: Scalar | None = None
    if isinstance(action, Scheme) and claim.part.path != path:
        draw = resolve(action, spec_of(claim.part).weight, claim.part.dtype)
        action = next((each.action for each in deferred_in(draw)), keep)
        if isinstance(draw, Blend) and (
            is_traced(total := draw.shrink + draw.perturb) or total
        ):
            share = draw.perturb / total
            if kind_of(part.dtype) not in ("f", "c"):
                return keep  # a count of batches has no mean
    if not isinstance(action, CopyFrom) or not action.brings(claim, path):
        return None
    # What a grown layer gains keeps the statistics that it had.
    action = dataclasses.replace(action, grow=action.grow and keep)
    return action if share is None else blend(action, 1 - share, share)


def _followed(part: Param, candidates: Sequence[Claim]) -> Claim | None:
    for claim in candidates:
        if claim.winner and (action := _copying(claim, part)):
            claim.winner.has_won = True
            return Claim(part, claim.winner, action)
    return None


def _changes(claim: Claim) -> bool:
    return claim.action != keep


def _restarted(part: Param, cause: Claim, start: float) -> Claim:
    assert cause.winner is not None
    cause.winner.has_won = True
    return Claim(part, cause.winner, ones if start else zeros)


def _warn(message: str, paths: Iterable[str]) -> None:
    if listed := list(dict.fromkeys(paths)):
        warn(f"statistics='reset' {message}:{bullets(listed, 5)}")


def _lacking(
    statistics: Iterable[Leaf], by_module: Mapping[str, Sequence[Claim]]
) -> Iterator[str]:
    """The norms that change, and may have statistics, but none in this tree."""
    holders = {above for leaf in statistics for above in ancestors(leaf.path)}
    for module, claims in by_module.items():
        for claim in filter(_changes, () if module in holders else claims):
            spec = spec_of(claim.part)
            may_be = spec.layer == "norm" and spec.inferred and not holders
            if spec.norm == "batch" or may_be:
                yield module or claim.part.path


def statistics_claims(
    statistics: Mapping[int, Leaf],
    claims: Mapping[str, Sequence[Claim]],
    matcher: Matcher,
    policy: Statistics,
) -> Iterator[tuple[int, Param, list[Claim]]]:
    """Each statistic's number, its `Param`, and a claim for each of its parts."""
    check_choice("statistics", policy, get_args(Statistics))
    restarts, unknown = policy == "reset", []
    by_module: dict[str, list[Claim]] = defaultdict(list)
    for path, own in claims.items() if statistics or restarts else ():
        by_module[path.rpartition("/")[0]] += own
    for number, leaf in statistics.items():
        module, above = [*ancestors(leaf.path), "", ""][:2]
        # A running average may be a submodule of its norm.
        beside = by_module.get(module) or [
            claim for claim in by_module.get(above, ()) if claim.part.layer == "norm"
        ]
        whole, found = _as_param(leaf, beside, matcher), []
        start = statistic_start(leaf.path) if leaf.start is None else leaf.start
        for part in parts(whole):
            same_layer = [c for c in beside if part.index in (None, c.part.index)]
            candidates = same_layer if beside else _own_claim(part, matcher)
            claim = _followed(part, candidates)
            cause = next(filter(_changes, candidates), None)
            if restarts and cause and not claim:
                if start is None:
                    unknown.append(leaf.path)
                else:
                    claim = _restarted(part, cause, start)
            found.append(claim or Claim(part))
        yield number, whole, found
    if restarts:
        _warn("leaves these alone, as it can't tell at what they start", unknown)
        _warn(
            "finds no statistics of these norms. If they have any, pass the tree that "
            "holds those too: all the variables, or (params, state)",
            _lacking(statistics.values(), by_module),
        )
