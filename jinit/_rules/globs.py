"""Globs over slash-joined paths, in which only `*`, `**` and braces are special.

`wcmatch` does the matching. It is made for file names, so it treats a segment that is
empty or starts with a dot specially. A path's segment can be any dict key, so each gets
a letter in front, in the glob and in the path alike.
"""

import functools
import re
from collections.abc import Callable

_INNERMOST_BRACES = re.compile(r"\{([^{}]*)\}")
_MAX_ALTERNATIVES = 4096


def _expand_braces(pattern: str) -> list[str]:
    """The globs that a pattern stands for: "a/{b,c}" gives "a/b" and "a/c".

    `wcmatch` follows the shell, where "{a, b}" doesn't match "b", "{a}" doesn't match
    "a", and an unpaired brace is no error.
    """
    expanded, pending = [], [pattern]
    while pending:
        text = pending.pop()
        braces = _INNERMOST_BRACES.search(text)
        if braces:
            before, after = text[: braces.start()], text[braces.end() :]
            pending += [before + word.strip() + after for word in braces[1].split(",")]
        elif "{" in text or "}" in text:
            raise ValueError(f"The braces of {pattern!r} don't pair up. Write {{a,b}}.")
        else:
            expanded.append(text)
        if len(expanded) + len(pending) > _MAX_ALTERNATIVES:
            raise ValueError(
                f"{pattern[:80]!r} has over {_MAX_ALTERNATIVES} alternatives. "
                "Use * for some."
            )
    return expanded


def _for_wcmatch(pattern: str) -> str:
    """A glob without braces, with each segment marked and only its stars special."""
    segments = []
    for segment in pattern.split("/"):
        if segment == "**":
            segments.append(segment)
        elif "**" in segment:
            raise ValueError(
                f"In {pattern!r}, ** must be a whole segment, as in '**/kernel' or "
                "'encoder/**'. Within a segment, write a single *."
            )
        else:
            segments.append("x" + re.sub(r"[\[?\\]", r"\\\g<0>", segment))
    return "/".join(segments)


@functools.lru_cache(maxsize=4096)
def compile_glob(pattern: str) -> Callable[[str], bool]:
    """A function that tells whether a whole path matches the glob."""
    from wcmatch import glob

    alternatives = [_for_wcmatch(text) for text in _expand_braces(pattern)]
    flags = glob.GLOBSTAR | glob.FORCEUNIX
    matcher = glob.compile(alternatives, flags=flags, limit=_MAX_ALTERNATIVES)
    # With the slash at the end, "a/**" matches "a" itself.
    return lambda path: matcher.match("x" + path.replace("/", "/x") + "/")
