"""Decides what happens to the arrays that are no parameters.

Rules don't claim them. They follow their *leaders*: the claims on the parameters of the
same layer. If a norm's parameters are copied, its running statistics come along. If
they are redrawn, the statistics restart. Integer kernels and buffers only come along
with a copy.
"""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeAlias, TypeGuard

from jinit._checkpoints.copying import CopyFrom
from jinit._checkpoints.targets import Target
from jinit._core.errors import Scalar, bullets
from jinit._core.geometry import Geometry, without_axes
from jinit._core.scheme import Action, Scheme, arguments_of, definition_of
from jinit._frameworks.conventions import running_statistic, statistic_start
from jinit._frameworks.walk import OTHER, PARAMETER, STATISTIC
from jinit._jax.tracers import is_traced
from jinit._model.tree import Leaf, Tree
from jinit._params import aliases
from jinit._params.param import Param, context_of, spec_of, stack_sizes
from jinit._params.paths import ancestors, last_name, parent_of
from jinit._params.spec import Spec
from jinit._params.stock import by_name, plain
from jinit._random.precision import kind_of
from jinit._rules.actions import PerParam, actions_in, blend, keep, nested_actions
from jinit._rules.masking import masked_alike
from jinit._rules.matching import Claim, Matcher
from jinit._rules.rules import origin_of
from jinit._rules.saved import is_saved
from jinit._rules.selectors import UserFunctionError
from jinit._schemes.basic import ones, zeros

Statistics: TypeAlias = Literal["keep", "reset"]
_ClaimsByModule: TypeAlias = Mapping[str, Sequence[Claim]]
_BATCH_NORM = re.compile(r"batch_?norm|(^|[/_])bn", re.IGNORECASE)


def follower_targets(
    tree: Tree,
    parameters: Iterable[Target],
    matcher: Matcher,
    policy: Statistics | None,
    saved_restarts: Mapping[str, Scheme],
) -> dict[int, Target]:
    """The statistics, integer kernels and buffers with their claims, by leaf number.

    Buffers are listed only in a plan that copies. `saved_restarts` holds the statistics
    that a saved plan restarts, by path.
    """
    by_module: dict[str, list[Claim]] = defaultdict(list)
    for target in parameters:
        for path in target.paths:
            by_module[parent_of(path)] += target.claims
    claims = itertools.chain(*by_module.values())
    copies = any(actions_in(claim.action, CopyFrom) for claim in claims)

    statistics, buffers, unknown_starts = {}, {}, []
    for number, leaf in enumerate(tree.leaves):
        is_buffer = leaf.purpose == OTHER and not leaf.is_quantized
        is_left_out = is_buffer and (leaf.is_transient or not copies)
        if leaf.purpose == PARAMETER or is_left_out:
            continue
        follower = _Follower(tree, leaf, by_module, matcher)
        if is_buffer:
            buffers[number] = follower.as_buffer()
        else:
            saved_restart = saved_restarts.get(leaf.path)
            statistics[number] = follower.as_statistic(policy, saved_restart)
        if follower.lacks_start:
            unknown_starts.append(leaf.path)

    if unknown_starts:
        raise ValueError(
            "These running statistics should restart with their layer, but their first "
            "values are not known. Pass statistics='keep', or start anew with "
            "jinit.init:" + bullets(unknown_starts, 5)
        )
    if policy == "reset":
        _check_has_statistics(tree, by_module)
    return statistics | buffers


class _Follower:
    """Makes the claims on one leaf that is no parameter."""

    def __init__(
        self, tree: Tree, leaf: Leaf, by_module: _ClaimsByModule, matcher: Matcher
    ) -> None:
        self._tree, self._leaf, self._matcher = tree, leaf, matcher
        self._beside = _claims_beside(leaf, by_module)
        spec = _spec_for(leaf, [claim.part for claim in self._beside])
        owners = matcher.owners_above(leaf.path)
        self._by_path = [
            Param(path, leaf.shape, leaf.dtype, spec, _owners=owners)
            for path in leaf.paths
        ]
        self.lacks_start = False  # it should restart, but its first value is unknown

    def as_statistic(self, policy: Statistics | None, saved: Scheme | None) -> Target:
        """The leaf as a statistic or integer kernel. `saved` is its saved restart."""
        if saved is not None:
            policy = "reset"
        # By default only a norm's statistics restart, and not those of the data.
        if policy is None and not (self._beside or self._is_of_batch_norm()):
            policy = "keep"
        if self._leaf.purpose != STATISTIC:  # Integer kernels never restart.
            policy = "keep"
        restart = saved or _restart_of(self._leaf)
        parts = self._by_path[0].parts
        claims = [self._claim_on_statistic(part, policy, restart) for part in parts]
        return Target(self._by_path, claims, is_parameter=False)

    def as_buffer(self) -> Target:
        """The leaf as a buffer, such as a fixed table, which is copied or stays."""
        claims = [self._claim_on_buffer(part) for part in self._by_path[0].parts]
        return Target(self._by_path, claims, is_parameter=False)

    def _claim_on_statistic(
        self, part: Param, policy: Statistics | None, restart: Scheme | None
    ) -> Claim:
        """A copy if a leader has one, or else `restart` if the policy calls for it."""
        leaders = self._layer_claims(part) if self._beside else self._own_claims(part)
        if not leaders and self._is_of_batch_norm():
            # A recipe redraws all that feeds a norm, also one without parameters.
            recipe = self._matcher.whole_recipe()
            leaders = [Claim(part, recipe, zeros)] if recipe else []
        causes = _causes_of_restart(leaders, policy)
        options = [(leader, _copy_along(leader, part)) for leader in leaders]
        options += [(leader, restart) for leader in causes]
        for leader, action in options:
            if leader.winner and action is not None:
                leader.winner.has_won = True
                action = masked_alike(action, part, leader.action)
                return Claim(part, leader.winner, action)
        if causes:
            self.lacks_start = True
        return Claim(part)

    def _claim_on_buffer(self, part: Param) -> Claim:
        """A copy, if the buffer's own rule is one, or its layer is copied."""
        try:
            leaders = self._own_claims(part)
        except UserFunctionError:  # The user's selector is written for parameters.
            leaders = []
        if leaders and leaders[0].winner and leaders[0].action == keep:
            leaders[0].winner.has_won = True
            return leaders[0]
        for leader in leaders + self._layer_claims(part):
            action = _copy_along(leader, part)
            if leader.winner and action is not None:
                leader.winner.has_won = True
                # A table or a permutation means nothing once it is cut or padded.
                if isinstance(action, CopyFrom):
                    action = dataclasses.replace(action, grow=None, resize=None)
                return Claim(part, leader.winner, action)
        return Claim(part)

    def _layer_claims(self, part: Param) -> list[Claim]:
        """The claims on the parameters beside it. In a stack, those of its layer."""
        beside = self._beside
        return [claim for claim in beside if part.index in (None, claim.part.index)]

    def _own_claims(self, part: Param) -> list[Claim]:
        """The claim of the rule that matches the part itself, if there is one."""
        winner = self._matcher.winner(part)
        if winner is None:
            return []
        # A function of a `Param` is written for parameters. A recipe's is not asked
        # about other arrays, and the user's is allowed to fail on them.
        if origin_of(winner.rule) and actions_in(winner.rule.action, PerParam):
            return []
        try:
            return [self._matcher.claim(part, winner)]
        except UserFunctionError:
            return []

    def _is_of_batch_norm(self) -> bool:
        """Whether names or classes show that a batch norm holds the leaf."""
        statistic = running_statistic(self._leaf.path)
        if statistic is None:
            return False
        norm, _ = statistic
        modules = self._tree.modules
        classes = [type(held.module).__name__ for held in modules if held.path == norm]
        return any(map(_BATCH_NORM.search, [norm, *classes]))


def _claims_beside(leaf: Leaf, by_module: _ClaimsByModule) -> Sequence[Claim]:
    """The claims on the parameters of the layer that `leaf` belongs to."""
    module = parent_of(leaf.path)
    if module in by_module:
        return by_module[module]
    # A running average may be a submodule of its norm.
    outer_claims = by_module.get(parent_of(module), ())
    return [claim for claim in outer_claims if claim.part.layer == "norm"]


def _spec_for(leaf: Leaf, beside: Sequence[Param]) -> Spec:
    """A spec for a leaf that is no parameter. It is stacked as the parts beside it."""
    weight = plain(leaf.shape)
    if beside:
        axes = spec_of(beside[0]).weight.stack_axes
        sizes = tuple(size for axis, size in enumerate(leaf.shape) if axis in axes)
        if axes and sizes == stack_sizes(beside[0]):
            weight = Geometry(without_axes(leaf.shape, axes), stack_axes=axes)
    name = last_name(leaf.path)
    if leaf.is_quantized and name in aliases.KERNEL and len(weight.shape) >= 2:
        kernel = Spec("other", "kernel", by_name(name, weight.shape))
        return kernel.with_weight(stack_axes=weight.stack_axes)
    if leaf.purpose == STATISTIC and beside and beside[0].shape == weight.shape:
        # It has its norm's place in the model, and so the same order of entries.
        layers = [part for part in beside if part.path == beside[0].path]
        contexts = tuple(filter(None, map(context_of, layers)))
        return Spec("norm", "other", weight, contexts=contexts)
    return Spec("norm", "other", weight)


def _is_blend(action: object) -> TypeGuard[Scheme]:
    return isinstance(action, Scheme) and definition_of(action).name == "blend"


def _blended_share(action: object) -> Scalar | None:
    """The new values' weight in the mean that `action` takes, if it is a blend."""
    if not _is_blend(action):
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
    for action in nested_actions(claim.action):
        if _is_blend(action) or action == keep:
            return False
    return not actions_in(claim.action, CopyFrom)


def _causes_of_restart(
    leaders: Sequence[Claim], policy: Statistics | None
) -> list[Claim]:
    """Those of a statistic's leaders that make it restart, under this policy."""
    if policy == "keep":
        return []
    if policy == "reset":
        return [leader for leader in leaders if leader.action != keep]
    # By default the scale decides, so that a rule for all biases costs no statistics.
    scales = [leader for leader in leaders if leader.part.role == "scale"]
    norms = [leader for leader in leaders if leader.part.layer == "norm"]
    causes = filter(_draws_anew, scales or norms)
    # A saved plan lists every statistic that it restarts, so its rules cause none.
    return [cause for cause in causes if not is_saved(cause.rule)]


def _restart_of(leaf: Leaf) -> Scheme | None:
    """What a running statistic starts at, if that is known."""
    start = statistic_start(leaf.path) if leaf.start is None else leaf.start
    if start is None:
        return None
    return ones if start else zeros


def _check_has_statistics(tree: Tree, by_module: _ClaimsByModule) -> None:
    """Raises if a norm changes and may have statistics, but has none in this tree."""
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
    if norms:
        raise ValueError(
            "statistics='reset' finds no statistics of these norms. Pass the tree that "
            "holds those too: all the variables, or (params, state). If they have "
            "none, leave statistics= out:" + bullets(list(dict.fromkeys(norms)), 5)
        )
