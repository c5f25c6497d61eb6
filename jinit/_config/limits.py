"""Bounds on a rules file, so that a hostile or broken one fails at once."""

from typing import Any

from jinit._config.fields import PlacedError, entries, is_list, is_mapping

MAX_BYTES = 2**20
MAX_DEPTH = 32


def too_large(how: str = "is larger than", line: int | None = None) -> PlacedError:
    return PlacedError(
        f"The file {how} 1 MiB, the limit for rules. Use globs, or split it.", line=line
    )


def too_deep(line: int | None = None) -> PlacedError:
    return PlacedError(
        f"The file nests more than {MAX_DEPTH} deep, the limit for rules. Flatten it.",
        line=line,
    )


def check_depth(data: Any, depth: int = 1) -> None:
    if is_mapping(data) or is_list(data):
        if depth > MAX_DEPTH:
            raise too_deep()
        for item in data if is_list(data) else (value for _, value, _ in entries(data)):
            check_depth(item, depth + 1)
