"""YAML through PyYAML's safe loader, with limits and with lines for messages."""

import re
from typing import Any

import yaml

from jinit._config.fields import Pairs, PlacedError
from jinit._config.limits import MAX_BYTES, MAX_DEPTH, too_deep, too_large

_MERGE = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._depth = 0
        self._expanded = 0  # the size so far, with every alias written out
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        line, before = event.start_mark.line + 1, self._expanded
        if self._depth >= MAX_DEPTH and isinstance(event, yaml.CollectionStartEvent):
            raise too_deep(line)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            # An alias inside its own anchor has no size yet, and no end.
            self._expanded += self._sizes.get(id(node), MAX_BYTES + 1)
        else:
            self._expanded += 1 + len(getattr(event, "value", ""))
            self._sizes[id(node)] = self._expanded - before
        if self._expanded > MAX_BYTES:
            raise too_large("expands, through its aliases, past", line)
        return node

    def construct_pairs_with_lines(self, node: Any) -> Pairs:
        found = []
        for key_node, value_node in node.value:
            if key_node.tag != _MERGE:
                key, value = (
                    self.construct_object(n, deep=True) for n in (key_node, value_node)
                )
                found.append((key, value, key_node.start_mark.line + 1))
        for key_node, value_node in node.value:
            if key_node.tag == _MERGE:
                merged = self.construct_object(value_node, deep=True)
                for source in merged if type(merged) is list else [merged]:
                    if not isinstance(source, Pairs):
                        raise PlacedError(
                            "<< can merge only mappings.",
                            line=key_node.start_mark.line + 1,
                        )
                    taken = {str(key) for key, _, _ in found}
                    found += [
                        (*pair, line)
                        for pair, line in zip(source, source.lines, strict=True)
                        if str(pair[0]) not in taken
                    ]
        pairs = Pairs((key, value) for key, value, _ in found)
        pairs.lines = tuple(line for _, _, line in found)
        return pairs


def _as_text(loader: _Loader, node: Any) -> Any:
    return loader.construct_scalar(node)


def _flag(loader: _Loader, node: Any) -> Any:
    return loader.bool_values.get(loader.construct_scalar(node).lower(), node.value)


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_pairs_with_lines)
_Loader.add_constructor("tag:yaml.org,2002:bool", _flag)
# Kept as text until their use is known: YAML 1.1 reads 010 as 8, and 1:30 as 90.
for _kind in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _as_text)


def _advice(error: yaml.MarkedYAMLError, content: bytes) -> str:
    text = f"{error.context} {error.problem}"
    if "constructor" in text:
        return "Tags are not supported: a rules file holds only data."
    if "'\\t'" in text:
        return "Indent with spaces, not tabs."
    if "escape" in text:
        return "Put a regex in single quotes."
    if "single document" in text:
        return "Remove the --- that starts another."
    mark = error.problem_mark or error.context_mark
    line = content.splitlines()[mark.line : mark.line + 1] if mark else []
    if "alias" in text or any(
        re.search(rb"/[{*]|[}*]/", re.sub(rb'".*?"', b"", each)) for each in line
    ):
        return 'A glob with * or braces needs quotes, as in match: "**/kernel".'
    return "Check the indentation, the brackets, and the space after each colon."


def parse(content: bytes) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise PlacedError(
            f"Invalid YAML: {problem}. {_advice(error, content)}",
            f"column {mark.column + 1}" if mark else "",
            mark.line + 1 if mark else None,
        ) from None
    except yaml.YAMLError as error:
        raise ValueError(
            f"Invalid YAML: {str(error).splitlines()[0]}. Save it as UTF-8."
        ) from None


def render(data: dict[str, Any]) -> str:
    """One rule a line."""
    lines = [
        yaml.safe_dump(
            rule,
            default_flow_style=True,
            sort_keys=False,
            allow_unicode=True,
            width=MAX_BYTES,
        )
        for rule in data["rules"]
    ]
    listed = "\n" + "".join(f"  - {line}" for line in lines) if lines else " []\n"
    return f"version: {data['version']}\nrules:{listed}"
