"""A finding, and the words that several share."""

from typing import NamedTuple

AUTO = "rules=jinit.recipes.auto()"


class Finding(NamedTuple):
    position: int  # of the row where it starts
    kind: str
    message: str
    is_doubtful: bool = False  # then it is only a note
