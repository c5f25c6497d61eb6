"""What to write instead of a path or a selector that matches nothing."""

import difflib
import heapq
import re
from collections.abc import Iterable, Sequence

from jinit._params.param import Param, context_of
from jinit._rules.globs import compile_glob
from jinit._rules.selectors import Selector, globs_in

_SHORTLIST = 20
HOW_TO_READ = (
    "Pass inputs: init(key, Net, inputs=(x,)), or layers=jinit.describe(model, x). "
    "Haiku and plain functions need forward= too."
)


def nearest_paths(
    words: str, paths: Iterable[str], count: int, cutoff: float = 0
) -> list[str]:
    """The paths that are most like `words`, as a whole or at either end."""
    segments = words.count("/") + 1
    pairs = {words[n : n + 2] for n in range(len(words))}

    def shared_pairs(path: str) -> tuple[int, int]:
        return sum(map(path.__contains__, pairs)), -len(path)

    def likeness(path: str) -> float:
        names = path.split("/")
        ends = (path, "/".join(names[-segments:]), "/".join(names[:segments]))
        return max(difflib.SequenceMatcher(None, words, end).ratio() for end in ends)

    # difflib would take seconds on all the paths of a large model.
    shortlist = heapq.nlargest(_SHORTLIST, paths, key=shared_pairs)
    best = heapq.nlargest(count, shortlist, key=likeness)
    return [path for path in best if likeness(path) >= cutoff]


def _first_match(glob: str, paths: Iterable[str]) -> str | None:
    literal = max(re.split(r"\{.*\}|[*/]", glob), key=len)
    return next(filter(compile_glob(glob), (p for p in paths if literal in p)), None)


def _respellings(glob: str) -> list[str]:
    unwrapped = glob.removeprefix("params/").removesuffix("/value").strip("/")
    slashed = unwrapped.replace(".", "/")
    deep = re.sub(r"(?<![^/])\*(?![^/])", "**", slashed)
    below, anywhere = f"{slashed}/**", f"**/{slashed}"
    return [unwrapped, slashed, below, deep, anywhere, f"{anywhere}/**"]


def advice(selector: Selector, parts: Sequence[Param], state: Sequence[str]) -> str:
    """`state` has the paths of the tree's arrays that are no parameters."""
    paths = list(dict.fromkeys(part.path for part in parts))
    missing = [glob for glob in globs_in(selector) if not _first_match(glob, paths)]
    for glob in missing:
        if path := _first_match(glob, state):
            return f"{path!r} exists, but is state rather than a parameter."
    if not paths:
        return "The tree has no parameters."
    if not missing:
        kinds = sorted({f"{part.layer} {part.role}" for part in parts})
        found = f"The tree has: {', '.join(kinds)}; at paths such as {paths[0]!r}."
        if any(map(context_of, parts)):
            return found
        return f"{found} The model's computation would tell more. {HOW_TO_READ}"
    for guess in _respellings(missing[0]):
        if path := _first_match(guess, paths):
            return f"Did you mean {guess!r}, which matches {path!r}?"
    nearest = nearest_paths(missing[0].replace("*", "").strip("/"), paths, 3)
    return f"The nearest paths are {', '.join(map(repr, nearest))}."
