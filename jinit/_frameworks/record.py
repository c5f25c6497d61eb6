"""What the adapters have seen of a model's layers."""

import dataclasses
from collections.abc import Mapping

from jinit._core.geometry import Shape
from jinit._params.infer import Custom
from jinit._params.spec import ModuleRules, Spec, stack_candidates


@dataclasses.dataclass
class Record:
    # For each path: the shape that its layer created, and what that layer makes of it.
    seen: dict[str, tuple[Shape, Spec | Custom]] = dataclasses.field(
        default_factory=dict
    )
    rules: list[ModuleRules] = dataclasses.field(default_factory=list)
    stack_axes: dict[str, Shape] = dataclasses.field(default_factory=dict)
    libraries: set[str] = dataclasses.field(default_factory=set)  # whose layers ran

    def add(self, path: str, shape: Shape, meaning: Spec | Custom) -> None:
        """The innermost call ends first, and it alone sees one layer of a stack."""
        self.seen.setdefault(path, (shape, meaning))

    def candidates(self, path: str, stored: Shape) -> list[Shape]:
        """The stack axes that could turn the created shape into the stored one."""
        if path not in self.seen:
            return []
        choices = stack_candidates(stored, self.seen[path][0])
        probed = self.stack_axes.get(path)
        return [probed] if probed is not None and probed in choices else choices

    def meanings(self, shapes: Mapping[str, Shape]) -> dict[str, Spec | Custom]:
        found: dict[str, Spec | Custom] = {}
        for path, stored in shapes.items():
            for axes in self.candidates(path, stored)[:1]:
                meaning = self.seen[path][1]
                if isinstance(meaning, Custom):
                    found[path] = meaning._replace(stack_axes=axes)
                else:
                    found[path] = meaning.with_weight(stack_axes=axes)
        return found
