"""Bounds on a rules file, so that a hostile or broken one fails at once."""

from typing import Any

from jinit._config.fields import entries, is_list, is_mapping

MAX_BYTES = 2**20
MAX_DEPTH = 32

_SIZE_LIMIT = "1 MiB, the limit for rules. Use globs, or split it."
TOO_LARGE = f"The file is larger than {_SIZE_LIMIT}"
EXPANDS_TOO_FAR = f"The file expands, through its aliases, past {_SIZE_LIMIT}"
TOO_DEEP = (
    f"The file nests more than {MAX_DEPTH} deep, the limit for rules. Flatten it."
)


def check_depth(data: Any, depth: int = 1) -> None:
    """Refuses lists and mappings that nest more than `MAX_DEPTH` deep."""
    if is_mapping(data):
        data = [entry.value for entry in entries(data)]
    if is_list(data):
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        for item in data:
            check_depth(item, depth + 1)
