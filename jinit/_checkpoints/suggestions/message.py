"""The end of a checkpoint's error: what to pass so that nothing is left over."""

from collections.abc import Collection, Sequence

from jinit._checkpoints.binding import Binding
from jinit._checkpoints.checkpoint import matches
from jinit._checkpoints.files import is_shard
from jinit._checkpoints.names import Renames, Run, key_of, renamed, run_of
from jinit._checkpoints.suggestions.families import Layer
from jinit._checkpoints.suggestions.leftovers import (
    OurLayers,
    spelling,
    their_layers,
    their_tensors,
)
from jinit._checkpoints.suggestions.pairing import MOST_COMPARISONS, Pair, paired
from jinit._checkpoints.suggestions.renaming import Goal, renames_for
from jinit._checkpoints.targets import Target
from jinit._display.folding import folded, pattern_of
from jinit._frameworks.conventions import running_statistic


def _joined(pairs: Sequence[Pair]) -> set[Layer]:
    return {
        layer
        for pair in pairs
        for layers in zip(*(f.members for f in (pair.theirs, *pair.ours)), strict=False)
        for layer in layers
    }


def _pair_up(
    binding: Binding, lacking: Sequence[Target], spare: Sequence[str], adapts: bool
) -> tuple[list[Pair], list[Target], list[str]]:
    """The pairs, and what remains of either side. Layers go before lone tensors."""
    ours, runs = (
        OurLayers(binding),
        [spelling(binding, n) for n in binding.source.tensors],
    )
    theirs = their_layers(binding, spare)
    layers = ours.layers(lacking, any(each.kind == "attention" for each in theirs))
    modules = [run[:-1] for run in runs]
    pairs = paired([*theirs], [*layers], modules, ours.runs, adapts)
    joined = _joined(pairs)
    found = {target for layer in joined for target in layers.get(layer, ())}
    lacking = [each for each in lacking if each not in found]
    # The further layers of a deeper source are spoken for, though still left over.
    taken = {name for p in pairs for each in p.theirs.members for name in theirs[each]}
    lone = their_tensors(binding, [name for name in spare if name not in taken])
    tensors = ours.tensors(lacking)
    pairs += paired([*lone], [*tensors], runs, ours.paths, adapts)
    joined = _joined(pairs)
    found = {tensors[layer] for layer in joined if layer in tensors}
    placed = {name for layer in joined for name in (theirs | lone).get(layer, ())}
    return (
        pairs,
        [each for each in lacking if each not in found],
        [name for name in spare if name not in placed],
    )


def _settled(binding: Binding, renames: Renames) -> list[Goal]:
    """The names that have a place now, which a new rename must not take from them."""
    goals = []
    for name, offers in binding.finder.offers.items():
        run = next((each.spelling for each in offers if each in binding.used), None)
        if run is None or not binding.uses(name):
            continue
        results = renamed(run, renames)
        keys = [frozenset([key_of(each)]) for each in results]
        if len(run) > 1 and all(each[-1:] == run[-1:] for each in results):
            goals.append(Goal(run[:-1], tuple(r[:-1] for r in results), keys, run[-1:]))
        else:
            goals.append(Goal(run, tuple(results), keys))
    return goals


def _occurs(old: Run, runs: Collection[Run]) -> bool:
    return any(run[n : n + len(old)] == old for run in runs for n in range(len(run)))


def _globs(spare: Sequence[str], names: Collection[str]) -> list[str]:
    """Few globs that match these names, and no other."""
    unwanted = dict.fromkeys(spare)

    def options(name: str) -> list[str]:
        run = run_of(name)
        starred = tuple("*" if each.isdecimal() else each for each in run)
        ways = (starred, run)
        modules = [(*way[:n], "**") for n in range(1, len(run)) for way in ways]
        return [".".join(each) for each in (*modules, *ways)]

    kept = (name for name in names if name not in unwanted)
    wanted = {glob for name in kept for glob in (*options(name), f"{name}.**")}
    chosen = (next((g for g in options(n) if g not in wanted), n) for n in unwanted)
    globs = []
    for glob in dict.fromkeys(chosen):
        # A * that stands for a number also matches any other segment.
        is_starred = "*" in run_of(glob)
        hits = [name for name in names if matches(glob, name)] if is_starred else []
        is_safe = all(name in unwanted for name in hits)
        globs += [glob] if is_safe else [name for name in hits if name in unwanted]
    return globs


def _as_written(renames: Renames) -> dict[str, str | tuple[str, ...]]:
    written: dict[str, str | tuple[str, ...]] = {}
    for old, new in renames.items():
        paths = tuple("/".join(each) for each in new)
        written[".".join(old)] = paths if len(paths) > 1 else paths[0]
    return written


def _about_missing(lacking: Sequence[Target], has_spares: bool) -> list[str]:
    lines = []
    if parameters := [each.leaf.path for each in lacking if each.is_parameter]:
        some = ", ".join(folded(parameters)[:3])
        lines.append(
            f"Nothing in the source looks like {some}. Give what is new another rule "
            "first, such as jinit.keep."
        )
    if any(each.leaf.head or "head" in each.leaf.path for each in lacking):
        lines.append(
            "A file may lack a head that is tied to its embedding. To copy the table "
            "into both, rename it to a tuple of the two."
        )
    if not parameters and lacking and not has_spares:
        lines.append("To keep the model's own statistics, ignore '**.running_*'.")
    return lines


def _about_spares(binding: Binding, spare: Sequence[str]) -> list[str]:
    source, lines = binding.source, []
    if not (spare := [name for name in spare if name not in binding.copies]):
        return []
    others = {pattern_of(name) for name in source.tensors.keys() - spare}
    if any(pattern_of(name) in others for name in spare):
        lines.append("For a model with fewer layers, copy_from has resize='slice'.")
    has_statistics = any(not each.is_parameter for each in binding.finder.matches)
    if not has_statistics and any(running_statistic(run_of(n)[-1]) for n in spare):
        lines.append(
            "The tree has no running statistics. Pass the one that holds them: all the "
            "variables, (params, state), or what eqx.nn.make_with_state gives."
        )
    ignore = [*source.ignored, *_globs(spare, source.tensors)]
    return [*lines, f"If the model needs none of what remains, pass ignore={ignore!r}"]


def suggestions(
    binding: Binding, lacking: Sequence[Target], spare: Sequence[str], adapts: bool
) -> list[str]:
    free = [name for name in spare if name not in binding.unclaimed]
    pairs, lacking, remaining = _pair_up(binding, lacking, free, adapts)
    remaining += [name for name in spare if name in binding.unclaimed]
    if lacking and is_shard(binding.source.label):
        lines = ["The file is one shard of several. For all of them, pass its folder."]
    elif len(lacking) * len(remaining) > MOST_COMPARISONS:
        lines = ["Too many are left to compare each with each. Rename some first."]
    else:
        lines = _about_missing(lacking, bool(remaining))
    lines += _about_spares(binding, remaining)
    runs = {each.spelling for own in binding.finder.offers.values() for each in own}
    given = {k: v for k, v in binding.source.renames.items() if _occurs(k, runs)}
    if idle := [".".join(old) for old in binding.source.renames if old not in given]:
        lines.append(f"No name has these whole segments to rename: {idle!r}.")
    if not pairs:
        return lines
    renames = renames_for(pairs, _settled(binding, given), given)
    lines.append("Shapes, names and order suggest the renaming below. Check it.")
    if unsure := [".".join(p.theirs.first.run) for p in pairs if p.is_by_order]:
        lines.append(f"Little but their order places {', '.join(folded(unsure))}.")
    if fused := [".".join(p.theirs.first.run) for p in pairs if len(p.ours) > 1]:
        lines.append(
            f"Nothing confirms the order within {', '.join(folded(fused))}. A tuple "
            "cuts it into consecutive pieces. If they take turns head by head, regroup "
            "them with convert=."
        )
    return [*lines, f"rename={_as_written(renames)!r}"]
