"""What to tell a user whose selector matches nothing, or lacks the forward pass."""

import dataclasses
import difflib
import heapq
import re
from collections.abc import Iterable, Sequence

from jinit._params.param import Param, context_of
from jinit._rules.globs import compile_glob
from jinit._rules.selectors import Selector, globs_in

_SHORTLIST_LENGTH = 20
HOW_TO_READ = (
    "Pass inputs=(x,), or layers=jinit.describe(model, x). A tree that can't be called "
    "needs forward= beside its inputs, such as forward=net.apply."
)


@dataclasses.dataclass(frozen=True, repr=False)
class NeedsComputation(Selector):
    """Matches as `selector` does. It is an error if no forward pass was traced."""

    selector: Selector
    need: str  # what the recipe reads there
    instead: str = ""  # the arguments that would do as well

    def __call__(self, param: Param) -> bool:
        return self.selector(param)

    def __repr__(self) -> str:
        return repr(self.selector)

    def complaint(self, recipe: str) -> str:
        """The message of that error, for the recipe of this name."""
        way_out = f" Or give the recipe {self.instead}." if self.instead else ""
        return (
            f"recipes.{recipe} reads {self.need} from the model's computation, which "
            f"is not known here. {HOW_TO_READ}{way_out}"
        )


def nearest_paths(
    words: str, paths: Iterable[str], count: int, cutoff: float = 0
) -> list[str]:
    """Up to `count` paths that are most like `words`, as a whole or at either end.

    Likeness runs from 0 to 1, and paths below `cutoff` are left out.
    """
    segment_count = words.count("/") + 1
    letter_pairs = {words[start : start + 2] for start in range(len(words))}

    def rough_likeness(path: str) -> tuple[int, int]:
        shared_pairs = [pair for pair in letter_pairs if pair in path]
        return len(shared_pairs), -len(path)

    def likeness(path: str) -> float:
        segments = path.split("/")
        start = "/".join(segments[:segment_count])
        end = "/".join(segments[-segment_count:])
        return max(
            difflib.SequenceMatcher(None, words, text).ratio()
            for text in (path, start, end)
        )

    # difflib would take seconds on all the paths of a large model.
    shortlist = heapq.nlargest(_SHORTLIST_LENGTH, paths, key=rough_likeness)
    nearest = heapq.nlargest(count, shortlist, key=likeness)
    return [path for path in nearest if likeness(path) >= cutoff]


def _first_match(glob: str, paths: Iterable[str]) -> str | None:
    """The first path that the glob matches, if any does."""
    # Looking for the glob's longest plain text first rules out most paths quickly.
    plain_text = max(re.split(r"\{.*\}|[*/]", glob), key=len)
    candidates = (path for path in paths if plain_text in path)
    return next(filter(compile_glob(glob), candidates), None)


def _respellings(glob: str) -> list[str]:
    """The glob with each of the usual mistakes mended, the likeliest first."""
    unwrapped = glob.removeprefix("params/").removesuffix("/value").strip("/")
    slashed = unwrapped.replace(".", "/")
    segments = ["**" if segment == "*" else segment for segment in slashed.split("/")]
    return [
        unwrapped,
        slashed,
        f"{slashed}/**",
        "/".join(segments),
        f"**/{slashed}",
        f"**/{slashed}/**",
    ]


def advice(selector: Selector, parts: Sequence[Param], state: Sequence[str]) -> str:
    """A hint on why the selector matches none of the parts, and what would.

    `state` has the paths of the tree's arrays that are not parameters.
    """
    paths = list(dict.fromkeys(part.path for part in parts))
    unmatched = [glob for glob in globs_in(selector) if not _first_match(glob, paths)]
    for glob in unmatched:
        path = _first_match(glob, state)
        if path:
            return f"{path!r} exists, but is state rather than a parameter."
    if not paths:
        return "The tree has no parameters."

    if not unmatched:
        # The globs are fine, so a condition such as role= is what failed.
        kinds = sorted({f"{part.layer} {part.role}" for part in parts})
        contents = f"The tree has: {', '.join(kinds)}; at paths such as {paths[0]!r}."
        if any(map(context_of, parts)):
            return contents
        return f"{contents} The model's computation would tell more. {HOW_TO_READ}"

    for guess in _respellings(unmatched[0]):
        path = _first_match(guess, paths)
        if path:
            return f"Did you mean {guess!r}, which matches {path!r}?"
    nearest = nearest_paths(unmatched[0].replace("*", "").strip("/"), paths, 3)
    return f"The nearest paths are {', '.join(map(repr, nearest))}."
