"""Running statistics are no parameters, but follow the parameters of their norm.

If a norm's parameters are copied, its statistics come along. If they are redrawn, the
statistics restart. Integer kernels and buffers come along with a copy likewise.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeAlias

from jinit._checkpoints.copying import CopyFrom
from jinit._checkpoints.targets import Target
from jinit._core.errors import Scalar, bullets
from jinit._core.geometry import Geometry, without_axes
from jinit._core.scheme import Action, Scheme, arguments_of, definition_of
from jinit._frameworks.conventions import running_statistic, statistic_start
from jinit._frameworks.walk import OTHER, STATISTIC
from jinit._jax.tracers import is_traced
from jinit._model.tree import Leaf, Tree
from jinit._params import aliases
from jinit._params.param import Param, context_of, spec_of, stack_sizes
from jinit._params.paths import ancestors
from jinit._params.spec import Spec
from jinit._params.stock import by_name, plain
from jinit._random.precision import kind_of
from jinit._rules.actions import PerParam, actions_in, blend, initializers_in, keep
from jinit._rules.masking import masked_alike
from jinit._rules.matching import Claim, Matcher
from jinit._rules.rules import origin_of
from jinit._rules.saved import is_saved
from jinit._rules.selectors import UserFunctionError
from jinit._schemes.basic import ones, zeros

Statistics: TypeAlias = Literal["keep", "reset"]
_ClaimsByModule: TypeAlias = Mapping[str, Sequence[Claim]]
_BATCH_NORM = re.compile(r"batch_?norm|(^|[/_])bn", re.IGNORECASE)


def _claims_by_module(parameters: Iterable[Target]) -> _ClaimsByModule:
    by_module: dict[str, list[Claim]] = defaultdict(list)
    for target in parameters:
        for path in target.paths:
            by_module[path.rpartition("/")[0]] += target.claims
    return by_module


def _claims_beside(leaf: Leaf, by_module: _ClaimsByModule) -> Sequence[Claim]:
    """The claims on the parameters of the layer that `leaf` belongs to."""
    module, parent = [*ancestors(leaf.path), "", ""][:2]
    if module in by_module:
        return by_module[module]
    # A running average may be a submodule of its norm.
    return [claim for claim in by_module.get(parent, ()) if claim.part.layer == "norm"]


def _as_param(leaf: Leaf, beside: Sequence[Claim], matcher: Matcher) -> Param:
    """A `Param` for a statistic, which is stacked as the parameters beside it are."""
    weight = plain(leaf.shape)
    if beside:
        axes = spec_of(beside[0].part).weight.stack_axes
        sizes = tuple(size for axis, size in enumerate(leaf.shape) if axis in axes)
        if axes and sizes == stack_sizes(beside[0].part):
            weight = Geometry(without_axes(leaf.shape, axes), stack_axes=axes)
    spec = Spec("norm", "other", weight)
    # It has its norm's place in the model, and so the same order of entries.
    of_one_leaf = [
        claim.part for claim in beside if claim.part.path == beside[0].part.path
    ]
    if leaf.purpose == STATISTIC and beside and beside[0].part.shape == weight.shape:
        contexts = tuple(filter(None, map(context_of, of_one_leaf)))
        spec = dataclasses.replace(spec, contexts=contexts)
    name = leaf.path.rpartition("/")[2]
    is_kernel = name in aliases.KERNEL and len(weight.shape) >= 2
    if leaf.is_quantized and is_kernel:
        spec = Spec("other", "kernel", by_name(name, weight.shape))
        spec = spec.with_weight(stack_axes=weight.stack_axes)
    owners = matcher.owners_above(leaf.path)
    return Param(leaf.path, leaf.shape, leaf.dtype, spec, _owners=owners)


def _leaders(part: Param, beside: Sequence[Claim], matcher: Matcher) -> list[Claim]:
    """The claims that a statistic follows: those on the same layer's parameters.

    A norm without parameters follows the rule that matches the statistic itself.
    """
    if beside:
        return [claim for claim in beside if part.index in (None, claim.part.index)]
    winner = matcher.winner(part)
    if winner is None:
        return []
    # A function of a `Param` is written for parameters. A recipe's is not asked about
    # a statistic, and the user's is allowed to fail on one.
    if origin_of(winner.rule) and actions_in(winner.rule.action, PerParam):
        return []
    try:
        return [matcher.claim(part, winner)]
    except UserFunctionError:
        return []


def _blended_share(action: object) -> Scalar | None:
    """The new values' weight in the mean that `action` takes, if it is a blend."""
    if not isinstance(action, Scheme) or definition_of(action).name != "blend":
        return None
    arguments = arguments_of(action)
    total = arguments["shrink"] + arguments["perturb"]
    return arguments["perturb"] / total if is_traced(total) or total != 0 else None


def _copy_along(leader: Claim, part: Param) -> Action | None:
    """The action that copies a statistic, if `leader` has a source that holds it."""
    copies = actions_in(leader.action, CopyFrom)
    if not copies or not copies[0].brings(leader, part.path):
        return None
    copy = copies[0]
    # Arithmetic on a copy is meant for parameters, and this leaf has none beside it.
    if leader.part is part and copy is not leader.action:
        return None
    if copy.grow:  # what a grown layer gains keeps the statistics that it had
        copy = dataclasses.replace(copy, grow=keep)
    share = _blended_share(leader.action)
    if share is None:
        return copy
    if kind_of(part.dtype) not in ("f", "c"):
        return keep  # a count of batches has no mean
    return blend(copy, 1 - share, share)


def _draws_anew(claim: Claim) -> bool:
    """Whether the new values owe nothing to the old ones, or to a trained model."""
    for action in initializers_in(claim.action):
        is_blend = isinstance(action, Scheme) and definition_of(action).name == "blend"
        if is_blend or action == keep:
            return False
    return not actions_in(claim.action, CopyFrom)


def _causes_of_restart(
    leaders: Sequence[Claim], policy: Statistics | None
) -> list[Claim]:
    """Those of a statistic's leaders for whose sake it restarts."""
    if policy == "keep":
        return []
    if policy == "reset":
        return [leader for leader in leaders if leader.action != keep]
    # By default the scale decides, so that a rule for all biases costs no statistics.
    scales = [leader for leader in leaders if leader.part.role == "scale"]
    norms = [leader for leader in leaders if leader.part.layer == "norm"]
    return list(filter(_draws_anew, scales or norms))


def _is_of_batch_norm(leaf: Leaf, tree: Tree) -> bool:
    """Whether names or classes show that a batch norm holds this statistic."""
    statistic = running_statistic(leaf.path)
    if statistic is None:
        return False
    norm, _ = statistic
    classes = [type(held.module).__name__ for held in tree.modules if held.path == norm]
    return any(map(_BATCH_NORM.search, [norm, *classes]))


def _follow(
    part: Param,
    leaders: Sequence[Claim],
    causes: Sequence[Claim],
    restart: Scheme | None,
) -> Claim:
    """The claim on a statistic: a copy, or else `restart` if that has `causes`."""
    options = [(leader, _copy_along(leader, part)) for leader in leaders]
    options += [(leader, restart) for leader in causes]
    for leader, action in options:
        if leader.winner is not None and action is not None:
            leader.winner.has_won = True
            return Claim(part, leader.winner, masked_alike(action, part, leader.action))
    return Claim(part)


def _restart_of(leaf: Leaf) -> Scheme | None:
    """What a running statistic starts at, if that is known."""
    start = statistic_start(leaf.path) if leaf.start is None else leaf.start
    if start is None:
        return None
    return ones if start else zeros


def _norms_without_statistics(tree: Tree, by_module: _ClaimsByModule) -> list[str]:
    """The norms that change, and may have statistics, but none in this tree."""
    holders: set[str] = set()
    for leaf in tree.leaves:
        if leaf.purpose == STATISTIC:
            holders.update(ancestors(leaf.path))
    norms = []
    for module, claims in by_module.items():
        for claim in claims:
            spec = spec_of(claim.part)
            is_of_unknown_kind = spec.layer == "norm" and spec.inferred
            may_have = spec.norm == "batch" or (is_of_unknown_kind and not holders)
            if may_have and module not in holders and claim.action != keep:
                norms.append(module or claim.part.path)
    return norms


def _refuse(paths: Sequence[str], message: str) -> None:
    """Raises `message` with a list of the paths, if there are any."""
    if paths:
        raise ValueError(message + bullets(list(dict.fromkeys(paths)), 5))


def statistics_targets(
    tree: Tree,
    parameters: Iterable[Target],
    matcher: Matcher,
    policy: Statistics | None,
    saved_restarts: Mapping[str, Scheme],
) -> dict[int, Target]:
    """The running statistics and integer kernels with their claims, by leaf number."""
    by_module = _claims_by_module(parameters)
    recipe = matcher.whole_recipe()
    targets, unknown_starts = {}, []
    for number, leaf in enumerate(tree.leaves):
        if leaf.purpose != STATISTIC and not leaf.is_quantized:
            continue
        restart = saved_restarts.get(leaf.path) or _restart_of(leaf)
        beside = _claims_beside(leaf, by_module)
        param = _as_param(leaf, beside, matcher)
        is_batch_norm = _is_of_batch_norm(leaf, tree)
        leaf_policy = "reset" if leaf.path in saved_restarts else policy
        # By default only a norm's statistics restart, and not those of the data.
        is_of_norm = bool(beside) or is_batch_norm
        if leaf.purpose != STATISTIC or (leaf_policy is None and not is_of_norm):
            leaf_policy = "keep"
        claims = []
        for part in param.parts:
            leaders = _leaders(part, beside, matcher)
            if recipe and not leaders and is_batch_norm:
                # A recipe redraws all that feeds a norm, also one without parameters.
                leaders = [Claim(part, recipe, zeros)]
            causes = _causes_of_restart(leaders, leaf_policy)
            if leaf_policy is None:  # a saved plan lists every statistic that restarts
                causes = [cause for cause in causes if not is_saved(cause.rule)]
            claim = _follow(part, leaders, causes, restart)
            if causes and claim.winner is None:
                unknown_starts.append(leaf.path)
            claims.append(claim)
        views = [dataclasses.replace(param, path=path) for path in leaf.paths]
        targets[number] = Target(views, claims, is_parameter=False)

    _refuse(
        unknown_starts,
        "These running statistics should restart with their layer, but their first "
        "values are not known. Pass statistics='keep', or start anew with jinit.init:",
    )
    if policy == "reset":
        _refuse(
            _norms_without_statistics(tree, by_module),
            "statistics='reset' finds no statistics of these norms. Pass the tree that "
            "holds those too: all the variables, or (params, state). If they have "
            "none, leave statistics= out:",
        )
    return targets


def _claim_on_buffer(part: Param, beside: Sequence[Claim], matcher: Matcher) -> Claim:
    """A copy, if the buffer's own rule is one or its layer's parameters are copied."""
    try:
        leaders = _leaders(part, (), matcher)
    except UserFunctionError:  # The user's selector is written for parameters.
        leaders = []
    if leaders and leaders[0].winner and leaders[0].action == keep:
        leaders[0].winner.has_won = True
        return leaders[0]
    leaders += [claim for claim in beside if part.index in (None, claim.part.index)]
    for leader in leaders:
        action = _copy_along(leader, part)
        if leader.winner and action is not None:
            leader.winner.has_won = True
            # A table or a permutation means nothing once it is cut or padded.
            if isinstance(action, CopyFrom):
                action = dataclasses.replace(action, grow=None, resize=None)
            return Claim(part, leader.winner, action)
    return Claim(part)


def buffer_targets(
    tree: Tree, parameters: Iterable[Target], matcher: Matcher
) -> dict[int, Target]:
    """In a plan that copies, the buffers with their claims, by leaf number."""
    by_module, copies = _claims_by_module(parameters), False
    for claims in by_module.values():
        copies = copies or any(actions_in(claim.action, CopyFrom) for claim in claims)

    targets = {}
    for number, leaf in enumerate(tree.leaves if copies else ()):
        if leaf.purpose == OTHER and not (leaf.is_transient or leaf.is_quantized):
            beside = _claims_beside(leaf, by_module)
            param = _as_param(leaf, beside, matcher)
            claims = [_claim_on_buffer(part, beside, matcher) for part in param.parts]
            views = [dataclasses.replace(param, path=path) for path in leaf.paths]
            targets[number] = Target(views, claims, is_parameter=False)
    return targets
