"""What a source could not fill and what it has left over, as one error.

A tensor is left over if the model has no place for it, although the rule that copies
would have selected that place. So `{"encoder/**": copy}` says nothing of the source's
decoder, while `{"**": copy}` answers for every tensor.
"""

import dataclasses
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from jinit._checkpoints.binding import SourceBinding
from jinit._checkpoints.checkpoint import Checkpoint
from jinit._checkpoints.files import is_shard
from jinit._checkpoints.matching import NameMatcher
from jinit._checkpoints.names import (
    NameKey,
    Segments,
    idle_renames,
    key_of,
    segments_of,
)
from jinit._checkpoints.targets import Target, module_of
from jinit._core.errors import bullets
from jinit._display.folding import folded, folded_groups, pattern_of, ranges
from jinit._frameworks.conventions import running_statistic
from jinit._params.paths import ancestors
from jinit._random.precision import kind_of
from jinit._rules.globs import compile_glob
from jinit._rules.matching import Claim, RankedRule
from jinit._rules.selectors import Glob, globs_in

_MOST_LINES = 8  # of each list in the message
_MOST_PREFIXES = 6  # that are tried for a suggestion
# What Haiku and Equinox keep only to compute a norm's running statistics.
_BOOKKEEPING = re.compile(r".*(_ema/hidden|_ema/counter|first_time)")


class Leftovers:
    """Records what goes wrong in one plan's copies from one source, and reports it.

    Attributes:
        may_be_deeper: Whether a rule slices the source, so that layers may be left.
        missing_layers: For each stack of ours, the layers that the source lacks.
        misfits: For each leaf that its tensors can't fill, their names and the reason.
    """

    def __init__(self, source: Checkpoint, targets: Sequence[Target]) -> None:
        self._source, self._targets = source, targets
        self._bindings: dict[str, SourceBinding] = {}  # by root
        self.may_be_deeper = False
        self._rules: set[RankedRule | None] = set()  # those that copy from it
        self._filled_modules: set[NameKey] = set()
        self._missing: dict[Target, str] = {}  # with the root of their rule
        self._unfilled_buffers: list[Target] = []
        self.missing_layers: dict[Target, set[int]] = defaultdict(set)
        self.misfits: dict[Target, tuple[list[str], str]] = {}

    def binding(self, root: str) -> SourceBinding:
        """The source, matched to the part of the model that lies under `root`."""
        if root not in self._bindings:
            self._bindings[root] = SourceBinding(self._source, self._targets, root)
        return self._bindings[root]

    def note_copy(self, claim: Claim) -> None:
        """Notes that a rule copies the claimed part from this source."""
        self._rules.add(claim.winner)
        self._filled_modules.add(key_of(segments_of(module_of(claim.part.path))))

    def note_missing(self, target: Target, root: str) -> None:
        """Notes a leaf for which the source has no tensor."""
        leaf = target.leaf
        is_weight = target.is_parameter or leaf.role == "kernel"
        # PyTorch saves no buffer that a module computes anew, such as a mask.
        is_optional = self._source.is_from_pytorch and not running_statistic(leaf.path)
        if is_optional and not is_weight:
            self._unfilled_buffers.append(target)
        else:
            self._missing[target] = root

    # The tensors that are left over.

    def _unused(self) -> list[str]:
        """The tensors that have no place in the model, and that could matter."""
        used: set[str] = set()
        sliced: set[str] = set()  # the used names, with # for their numbers
        for binding in self._bindings.values():
            used |= binding.used_names
            if self.may_be_deeper:
                for match in binding.matcher.all_matches:
                    sliced.update(pattern_of(piece.name) for piece in match.pieces)
        return [
            name
            for name in self._source.tensors
            if not (name in used or pattern_of(name) in sliced)
            and not self._is_bookkeeping(name)
        ]

    def _is_bookkeeping(self, name: str) -> bool:
        """Whether a tensor is a counter, a mask or an index that our model computes."""
        tensor = self._source.tensors[name]
        if not self._source.is_from_pytorch:
            return _BOOKKEEPING.fullmatch(name) is not None
        is_kernel = tensor.ndim > 1 and name.endswith(("weight", "kernel"))
        if kind_of(tensor.dtype) != "i" or is_kernel:
            return False
        # It may be a buffer of ours under another name, such as a permutation.
        for target in self._unfilled_buffers:
            is_as_large = math.prod(target.leaf.shape) == math.prod(tensor.shape) > 1
            if is_as_large and kind_of(target.leaf.dtype) == "i":
                return False
        return True

    def _is_selected(self, name: str, rules: Sequence[RankedRule]) -> bool:
        """Whether a rule for this source would copy the tensor, if it had a place."""
        paths: list[Segments] = []
        for binding in self._bindings.values():
            for piece in binding.matcher.pieces[name]:
                paths += binding.matcher.names.in_model(piece.path)
        for path in map("/".join, paths):
            # Linen would write layers/3 as layers_3.
            for spelling in (path, re.sub(r"/(\d+)(?=/)", r"_\1", path)):
                if self._wins(spelling, rules):
                    return True
        return False

    def _wins(self, path: str, rules: Sequence[RankedRule]) -> bool:
        """Whether a rule for this source would win a path that the model lacks."""
        for ranked in rules:
            if not path.startswith(ranked.root):
                continue
            selector, relative = ranked.rule.selector, path.removeprefix(ranked.root)
            globs = globs_in(selector)
            is_match = any(compile_glob(glob)(relative) for glob in globs)
            # A selector that tests more than paths might have selected anything.
            if ranked in self._rules and (is_match or not globs):
                return True
            if is_match and isinstance(selector, Glob):
                return False
        # A layer that is copied answers for all that lies in it, such as an adapter.
        modules = [module for module in ancestors(path) if module] or [""]
        keys = {key_of(segments_of(module)) for module in modules}
        return not keys.isdisjoint(self._filled_modules)

    def _left_over(self) -> list[str]:
        """The unused tensors that the error lists."""
        unused = self._unused()
        if self._missing or not unused:  # Then any of them may be what is missing.
            return unused
        claims = itertools.chain.from_iterable(leaf.claims for leaf in self._targets)
        winners = {claim.winner for claim in claims if claim.winner}
        rules = sorted(winners, key=lambda ranked: ranked.rank)
        for binding in self._bindings.values():
            unused = [name for name in unused if name not in binding.tied_copies]
        return [name for name in unused if self._is_selected(name, rules)]

    # The message.

    def error(self) -> str | None:
        """The message for all that doesn't fit, or None if the copy is complete."""
        spare = self._left_over()
        missing = {target.leaf.path: str(target.leaf.shape) for target in self._missing}
        for target, indices in self.missing_layers.items():
            missing[target.leaf.path] = f"in layers {ranges(indices)}"
        shapes = {name: str(self._source.tensors[name].shape) for name in spare}
        sections = {
            "These have no source": _by_layer(missing),
            "Nothing uses these tensors": _by_layer(shapes),
            "These do not fit": self._misfit_lines(),
        }
        lines = [
            f"{title}:{bullets(entries, _MOST_LINES)}"
            for title, entries in sections.items()
            if entries
        ]
        if not lines:
            return None
        source = "The source" if self._source.is_tree else repr(self._source)
        advice = self._advice(spare)
        return "\n".join([f"{source} does not fit the model.", *lines, *advice])

    def _misfit_lines(self) -> list[str]:
        """A line for each problem. Leaves that differ only in numbers share one."""
        paths: dict[tuple[str, str], list[str]] = defaultdict(list)
        names: dict[tuple[str, str], list[str]] = defaultdict(list)
        for target, (tensor_names, problem) in self.misfits.items():
            kind = (pattern_of(target.leaf.path), problem)
            paths[kind].append(target.leaf.path)
            names[kind] += tensor_names
        lines = []
        for kind in paths:
            ours, theirs = (
                ", ".join(folded(side[kind])[:3]) for side in (paths, names)
            )
            origin = "" if theirs == ours else f", from {theirs}"
            lines.append(f"{ours}{origin}: {kind[1]}")
        return lines

    def _advice(self, spare: Sequence[str]) -> list[str]:
        """What the user can do. None of it is a guess that could load wrong values."""
        source, lines = self._source, []
        idle = idle_renames(source.renames, source.plain_tensors)
        if idle:
            lines.append(f"No name has these whole segments to rename: {idle[:5]}.")
        if self._missing and is_shard(source.label):
            return [*lines, "The file is one shard of several. Pass its folder."]
        proven = self._proven_prefix(spare)
        if proven:
            return [*lines, f"The names differ only by a prefix. Pass {proven}."]

        if self._missing and spare:
            lines.append("Where only the names differ, pass rename=.")
            if source.is_from_pytorch:
                lines.append("jinit.port pairs the layers by running both models.")
        if any(target.is_parameter for target in self._missing) or self.missing_layers:
            lines.append("Give what is new another rule first, such as jinit.keep.")
        lacks_head = any("head" in target.leaf.path for target in self._missing)
        if lacks_head and not source.is_tree:
            lines.append(
                "A file may lack a head that is tied to its embedding. To copy the "
                "table into both, rename it to a tuple of the two."
            )
        if not all(target.is_parameter for target in self._missing):
            lines.append(
                "The source lacks statistics or buffers. Pass all of it: the "
                "variables, or (model, state). To keep ours, name them in ignore=."
            )
        if any(running_statistic("/".join(segments_of(name))) for name in spare):
            lines.append("To copy statistics, pass a model that includes its state.")
        if spare:
            lines.append(
                "ignore= leaves out tensors that the result may do without. For a "
                "model with fewer layers, there is resize='slice'."
            )
        if any(problem.endswith("the source") for _, problem in self.misfits.values()):
            lines.append(
                "grow= and resize= adapt other sizes. If jinit has mistaken a stack, "
                "heads or a window in a bare tree, pass inputs=."
            )
        return lines

    def _proven_prefix(self, spare: Sequence[str]) -> str | None:
        """The argument that adds or drops a prefix so that every leaf has a source.

        None unless exactly one does.
        """
        roots = set(self._missing.values())
        if len(roots) != 1 or not spare:
            return None
        root, source, proven = roots.pop(), self._source, []
        present = self._bindings[root].matcher.matches
        needed = [*self._missing, *filter(present.get, present)]

        def fills_all(trial: Checkpoint, at: str) -> bool:
            matches = NameMatcher(trial, self._targets, at).matches
            return all(matches[target] for target in needed)

        for prefix in _commonest_prefixes(spare):
            renames = {**source.renames, prefix: ((),)}
            if fills_all(dataclasses.replace(source, renames=renames), root):
                proven.append(f"rename={ {'.'.join(prefix): ''}!r}")
        our_paths = [target.leaf.path for target in self._missing]
        for prefix in _commonest_prefixes(our_paths):
            if not root and fills_all(source, "/".join(prefix)):
                proven.append(f"at={'/'.join(prefix)!r} to copy_from")
        return proven[0] if len(proven) == 1 else None


def _commonest_prefixes(names: Iterable[str]) -> list[Segments]:
    """The few runs of up to three segments with which most of these names start."""
    counts: Counter[Segments] = Counter()
    for path in map(segments_of, names):
        counts.update(path[:length] for length in range(1, min(len(path), 4)))
    return [prefix for prefix, _ in counts.most_common(_MOST_PREFIXES)]


def _by_layer(notes: dict[str, str]) -> list[str]:
    """Lines that list names with their notes. The leaves of a layer share a line."""
    layers = defaultdict(list)
    for pattern, names in folded_groups(notes):
        first, *others = dict.fromkeys(notes[name] for name in names)
        note = f"{first}..{others[-1]}" if others else first
        in_layer = re.fullmatch(r"(.*[./])([^./{}]+)", pattern)
        layer, leaf = in_layer.groups() if in_layer else (pattern, "")
        layers[layer].append(f"{leaf} {note}")
    lines = []
    for layer, leaves in layers.items():
        more = ", ..." if leaves[_MOST_LINES:] else ""
        lines.append(layer + ", ".join(leaves[:_MOST_LINES]) + more)
    return lines
