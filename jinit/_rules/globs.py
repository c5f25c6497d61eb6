"""Globs over slash-joined paths."""

import fnmatch
import functools
import re
from collections.abc import Callable, Sequence

_INNERMOST_BRACES = re.compile(r"\{([^{}]*)\}")
_MOST_ALTERNATIVES = 4096


def _alternatives(pattern: str) -> list[str]:
    done, pending = [], [pattern]
    while pending:
        text = pending.pop()
        if braces := _INNERMOST_BRACES.search(text):
            before, after = text[: braces.start()], text[braces.end() :]
            pending += [before + each.strip() + after for each in braces[1].split(",")]
        elif "{" in text or "}" in text:
            raise ValueError(f"The braces of {pattern!r} don't pair up. Write {{a,b}}.")
        else:
            done.append(text)
        if len(done) + len(pending) > _MOST_ALTERNATIVES:
            raise ValueError(
                f"{pattern[:80]!r} has over {_MOST_ALTERNATIVES} alternatives. "
                "Use * for some."
            )
    return list(dict.fromkeys(done))


def _segments(pattern: str) -> list[Callable[[str], object] | None]:
    """A test for each segment, and None for `**`."""
    segments = pattern.split("/")
    if any("**" in each and each != "**" for each in segments):
        raise ValueError(
            f"In {pattern!r}, ** must be a whole segment, as in '**/kernel' or "
            "'encoder/**'. Within a segment, write a single *."
        )
    # Only * is special. fnmatch's translation of it doesn't backtrack.
    literal = (re.sub(r"[\[?]", r"[\g<0>]", each) for each in segments)
    return [
        None if s == "**" else re.compile(fnmatch.translate(s)).match for s in literal
    ]


def _matches(
    tests: Sequence[Callable[[str], object] | None], names: Sequence[str]
) -> bool:
    # Only the latest ** ever needs to take more, so this never backtracks far.
    test = name = 0
    retry: tuple[int, int] | None = None
    while name < len(names):
        if test < len(tests) and (accepts := tests[test]) is None:
            test += 1
            retry = (test, name)
        elif test < len(tests) and accepts and accepts(names[name]):
            test, name = test + 1, name + 1
        elif retry is None:
            return False
        else:
            test, name = retry = (retry[0], retry[1] + 1)
    return not any(tests[test:])


@functools.lru_cache(maxsize=4096)
def compile_glob(pattern: str) -> Callable[[str], bool]:
    options = [_segments(each) for each in _alternatives(pattern)]

    def matches(path: str) -> bool:
        names = path.split("/")
        return any(_matches(tests, names) for tests in options)

    return matches
