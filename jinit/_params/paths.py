"""Slash-joined paths."""

from collections.abc import Iterable, Iterator
from typing import Any


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


def path_of(keys: Iterable[str]) -> str:
    """Joins keys. Haiku's hold slashes of their own, and "~" for a method."""
    segments = (segment for key in keys for segment in key.split("/"))
    return join(*(segment.removeprefix("~") for segment in segments))


def ancestors(path: str) -> Iterator[str]:
    """The paths above `path`, nearest first, down to the root's empty one."""
    while path:
        path = path.rpartition("/")[0]
        yield path


def key_name(entry: Any) -> str:
    """The name of one entry of a pytree's key path."""
    for field in ("key", "name", "idx"):
        if hasattr(entry, field):
            key = getattr(entry, field)
            return "/".join(map(str, key)) if isinstance(key, tuple) else str(key)
    return str(entry)
