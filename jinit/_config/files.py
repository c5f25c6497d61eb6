"""`load_rules` and `save_rules`."""

import json
import os
import pathlib
import secrets
import shutil
import tomllib
from typing import Any

from jinit._config.fields import Pairs, PlacedError
from jinit._config.limits import MAX_BYTES, check_depth, too_deep, too_large
from jinit._config.rules import read_rules, write_rules
from jinit._rules.rules import Rule, as_rules

_WRITTEN = (".yaml", ".yml", ".json")


def _suffix(path: Any, allowed: tuple[str, ...]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"Expected a file's path, but got a {type(path).__name__}. The calls are "
            "load_rules(path) and save_rules(rules, path)."
        )
    suffix = pathlib.Path(path).suffix.lower()
    if suffix not in allowed:
        raise ValueError(
            f"{path}: The name must end in one of {', '.join(allowed)}, "
            "which says its format."
        )
    return suffix


def _parse(content: bytes, suffix: str) -> Any:
    try:
        if suffix == ".json":
            return json.loads(content, object_pairs_hook=Pairs)
        if suffix == ".toml":
            return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{error}. Save the file as UTF-8.") from None
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        raise ValueError(
            f"Invalid {suffix[1:].upper()}: {error}. "
            "Check the quotes and commas there, "
            "and that no key is a duplicate."
        ) from None
    from jinit._config import yaml_format

    return yaml_format.parse(content)


def _read(content: bytes, suffix: str) -> list[Rule]:
    if len(content) > MAX_BYTES:
        raise too_large()
    try:
        data = _parse(content, suffix)
    except RecursionError:
        raise too_deep() from None
    check_depth(data)
    return read_rules(data)


def load_rules(path: str | os.PathLike[str]) -> list[Rule]:
    """The rules in a YAML, JSON or TOML file. Loading runs no code and imports nothing.

    A fault is a `ValueError` with the file, the place and the fix.

    Args:
        path: A file whose name ends in .yaml, .yml, .json or .toml.

    Returns:
        The rules in order, with each recipe expanded.

    Examples:
        >>> jinit.save_rules({"**/bias": jinit.zeros}, "rules.yaml")
        >>> jinit.load_rules("rules.yaml")
        [Rule('**/bias', zeros)]
    """
    suffix = _suffix(path, (*_WRITTEN, ".toml"))
    with open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    try:
        return _read(content, suffix)
    except (TypeError, ValueError) as error:
        is_placed = isinstance(error, PlacedError) and (error.line or error.place)
        raise ValueError(
            f"{os.fspath(path)}{',' if is_placed else ':'} {error}"
        ) from None


def _replace(path: pathlib.Path, content: bytes) -> None:
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def save_rules(rules: Any, path: str | os.PathLike[str]) -> None:
    """Writes rules to a YAML or JSON file, atomically. A recipe is saved as its call.

    What can't be saved, such as a lambda, is an error that leaves the old file whole.

    Args:
        rules: Rules in any form that `reinit` takes.
        path: A file whose name ends in .yaml, .yml or .json.

    Examples:
        >>> rules = jinit.recipes.torch_default()
        >>> jinit.save_rules(rules, "rules.json")
        >>> jinit.load_rules("rules.json") == rules
        True
    """
    suffix = _suffix(path, _WRITTEN)
    rules = as_rules(rules)
    data = write_rules(rules)
    if suffix == ".json":
        text = json.dumps(data, indent=2, ensure_ascii=False) + "\n"
    else:
        from jinit._config import yaml_format

        text = yaml_format.render(data)
    content = text.encode()
    if _read(content, suffix) != rules:
        raise ValueError(
            f"{os.fspath(path)}: These rules would not read back the same, "
            "so nothing was written."
        )
    _replace(pathlib.Path(path).resolve(), content)
