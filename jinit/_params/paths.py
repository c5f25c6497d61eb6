"""Paths such as "blocks/3/attn/kernel". A leaf's random key derives from its path."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax


def join(*parts: str) -> str:
    """Joins the parts with slashes, and skips the empty ones."""
    return "/".join(part for part in parts if part)


def path_of(keys: Iterable[str]) -> str:
    """Joins a tree's keys, without the "~" by which Haiku marks a module's method."""
    segments = "/".join(keys).split("/")
    return join(*(segment.removeprefix("~") for segment in segments))


def parent_of(path: str) -> str:
    """The path without its last name: "attn/query" for "attn/query/kernel"."""
    return path.rpartition("/")[0]


def last_name(path: str) -> str:
    return path.rpartition("/")[2]


def ancestors(path: str) -> Iterator[str]:
    """The paths above `path`, nearest first, down to the root's empty one."""
    while path:
        path = parent_of(path)
        yield path


def children_of(node: Any) -> list[tuple[str, Any]] | None:
    """The names and values one level below a pytree's node. None if it is a leaf."""
    entries = jax.tree.leaves_with_path(node, lambda child: child is not node)
    if entries and not entries[0][0]:
        return None
    return [(key_name(path[0]), child) for path, child in entries]


def key_name(entry: Any) -> str:
    """The name of one entry of a pytree's key path.

    `jax.tree_util.keystr` won't do. It prints a flattened dict's key ("a", "b") as a
    tuple, where the nested dict has "a/b", and a library's own class of entry whole.
    """
    for field in ("key", "name", "idx"):
        if hasattr(entry, field):
            return name_of_key(getattr(entry, field))
    return str(entry)


def name_of_key(key: object) -> str:
    """A dict's key or a list's index as a part of a path. A tuple is several parts."""
    return "/".join(map(str, key)) if isinstance(key, tuple) else str(key)
