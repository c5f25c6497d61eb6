"""What the adapters have seen of a model's layers."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from jinit._core.geometry import Shape, without_axes
from jinit._params.infer import CustomParam
from jinit._params.spec import ModuleRules, Spec, stack_candidates

# The shape that a layer created, and what that layer makes of it.
SeenParam: TypeAlias = tuple[Shape, Spec | CustomParam]


@dataclasses.dataclass
class LayerRecord:
    # Reads a module that holds its parameters, where an init builds one on its way.
    read_module: Callable[[object], dict[str, SeenParam]]
    seen: dict[str, SeenParam] = dataclasses.field(default_factory=dict)
    # By the identity of a finished array, which is held so that it keeps that identity.
    arrays: dict[int, tuple[object, SeenParam]] = dataclasses.field(
        default_factory=dict
    )
    rules: list[ModuleRules] = dataclasses.field(default_factory=list)
    stack_axes: dict[str, Shape] = dataclasses.field(default_factory=dict)
    # By the path of a weight norm's magnitude, the kernel's axes that it runs along.
    feature_axes: dict[str, Shape] = dataclasses.field(default_factory=dict)
    libraries: set[str] = dataclasses.field(default_factory=set)  # whose layers ran

    def add(self, path: str, shape: Shape, meaning: Spec | CustomParam) -> None:
        """The innermost call ends first, and it alone sees one layer of a stack."""
        self.seen.setdefault(path, (shape, meaning))

    def follow(self, leaves: Iterable[tuple[str, object]]) -> None:
        """Finds a model's parameters again where it became part of a larger tree."""
        for path, array in leaves:
            if id(array) in self.arrays:
                _, self.seen[path] = self.arrays[id(array)]
        self.arrays.clear()

    def candidates(self, path: str, stored: Shape) -> list[Shape]:
        """The stack axes that could turn the created shape into the stored one."""
        if path not in self.seen:
            return []
        choices = stack_candidates(stored, self.seen[path][0])
        probed = self.stack_axes.get(path)
        return [probed] if probed is not None and probed in choices else choices

    def meanings(self, shapes: Mapping[str, Shape]) -> dict[str, Spec | CustomParam]:
        found: dict[str, Spec | CustomParam] = {}
        for path, stored in shapes.items():
            for axes in self.candidates(path, stored)[:1]:
                found[path] = _in_stack(self.seen[path][1], axes, len(stored))
        return found


def _in_stack(
    meaning: Spec | CustomParam, axes: Shape, rank: int
) -> Spec | CustomParam:
    """`meaning` with stack axes around those that it has."""
    if not axes:
        return meaning
    inner = meaning if isinstance(meaning, CustomParam) else meaning.weight
    others = without_axes(tuple(range(rank)), axes)
    axes = tuple(sorted((*axes, *(others[axis] for axis in inner.stack_axes))))
    if isinstance(meaning, CustomParam):
        return meaning._replace(stack_axes=axes)
    return meaning.with_weight(stack_axes=axes)
