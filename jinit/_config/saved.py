"""The rules of a saved plan, to and from data.

An item is `{paths: [...], init: ..., layout: ...}`. With `parts` in place of `init` it
lists a scheme for each part, and with `statistics` in place of `paths` it says what
running statistics restart at.

A layout is written field by field, so the names of the fields of `LeafLayout`,
`Geometry`, `Fused` and `Magnitude` belong to the format. A new field needs a default.
"""

import dataclasses
import math
import types
import typing
from typing import Any

from jinit._config.fields import (
    Fields,
    as_data,
    as_flag,
    as_number,
    brief,
    find_entry,
    is_list,
    read_items,
)
from jinit._config.schemes import read_scheme, write_action
from jinit._core.arguments import freeze
from jinit._core.geometry import Geometry, without_axes
from jinit._display.folding import natural
from jinit._params.spec import Spec, cuts_of
from jinit._rules.actions import PerParam
from jinit._rules.rules import Rule
from jinit._rules.saved import LeafLayout, SavedPaths, by_part

_KEYS = ("paths", "statistics", "init", "parts", "layout")
# These fields of a `Geometry` are the same for every whole leaf of a tree.
_IMPLIED = {"in_tree": True, "sections": ()}
_DESCRIPTIONS = {int: "a whole number", float: "a number", str: "text"}


def _read_as(data: Any, annotation: Any) -> Any:
    """Reads `data` as a value of the type `annotation`."""
    if isinstance(annotation, types.UnionType):  # always `X | None`
        return None if data is None else _read_as(data, typing.get_args(annotation)[0])
    if dataclasses.is_dataclass(annotation):
        return _read_record(data, annotation)
    if typing.get_origin(annotation) is tuple:
        return _read_tuple(data, typing.get_args(annotation))
    if annotation is bool:
        return as_flag(data)
    value = data if annotation is str else as_number(data)
    if annotation is float and isinstance(value, int):
        return value
    if not isinstance(value, annotation):
        expected = _DESCRIPTIONS[annotation]
        raise ValueError(f"Expected {expected}, but found {brief(data)}.")
    return value


def _read_tuple(data: Any, annotations: tuple[Any, ...]) -> tuple[Any, ...]:
    """A list as a tuple, given the annotations in the brackets of `tuple[...]`."""
    if not is_list(data):
        raise ValueError(f"Expected a list, but found {brief(data)}.")
    if annotations[-1] is Ellipsis:
        annotations = annotations[:1] * len(data)
    if len(data) != len(annotations):
        raise ValueError(f"Expected {len(annotations)} items, but found {len(data)}.")
    return tuple(map(_read_as, data, annotations))


def _read_record(data: Any, record_type: Any) -> Any:
    """A dataclass from a mapping of its fields. Those with defaults may be left out."""
    annotations = typing.get_type_hints(record_type)
    names = [name for name in annotations if name not in _IMPLIED]
    fields = Fields(data, names, f"{{{names[0]}: ...}}")
    values = {name: fields.read(name, _read_as, annotations[name]) for name in fields}
    for field in dataclasses.fields(record_type):
        if field.name in _IMPLIED:
            values[field.name] = _IMPLIED[field.name]
        elif field.default is dataclasses.MISSING and field.name not in values:
            raise ValueError(f"The key {field.name!r} is missing. Save the plan again.")
    return record_type(**values)


def _write_value(value: Any) -> Any:
    """A field as data. A dataclass becomes a mapping of what is not at its default."""
    if not dataclasses.is_dataclass(value):
        return as_data(freeze(value))
    data = {}
    for field in dataclasses.fields(value):
        content = getattr(value, field.name)
        if field.name not in _IMPLIED and content != field.default:
            data[field.name] = _write_value(content)
    return data


def _has_its_axes(weight: Geometry) -> bool:
    """Whether each axis that a weight or its kernel names is one of its shape's."""
    if weight.kernel is not None and not _has_its_axes(weight.kernel):
        return False
    named = (*(weight.in_axes or ()), *(weight.out_axes or ()), *weight.batch_axes)
    return set(named) <= set(range(len(weight.shape)))


def _count_parts(layout: LeafLayout) -> int:
    """How many parts a leaf of this layout has. It raises if the sizes disagree."""
    weight = layout.weight
    mismatch = ValueError("The layout's axes and sizes disagree. Save the plan again.")
    if without_axes(layout.shape, weight.stack_axes) != weight.shape:
        raise mismatch
    if not _has_its_axes(weight) or (layout.rows and not weight.in_axes):
        raise mismatch
    if not set(weight.stack_axes) <= set(range(len(layout.shape))):
        raise mismatch
    count = max(math.prod(layout.shape[axis] for axis in weight.stack_axes), 1)
    for cut in cuts_of(layout.imposed_on(Spec("other", "other", weight))):
        if weight.shape[cut.axis : cut.axis + 1] != (sum(cut.lengths),):
            raise mismatch
        count *= len(cut.sizes)
    return count


def _read_parts(data: Any, count: int) -> PerParam:
    """The action for a list of `count` schemes, one for each part of a leaf."""
    if not is_list(data) or len(data) != count:
        raise ValueError(
            f"Expected a list of {count} schemes, one for each part of the layout."
        )
    return by_part(read_items(data, read_scheme))


def is_saved_item(data: Any) -> bool:
    """Whether an item of a file's list comes from a saved plan."""
    return any(find_entry(data, key) for key in ("paths", "statistics"))


def read_saved_rule(data: Any) -> Rule:
    """The rule that an item of a saved plan stands for."""
    fields = Fields(data, _KEYS, "{paths: [head/bias], init: zeros}")
    allowed = (
        {"paths", "init"},
        {"paths", "init", "layout"},
        {"paths", "parts", "layout"},
        {"statistics", "init"},
    )
    if set(fields) not in allowed:
        raise ValueError(
            f"The keys {', '.join(fields)} make no entry of a saved plan. It has paths "
            "and init; or paths, layout and init or parts; or statistics and init."
        )
    are_statistics = "statistics" in fields
    paths_key = "statistics" if are_statistics else "paths"
    paths = fields.read(paths_key, _read_as, tuple[str, ...])

    layout, count = None, 1
    if "layout" in fields:
        layout = fields.read("layout", _read_record, LeafLayout)
        count = _count_parts(layout)

    selector = SavedPaths(frozenset(paths), layout, are_statistics)
    if "parts" in fields:
        return Rule(selector, fields.read("parts", _read_parts, count), optional=True)
    return Rule(selector, fields.read("init", read_scheme), optional=True)


def write_saved_rule(selector: SavedPaths, action: Any) -> dict[str, Any]:
    """The item for a rule of a saved plan."""
    paths_key = "statistics" if selector.are_statistics else "paths"
    item: dict[str, Any] = {paths_key: sorted(sorted(selector.paths), key=natural)}
    if isinstance(action, PerParam):
        schemes: Any = action.arguments[0]
        item["parts"] = list(map(write_action, schemes))
    else:
        item["init"] = write_action(action)
    if selector.layout is not None:
        item["layout"] = _write_value(selector.layout)
    return item
