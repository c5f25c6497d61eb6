"""YAML through PyYAML's safe loader, changed where that would misread a rules file.

As it comes, it keeps only the last of two equal keys, forgets line numbers, reads 010
as 8 and 1:30 as 90, and lets a few hundred bytes of aliases stand for gigabytes.
"""

import re
from typing import Any

import yaml

from jinit._config import limits
from jinit._config.fields import FileEntry, FileMapping, PlacedError

_TAG = "tag:yaml.org,2002:"
_GLOB_ADVICE = 'A glob with * or braces needs quotes, as in match: "**/kernel".'
# What to do, by a phrase in PyYAML's message.
_ADVICE = {
    "constructor": "Tags are not supported: a rules file holds only data.",
    "'\\t'": "Indent with spaces, not tabs.",
    "escape": "Put a regex in single quotes.",
    "single document": "Remove the --- that starts another.",
    "alias": _GLOB_ADVICE,
}


class _Loader(yaml.SafeLoader):
    """A safe loader that enforces the limits on depth and size as it parses."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._depth = 0
        self._size = 0  # of the file so far, with every alias written out
        self._node_sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Parses one value, and stops as soon as the file is past a limit."""
        event = self.peek_event()  # type: ignore[no-untyped-call]
        line = event.start_mark.line + 1
        opens_a_level = isinstance(event, yaml.CollectionStartEvent)
        if opens_a_level and self._depth >= limits.MAX_DEPTH:
            raise PlacedError(limits.TOO_DEEP, line=line)

        size_before = self._size
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1

        if isinstance(event, yaml.AliasEvent):
            # An alias inside its own anchor has no size yet, and would never end.
            self._size += self._node_sizes.get(node, limits.MAX_BYTES + 1)
        else:
            self._size += 1 + len(getattr(event, "value", ""))
            self._node_sizes[node] = self._size - size_before
        if self._size > limits.MAX_BYTES:
            raise PlacedError(limits.EXPANDS_TOO_FAR, line=line)
        return node


def _construct_mapping(loader: _Loader, node: Any) -> FileMapping:
    """A mapping's own entries, and then those that `<<` adds under other keys."""
    entries, merged = [], []
    for key_node, value_node in node.value:
        line = key_node.start_mark.line + 1
        value = loader.construct_object(value_node, deep=True)
        if key_node.tag != _TAG + "merge":
            key = loader.construct_object(key_node, deep=True)
            entries.append(FileEntry(key, value, line))
            continue
        sources = value if isinstance(value, list) else [value]
        if not all(isinstance(source, FileMapping) for source in sources):
            raise PlacedError("<< can merge only mappings.", line=line)
        merged += sources
    for source in merged:
        taken = {str(entry.key) for entry in entries}
        entries += [entry for entry in source.entries if str(entry.key) not in taken]
    return FileMapping(entries)


def _construct_flag(loader: _Loader, node: Any) -> Any:
    """True or False, or the text if it is neither, where PyYAML raises a KeyError."""
    return loader.bool_values.get(loader.construct_scalar(node).lower(), node.value)


_Loader.add_constructor(_TAG + "map", _construct_mapping)
_Loader.add_constructor(_TAG + "bool", _construct_flag)
# These stay text until their use is known.
for _kind in ("int", "float", "timestamp"):
    _Loader.add_constructor(
        _TAG + _kind, yaml.SafeLoader.yaml_constructors[_TAG + "str"]
    )


def _advice(problem: str, faulty_line: bytes) -> str:
    """How to mend what PyYAML reports as `problem`."""
    for phrase, advice in _ADVICE.items():
        if phrase in problem:
            return advice
    unquoted = re.sub(rb'".*?"', b"", faulty_line)
    if re.search(rb"/[{*]|[}*]/", unquoted):
        return _GLOB_ADVICE
    return "Check the indentation, the brackets, and the space after each colon."


def parse(content: bytes) -> Any:
    """A file's data, with each mapping as a `FileMapping` and each number as text."""
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        mark: Any = error.problem_mark or error.context_mark
        problem = ", ".join(filter(None, (error.context, error.problem)))
        # A slice, since the mark may be past the last line.
        faulty_line = b"".join(content.splitlines()[mark.line : mark.line + 1])
        raise PlacedError(
            f"Invalid YAML: {problem}. {_advice(problem, faulty_line)}",
            f"column {mark.column + 1}",
            mark.line + 1,
        ) from None
    except yaml.YAMLError as error:
        raise ValueError(
            f"Invalid YAML: {str(error).splitlines()[0]}. Save it as UTF-8."
        ) from None


def render(data: dict[str, Any]) -> str:
    """The text of a rules file, with one rule a line."""
    text = f"version: {data['version']}\n"
    text += "rules:\n" if data["rules"] else "rules: []\n"
    for rule in data["rules"]:
        text += "  - " + yaml.safe_dump(
            rule,
            default_flow_style=True,
            sort_keys=False,
            allow_unicode=True,
            width=limits.MAX_BYTES,
        )
    return text
