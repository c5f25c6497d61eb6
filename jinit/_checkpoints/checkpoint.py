"""`checkpoint`: named tensors in another framework's layout, as a source to copy."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import jax
import numpy as np

from jinit._checkpoints.files import Unreadable, as_lazy, in_mapping, in_path
from jinit._checkpoints.lazy import Computed, Lazy
from jinit._checkpoints.names import Renames, Run, run_of
from jinit._core.errors import check_choice, in_context
from jinit._core.geometry import Shape
from jinit._random.precision import DType
from jinit._rules.advice import nearest_paths
from jinit._rules.globs import compile_glob

Layout: TypeAlias = Literal["torch", "flax"]
Converter: TypeAlias = Callable[[np.ndarray], Any]
LAYOUTS: tuple[Layout, Layout] = ("torch", "flax")

_T = TypeVar("_T")


def matches(glob: str, name: str) -> bool:
    """As for paths, but dots part segments too."""
    return compile_glob(glob.replace(".", "/"))(name.replace(".", "/"))


def _first(by_glob: Mapping[str, _T], name: str) -> _T | None:
    return next((each for glob, each in by_glob.items() if matches(glob, name)), None)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """What `checkpoint` returns."""

    label: str
    tensors: Mapping[str, Lazy]  # converted, and without the ignored ones
    layouts: Mapping[str, Layout]
    renames: Renames
    ignored: tuple[str, ...]

    def layout_of(self, name: str) -> Layout | None:
        return _first(self.layouts, name)

    def has_own_layout(self, name: str) -> bool:
        return any(matches(glob, name) for glob in self.layouts if glob != "**")

    def is_converted(self, name: str) -> bool:
        return isinstance(self.tensors[name], Computed)

    def ignores(self, name: str) -> bool:
        return any(matches(glob, name) for glob in self.ignored)

    def __repr__(self) -> str:
        return f"checkpoint({self.label}, {len(self.tensors):,} tensors)"


def _layouts(layout: object) -> dict[str, Layout]:
    by_glob: dict[Any, Any] = {"**": layout}
    if isinstance(layout, Mapping):
        by_glob = dict(layout)
    _globs("layout", by_glob)
    for each in by_glob.values():
        check_choice("layout", each, LAYOUTS)
    return by_glob


def _globs(argument: str, globs: Any) -> tuple[str, ...]:
    is_one = isinstance(globs, str) or not isinstance(globs, Iterable)
    found = (globs,) if is_one else tuple(globs)
    for glob in found:
        if not isinstance(glob, str):
            raise TypeError(
                f"{argument}= takes globs over the source's names, such as "
                f"'pooler.**', but got {glob!r}."
            )
        matches(glob, "")
    return found


def _renames(rename: object) -> dict[Run, tuple[Run, ...]]:
    example = "as in {'encoder.layer': 'blocks', 'qkv': ('query', 'key', 'value')}"
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename= must be a dict, {example}.")
    renames = {}
    for old, new in rename.items():
        pieces = tuple(new) if isinstance(new, tuple | list) else (new,)
        if not pieces or not all(isinstance(each, str) for each in (old, *pieces)):
            raise TypeError(f"rename= maps {old!r} to {new!r}. Write names, {example}.")
        if not run_of(old):
            raise ValueError(
                "rename= has an empty name. To put the whole source under a path, "
                "write copy_from(source, at=path)."
            )
        if any(sign in each for each in (old, *pieces) for sign in "*{\\"):
            raise ValueError(
                f"rename= maps {old!r} to {new!r}, but takes no patterns. It replaces "
                f"whole segments wherever they occur, and numbers stay, {example}."
            )
        renames[run_of(old)] = tuple(map(run_of, pieces))
    return renames


def _call(function: Converter, name: str, values: Any) -> Lazy:
    try:
        return as_lazy(function(values), "Its result")
    except Exception as error:
        raise in_context(error, f"convert= failed on {name!r}") from error


def _run(function: Converter, name: str, shape: Shape, values: Any) -> Any:
    result = _call(function, name, values)
    if result.shape != shape:
        raise ValueError(
            f"convert= gave {name!r} the shape {result.shape}, but {shape} for zeros. "
            "The shape may not depend on the values."
        )
    return result.in_jax()


def _converted(tensors: Mapping[str, Lazy], convert: object) -> dict[str, Lazy]:
    if not isinstance(convert, Mapping) or not all(map(callable, convert.values())):
        raise TypeError("convert= must be a dict from globs to functions of an array.")
    for glob in _globs("convert", convert):
        if not any(matches(glob, name) for name in tensors):
            nearest = nearest_paths(glob.replace("*", ""), tensors, 3)
            raise ValueError(
                f"convert= has {glob!r}, which matches no tensor. It sees names before "
                f"any renaming, such as {', '.join(map(repr, nearest))}."
            )
    results: dict[tuple[int, Shape, DType], tuple[Shape, DType]] = {}
    found = dict(tensors)
    for name, tensor in tensors.items():
        function = _first(convert, name)
        if function is None or isinstance(tensor, Unreadable):
            continue
        kind = (id(function), tensor.shape, tensor.dtype)
        if kind not in results:
            with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
                trial = _call(function, name, np.zeros(tensor.shape, tensor.dtype))
            results[kind] = trial.shape, trial.dtype
        run = functools.partial(_run, function, name, results[kind][0])
        found[name] = Computed(*results[kind], (tensor,), run)
    return found


def checkpoint(
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    layout: Layout | Mapping[str, Layout],
    rename: Mapping[str, str | Sequence[str]] | None = None,
    ignore: str | Iterable[str] = (),
    convert: Mapping[str, Converter] | None = None,
) -> Checkpoint:
    """Pretrained tensors, such as PyTorch's, as a source for `copy_from`.

    This reads only headers. Each tensor is read when it is needed, and converted by
    what its target is. Whatever is left over on either side is one error, which ends
    with a `rename=` to check and paste.

    Args:
        source: A `.safetensors` file, an index of shards, a folder with either, or a
            mapping of names to arrays or PyTorch tensors.
        layout: "torch" if matrices are (outputs, inputs), "flax" if they are (inputs,
            outputs), or a dict from globs over the source's names to those.
        rename: Maps runs of whole segments to ours, left to right and the longest
            first. "" drops a run, and a tuple splits a fused tensor.
        ignore: Globs for tensors to leave out, such as "pooler.**".
        convert: Maps globs to functions that a tensor goes through first, as a NumPy
            array. Each is also called on zeros, to learn the shape of its result.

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
    layouts, ignored = _layouts(layout), _globs("ignore", ignore)
    renames = _renames({} if rename is None else rename)
    if isinstance(source, Mapping):
        label, tensors = "a mapping", in_mapping(source)
    elif isinstance(source, str | os.PathLike):
        label, tensors = repr(os.fspath(source)), in_path(source)
    else:
        raise TypeError(
            f"The source, a {type(source).__name__}, is no path and no mapping. For a "
            "PyTorch module, pass its state_dict(). A JAX model goes to copy_from as "
            "it is."
        )
    if not tensors:
        raise ValueError(f"The source, {label}, holds no tensors.")
    kept = {
        name: tensor
        for name, tensor in _converted(tensors, convert or {}).items()
        if not any(matches(glob, name) for glob in ignored)
    }
    return Checkpoint(label, kept, layouts, renames, ignored)
