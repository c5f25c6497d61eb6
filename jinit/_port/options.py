"""The keywords with which `jinit.checkpoint` repeats a port, without PyTorch.

They give a formula for each leaf. Where formulas differ only in a layer's number, one
with `{i}` stands for all, and so fits a model of any depth. Such a *template* is, for
example, "block_{i}/kernel": "<h.{i}.weight>.T".
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from jinit._checkpoints.formulas import layer_numbers, with_number
from jinit._display.folding import natural
from jinit._port.formula import TensorFormula

_LAYER_NUMBER = re.compile(r"(?<=[.<])\d+(?=[.>])")
_MOST_LEAVES_A_LAYER = 32  # of one kind, where automatic names count through the layers


class PortOptions(dict[str, Any]):
    """A dict that prints as code, with a line for each formula."""

    def __repr__(self) -> str:
        lines = ["{"]
        for keyword, value in self.items():
            if isinstance(value, dict):
                lines.append(f"    {keyword!r}: {{")
                lines += [
                    f"        {path!r}: {text!r}," for path, text in value.items()
                ]
                lines.append("    },")
            else:
                lines.append(f"    {keyword!r}: {value!r},")
        return "\n".join([*lines, "}"])


def options_for(
    formulas: Mapping[str, TensorFormula],
    stored: Collection[str],
    folded: Mapping[str, Sequence[str]],
) -> PortOptions:
    """The options that load these leaves, and ignore all other tensors.

    Args:
        formulas: Each leaf's formula, by its path.
        stored: The names in the reference's state dict.
        folded: For each kernel under a weight norm, the names of its stored pieces.
    """
    names = {*stored, *folded}
    texts = {path: _leaf_text(formula, names) for path, formula in formulas.items()}
    options = PortOptions(layout="flax", leaves=_with_templates(texts, names))
    used = set()
    for formula in formulas.values():
        for name in formula.tensor_names:
            used.update([name, *folded.get(name, ())])
    unused = sorted(names - used, key=natural)
    if unused:
        options["ignore"] = list(dict.fromkeys(_glob(name, used) for name in unused))
    return options


def _glob(name: str, used: Collection[str]) -> str:
    """A glob for this tensor in every layer, unless that would hit a used one."""
    pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
    same = re.compile(re.escape(pattern).replace(r"\*", "[^.]+"))
    return name if any(map(same.fullmatch, used)) else pattern


def _without_last_reshape(formula: TensorFormula) -> TensorFormula:
    """`checkpoint` reshapes to the leaf's shape itself, whatever its sizes are."""
    return formula.operands[0] if formula.kind == "reshape" else formula


def _leaf_text(formula: TensorFormula, names: Collection[str]) -> str:
    """A leaf's formula as text. A stack of all the layers becomes `stack(template)`."""
    formula = _without_last_reshape(formula)
    if formula.kind == "concat" and formula.axis == 0:
        layers = [_without_last_reshape(layer).text for layer in formula.operands]
        for template, _ in _templates(layers[0]):
            numbers = layer_numbers(template, names)
            if [with_number(template, number) for number in numbers] == layers:
                return f"stack({template})"
    return formula.text


def _templates(text: str) -> Iterator[tuple[str, int]]:
    """Each number in a formula's first name, after the text with `{i}` for it."""
    first_name = text[text.index("<") : text.index(">") + 1]
    for number in _LAYER_NUMBER.finditer(first_name):
        before, after = first_name[: number.start()], first_name[number.end()]
        template = text.replace(f"{before}{number[0]}{after}", f"{before}{{i}}{after}")
        yield template, int(number[0])


def _path_templates(path: str, layer: int) -> Iterator[str]:
    """The templates, such as "Dense_{2*i+1}", that give this path for this layer."""
    for number in re.finditer(r"(_?)(\d+)", path):
        for factor in range(1, _MOST_LEAVES_A_LAYER + 1):
            offset = int(number[2]) - factor * layer
            if offset < 0:
                break
            term = "i" if factor == 1 else f"{factor}*i"
            term += f"+{offset}" if offset else ""
            before, after = path[: number.start()], path[number.end() :]
            yield f"{before}{number[1]}{{{term}}}{after}"
            if number[1]:  # Haiku's first module has no number.
                yield f"{before}{{_{term}}}{after}"


def _with_templates(texts: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """The formulas by path, with one entry for all leaves that a template gives."""
    paths_by_template: dict[str, dict[int, str]] = defaultdict(dict)
    for path, text in texts.items():
        if not text.startswith("stack("):
            for template, layer in _templates(text):
                paths_by_template[template][layer] = path

    entries: dict[str, tuple[str, str]] = {}  # by path, the templates that replace it
    by_count = sorted(paths_by_template.items(), key=lambda item: -len(item[1]))
    for template, paths in by_count:
        is_free = entries.keys().isdisjoint(paths.values())
        if not is_free or sorted(paths) != layer_numbers(template, names):
            continue
        # One layer proves a pattern only if it is the first of a list.
        if len(paths) == 1 and 0 not in paths:
            continue
        last = max(paths)
        for key in _path_templates(paths[last], last):
            if all(with_number(key, layer) == path for layer, path in paths.items()):
                entries |= dict.fromkeys(paths.values(), (key, template))
                break
    ordered = sorted(texts, key=natural)
    return dict(entries.get(path, (path, texts[path])) for path in ordered)
