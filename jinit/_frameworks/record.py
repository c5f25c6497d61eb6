"""What the adapters have seen of a model's layers while its init ran.

A layer sees its parameter's shape at the moment of creation. `scan` and `vmap` may add
axes afterwards, so the difference between that shape and the stored one is a stack.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from jinit._core.geometry import Shape, other_axes
from jinit._params.infer import CustomParam
from jinit._params.spec import ModuleRules, Spec, stack_candidates

# A stock layer says what its parameter is. Of any other module, less is known.
Meaning: TypeAlias = Spec | CustomParam


class SeenParam(NamedTuple):
    """A parameter as its layer created it."""

    shape: Shape
    meaning: Meaning


def rules_of_module(module: Any, path: str) -> dict[str, ModuleRules]:
    """`{path: the module's init_rules()}`, or nothing if it has no such method."""
    if not hasattr(type(module), "init_rules"):
        return {}
    return {path: ModuleRules(path, type(module).__name__, module.init_rules())}


@dataclasses.dataclass
class LayerRecord:
    """What was seen in one call of an init. All dicts but `arrays` go by path."""

    # Reads a module that holds its parameters, where an init builds one on its way.
    read_module: Callable[[object], dict[str, SeenParam]]
    is_applying: bool = False  # a forward pass is watched in place of the init
    seen: dict[str, SeenParam] = dataclasses.field(default_factory=dict)
    # By the id of a finished array. The array is held, so that its id is not reused.
    arrays: dict[int, tuple[Any, SeenParam]] = dataclasses.field(default_factory=dict)
    rules: dict[str, ModuleRules] = dataclasses.field(default_factory=dict)
    # Stack axes that an adapter has found out, where shapes allow several.
    stack_axes: dict[str, Shape] = dataclasses.field(default_factory=dict)
    # For a weight norm's magnitude, the kernel's axes that it runs along.
    feature_axes: dict[str, Shape] = dataclasses.field(default_factory=dict)
    libraries: set[str] = dataclasses.field(default_factory=set)  # whose layers ran

    def follow(self, leaves: Iterable[tuple[str, object]]) -> None:
        """Finds parameters again by identity, where the init has put them elsewhere.

        `leaves` are the paths and arrays of the tree that the init returned.
        """
        for path, array in leaves:
            if id(array) in self.arrays:
                _, self.seen[path] = self.arrays[id(array)]
        self.arrays.clear()

    def possible_stacks(self, path: str, stored: Shape) -> list[Shape]:
        """The stack axes that could turn the created shape into the stored one."""
        if path not in self.seen:
            return []
        candidates = stack_candidates(stored, self.seen[path].shape)
        if self.stack_axes.get(path) in candidates:
            return [self.stack_axes[path]]
        return candidates

    def meanings(self, shapes: Mapping[str, Shape]) -> dict[str, Meaning]:
        """What each stored parameter is, if a layer was seen to create it."""
        meanings = {}
        for path, stored in shapes.items():
            stacks = self.possible_stacks(path, stored)
            if stacks:
                meanings[path] = _in_stack(self.seen[path].meaning, stacks[0], stored)
        return meanings


def _in_stack(meaning: Meaning, outer_axes: Shape, stored: Shape) -> Meaning:
    """`meaning` with more stack axes, around those that it may have already."""
    if not outer_axes:
        return meaning
    inner = meaning if isinstance(meaning, CustomParam) else meaning.weight
    created_axes = other_axes(len(stored), outer_axes)
    inner_axes = tuple(created_axes[axis] for axis in inner.stack_axes)
    stack_axes = tuple(sorted(outer_axes + inner_axes))
    if isinstance(meaning, CustomParam):
        return meaning._replace(stack_axes=stack_axes)
    return meaning.with_weight(stack_axes=stack_axes)
