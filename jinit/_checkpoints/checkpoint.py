"""`checkpoint`: named tensors in another framework's layout, as a source to copy."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import jax
import numpy as np

from jinit._checkpoints.files import as_lazy, in_mapping, in_path
from jinit._checkpoints.formulas import with_formulas
from jinit._checkpoints.lazy import Computed, Lazy, Unreadable
from jinit._checkpoints.names import (
    Renames,
    Segments,
    segments_of,
    with_numbered_forms,
)
from jinit._checkpoints.parametrizations import FoldedWeight, folded_weights
from jinit._core.errors import check_choice, in_context
from jinit._core.geometry import Shape
from jinit._params.param import Param
from jinit._random.precision import DType
from jinit._rules.advice import nearest_paths
from jinit._rules.globs import compile_glob

TensorLayout: TypeAlias = Literal["torch", "flax"]
Converter: TypeAlias = Callable[[np.ndarray], Any]
RenameLike: TypeAlias = Mapping[str, str | Sequence[str]]
LAYOUTS: tuple[TensorLayout, TensorLayout] = ("torch", "flax")

_T = TypeVar("_T")


def _matches(glob: str, name: str) -> bool:
    """Whether a glob matches a tensor's name. Dots and slashes both end a segment."""
    return compile_glob(glob.replace(".", "/"))(name.replace(".", "/"))


def _any_matches(globs: Iterable[str], name: str) -> bool:
    return any(_matches(glob, name) for glob in globs)


def _first_match(by_glob: Mapping[str, _T], name: str) -> _T | None:
    """The value of the first glob that matches the name."""
    for glob, value in by_glob.items():
        if _matches(glob, name):
            return value
    return None


def _singles_out(globs: Iterable[str], name: str) -> bool:
    """Whether a glob matches the name, and says more than "**" or "**.weight" do."""
    for glob in globs:
        is_blanket = set(segments_of(glob)) <= {"*", "**", "weight", "bias"}
        if _matches(glob, name) and (glob == name or not is_blanket):
            return True
    return False


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """A source of named tensors: what `checkpoint` returns, or a tree.

    Attributes:
        label: What messages call the source.
        tensors: The tensors by name, after `convert` and without the ignored ones.
        layouts: The argument `layout`, as a dict from globs. It is empty for a tree,
            whose leaves lie as they did in their model.
        params: For a tree, the `Param` of each of its parameters.
        folded: The weights that `tensors` hold in pieces, as under weight norm.
        converted: The globs of `convert`.
        renames: From runs of the source's segments to ours.
        ignored: The globs of `ignore`.
        exact: The names of the tensors that the formulas of `leaves` have made. Each
            has the path and the axes of its leaf already.
    """

    label: str
    tensors: Mapping[str, Lazy]
    layouts: Mapping[str, TensorLayout] = dataclasses.field(default_factory=dict)
    params: Mapping[str, Param] = dataclasses.field(default_factory=dict)
    folded: Mapping[str, FoldedWeight] = dataclasses.field(default_factory=dict)
    converted: tuple[str, ...] = ()
    renames: Renames = dataclasses.field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    exact: frozenset[str] = frozenset()

    @property
    def is_tree(self) -> bool:
        """Whether the source is a tree of arrays, and not from `checkpoint`."""
        return not self.layouts

    @functools.cached_property
    def is_from_pytorch(self) -> bool:
        """Whether its layout or, as with GPT-2, its names are PyTorch's."""
        has_weights = any(name.endswith(".weight") for name in self.tensors)
        return not self.is_tree and (has_weights or "torch" in self.layouts.values())

    @functools.cached_property
    def plain_tensors(self) -> dict[str, Lazy]:
        """The tensors, and after them the folded weights that have new names."""
        tensors = dict(self.tensors)
        for name, weight in self.folded.items():
            tensors.setdefault(name, weight.values)
        return tensors

    def layout_of(self, name: str) -> TensorLayout | None:
        """A tensor's layout. None in a tree, or if no glob of `layout` matches."""
        return _first_match(self.layouts, name)

    def has_own_layout(self, name: str) -> bool:
        """Whether a glob of `layout` is meant for this tensor, and not for all."""
        return _singles_out(self.layouts, name)

    def has_own_converter(self, name: str) -> bool:
        """Whether a glob of `convert` is meant for this tensor, and not for all."""
        return _singles_out(self.converted, name)

    def ignores(self, name: str) -> bool:
        return _any_matches(self.ignored, name)

    def with_options(self, rename: object, ignore: object) -> "Checkpoint":
        """This source, with the user's arguments `rename` and `ignore` applied."""
        ignored = _as_globs("ignore", ignore)
        if not rename and not ignored:
            return self

        def is_kept(name: str) -> bool:
            return not _any_matches(ignored, name)

        tensors = {name: self.tensors[name] for name in filter(is_kept, self.tensors)}
        # Ignoring a scale or a mask only silences it. The weight itself comes first.
        folded = {
            name: weight
            for name, weight in self.folded.items()
            if is_kept(name) and is_kept(weight.pieces[0])
        }
        renames = with_numbered_forms(_as_renames(rename or {}), self.tensors)
        return dataclasses.replace(
            self,
            tensors=tensors,
            folded=folded,
            renames={**self.renames, **renames},
            ignored=self.ignored + ignored,
        )

    def __repr__(self) -> str:
        return f"checkpoint({self.label}, {len(self.tensors):,} tensors)"


def _as_globs(argument: str, given: Any) -> tuple[str, ...]:
    """Checks one glob or several. Errors call them by the keyword `argument`."""
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    globs = (given,) if is_one else tuple(given)
    for glob in globs:
        if not isinstance(glob, str):
            raise TypeError(
                f"{argument}= takes globs over the source's names, such as "
                f"'pooler.**', but got {glob!r}."
            )
        _matches(glob, "")  # raises if it is malformed
    return globs


def _as_layouts(layout: Any) -> dict[str, TensorLayout]:
    """The argument `layout`, checked, as a dict from globs."""
    layouts = {"**": layout}
    if isinstance(layout, Mapping) and layout:
        layouts = dict(layout)
    for glob in _as_globs("layout", layouts):
        check_choice("layout", layouts[glob], LAYOUTS)
    return layouts


def _as_renames(rename: object) -> dict[Segments, tuple[Segments, ...]]:
    """The argument `rename`, checked, with each name cut into its segments."""
    example = "as in {'encoder.layer': 'blocks', 'qkv': ('query', 'key', 'value')}"
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename= must be a dict, {example}.")
    renames = {}
    for old, new in rename.items():
        new_names = tuple(new) if isinstance(new, tuple | list) else (new,)
        names = (old, *new_names)
        if not new_names or not all(isinstance(name, str) for name in names):
            raise TypeError(f"rename= maps {old!r} to {new!r}. Write names, {example}.")
        if not segments_of(old):
            raise ValueError(
                "rename= has an empty name. To put the whole source under a path, "
                "write copy_from(source, at=path)."
            )
        if not set("".join(names)).isdisjoint("*{\\"):
            raise ValueError(
                f"rename= maps {old!r} to {new!r}, but takes no patterns. It replaces "
                f"whole segments wherever they occur, and numbers stay, {example}."
            )
        renames[segments_of(old)] = tuple(map(segments_of, new_names))
    return renames


class _Conversions:
    """Checks the argument `convert`, and applies its functions to tensors."""

    def __init__(self, convert: Any, names: Sequence[str]) -> None:
        if not isinstance(convert, Mapping) or not all(map(callable, convert.values())):
            raise TypeError(
                "convert= must be a dict from globs to functions of an array."
            )
        for glob in _as_globs("convert", convert):
            if not any(_matches(glob, name) for name in names):
                nearest = nearest_paths(glob.replace("*", ""), names, 3)
                raise ValueError(
                    f"convert= has {glob!r}, which matches no tensor. It sees names "
                    f"before any renaming, such as {', '.join(map(repr, nearest))}."
                )
        self._functions: Mapping[str, Converter] = convert
        self._results: dict[tuple[int, Shape, DType], tuple[Shape, DType]] = {}

    def apply(self, name: str, tensor: Lazy) -> Lazy:
        """The tensor after its function, if it has one. That runs when it is read."""
        function = _first_match(self._functions, name)
        if function is None or isinstance(tensor, Unreadable):
            return tensor
        kind = (id(function), tensor.shape, tensor.dtype)
        if kind not in self._results:  # A call on zeros tells the shape and dtype.
            with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
                trial = _call(function, name, np.zeros(tensor.shape, tensor.dtype))
            self._results[kind] = trial.shape, trial.dtype
        shape, dtype = self._results[kind]

        def convert(values: Any) -> Any:
            result = _call(function, name, values)
            if result.shape != shape:
                raise ValueError(
                    f"convert= gave {name!r} the shape {result.shape}, but {shape} for "
                    "zeros. The shape may not depend on the values."
                )
            return result.in_jax()

        return Computed(shape, dtype, (tensor,), convert)


def _call(function: Converter, name: str, values: Any) -> Lazy:
    """Calls the user's function on the values of the tensor `name`."""
    try:
        result = as_lazy(function(values))
    except Exception as error:  # The user's code may fail in any way.
        raise in_context(error, f"convert= failed on {name!r}") from error
    if isinstance(result, Unreadable):
        raise TypeError(f"convert= gave {name!r} no values: {result.reason}.")
    return result


def _open(source: object) -> tuple[str, dict[str, Lazy]]:
    """A label for messages, and the tensors by their names."""
    if isinstance(source, Mapping):
        return "a mapping", in_mapping(source)
    if isinstance(source, str | os.PathLike):
        return repr(os.fspath(source)), in_path(source)
    raise TypeError(
        f"The source, a {type(source).__name__}, is no path and no mapping. For a "
        "PyTorch module, pass its state_dict(). A JAX model goes to copy_from as it is."
    )


def checkpoint(
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    layout: TensorLayout | Mapping[str, TensorLayout],
    rename: RenameLike | None = None,
    ignore: str | Iterable[str] = (),
    convert: Mapping[str, Converter] | None = None,
    leaves: Mapping[str, str] | None = None,
) -> Checkpoint:
    """Pretrained tensors, such as PyTorch's, as a source for `copy_from`.

    This reads only headers. Each tensor is read when it is needed, and converted by
    what its target is. Weight norm, spectral norm, pruning masks and the scales of
    8-bit floats are folded into their weights.

    Args:
        source: A `.safetensors` file, a file of `torch.save`, an index of shards, a
            folder with one of those, or a mapping of names to arrays or PyTorch
            tensors.
        layout: "torch" if matrices are (outputs, inputs), "flax" if they are (inputs,
            outputs), or a dict from globs over the source's names to those.
        rename: Maps runs of whole segments to ours, left to right and the longest
            first. "" drops a run. A tuple splits a fused tensor, or repeats a layer.
        ignore: Globs for tensors to leave out, such as "pooler.**".
        convert: Maps globs to functions that a tensor goes through first, as a NumPy
            array. Each is also called on zeros, to learn the shape of its result.
        leaves: Maps our paths to formulas over the tensors, as in `port(...).options`.

    Returns:
        A source for `copy_from`.

    Examples:
        >>> tensors = {"fc.weight": jnp.array([[1.0, 2.0]]), "fc.bias": jnp.ones(1)}
        >>> source = jinit.checkpoint(tensors, layout="torch", rename={"fc": ""})
        >>> rules = {"**": jinit.copy_from(source)}
        >>> variables = jinit.init(key, nn.Dense(1), jnp.ones(2), rules=rules)
        >>> variables["params"]["kernel"].tolist()
        [[1.0], [2.0]]
    """
    layouts, ignored = _as_layouts(layout), _as_globs("ignore", ignore)
    label, stored = _open(source)
    if all(isinstance(tensor, Unreadable) for tensor in stored.values()):
        raise ValueError(f"The source, {label}, holds no tensors with values.")

    convert = convert or {}
    weights = folded_weights(stored)
    conversions = _Conversions(convert, [*stored, *weights])
    tensors = {name: conversions.apply(name, stored[name]) for name in stored}
    folded = {}
    for name, (pieces, *values) in weights.items():
        # Whoever converts an 8-bit weight and ignores its scale has scaled it already.
        is_by_hand = name in stored and tensors[name] is not stored[name]
        if not (is_by_hand and _any_matches(ignored, pieces[-1])):
            values = [conversions.apply(name, tensor) for tensor in values]
            folded[name] = FoldedWeight(pieces, *values)
    opened = Checkpoint(label, tensors, layouts, {}, folded, tuple(convert))
    if leaves is None:
        return opened.with_options(rename, ignored)

    whole = {name: weight.values for name, weight in folded.items()}
    made, used = with_formulas(tensors | whole, leaves)
    for name in used & folded.keys():
        used.update(folded[name].pieces)
    # The options apply only to the tensors that no formula uses.
    unused = {name: tensors[name] for name in tensors if name not in used}
    rest = dataclasses.replace(opened, tensors=unused, folded={})
    rest = rest.with_options(rename, ignored)
    tensors = {**rest.tensors, **made}
    return dataclasses.replace(rest, tensors=tensors, exact=frozenset(made), ignored=())
