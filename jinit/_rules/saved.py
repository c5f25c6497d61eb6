"""The rules that a saved plan consists of.

A scheme's values also depend on how its leaf was read: which axes are inputs, which
stack layers, and where gates or projections divide it. Readings improve from release
to release. So a saved rule names its leaves exactly and carries their layout, which
takes the place of whatever is read from the model.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from jinit._core.distributions import Keep
from jinit._core.errors import bullets
from jinit._core.factory import bare_with
from jinit._core.geometry import Geometry, Shape
from jinit._core.scheme import Scheme
from jinit._display.folding import folded
from jinit._params.param import Param, spec_of, with_spec
from jinit._params.spec import Fused, Magnitude, Spec
from jinit._rules.actions import ActionLike, PerParam
from jinit._rules.rules import Rule
from jinit._rules.selectors import Selector
from jinit._schemes.foreign import as_scheme


@dataclasses.dataclass(frozen=True)
class LeafLayout:
    """A leaf's stored shape, and the fields of its `Spec` that its values depend on."""

    shape: Shape
    weight: Geometry
    gates: tuple[str, ...] = ()
    rows: tuple[tuple[str, int], ...] = ()
    fused: Fused | None = None
    magnitude: Magnitude | None = None

    def imposed_on(self, spec: Spec) -> Spec:
        """`spec` with this layout. What the parameter is for stays as it was read."""
        if spec.weight.stack_axes != self.weight.stack_axes:
            spec = dataclasses.replace(spec, contexts=())  # there is one for each layer
        return dataclasses.replace(
            spec,
            weight=self.weight,
            gates=self.gates,
            rows=self.rows,
            fused=self.fused,
            magnitude=self.magnitude,
        )


@dataclasses.dataclass(frozen=True, repr=False)
class SavedPaths(Selector):
    """Matches exactly these paths, in which no character is special.

    They are those of parameters with one `layout`, or else of running statistics.
    """

    paths: frozenset[str]
    layout: LeafLayout | None = None
    are_statistics: bool = False

    def __call__(self, param: Param) -> bool:
        return param.path in self.paths

    def __repr__(self) -> str:
        return f"<saved for {', '.join(folded(self.paths))}>"


def is_saved(rule: Rule | None) -> bool:
    """Whether a rule comes from a saved plan."""
    return rule is not None and isinstance(rule.selector, SavedPaths)


def _kernel_norm() -> None:
    """Sets a weight norm's magnitude to its kernel's norm, if the kernel changes."""


# The dotted name leaves the plain one free for a user's own scheme.
_kernel_norm.__name__ = "plan.kernel_norm"
kernel_norm = bare_with(lambda weight, dtype: Keep())(_kernel_norm)


def _action_of(part: Param, actions: Sequence[ActionLike]) -> ActionLike:
    """This part's action, from a list with one for each part of its leaf."""
    place = part.index or 0
    for section in spec_of(part).weight.sections:
        place = place * len(section.sizes) + section.number
    return actions[place]


def by_part(actions: Sequence[ActionLike]) -> PerParam:
    """An action that gives each part of a leaf its own entry of `actions`."""
    return PerParam(_action_of, "saved for each part", (tuple(actions),))


def with_saved_layouts(
    params: Mapping[str, Param], rules: Sequence[Rule]
) -> dict[str, Param]:
    """`params`, with the layouts that saved rules carry. The first for a path wins."""
    layouts: dict[str, LeafLayout | None] = {}
    for rule in rules:
        if isinstance(rule.selector, SavedPaths) and not rule.selector.are_statistics:
            for path in sorted(rule.selector.paths):
                layouts.setdefault(path, rule.selector.layout)

    laid_out, problems = dict(params), []
    for path, layout in layouts.items():
        param = params.get(path)
        if param is None:
            problems.append(f"{path}: not in the model")
        elif layout and layout.shape != param.shape:
            problems.append(f"{path}: {param.shape}, but saved as {layout.shape}")
        elif layout:
            spec = dataclasses.replace(spec_of(param), inferred=False)
            laid_out[path] = with_spec(param, layout.imposed_on(spec))
    if problems:
        raise ValueError(
            "These rules are a saved plan for another model. Make a new plan for this "
            "one, from the rules or the recipe:" + bullets(problems, 10)
        )
    return laid_out


def saved_restarts(rules: Sequence[Rule]) -> dict[str, Scheme]:
    """By path, what each running statistic that a saved plan resets starts at."""
    restarts: dict[str, Scheme] = {}
    for rule in rules:
        if isinstance(rule.selector, SavedPaths) and rule.selector.are_statistics:
            for path in rule.selector.paths:
                restarts.setdefault(path, as_scheme(rule.action))
    return restarts
