"""Rule files: choosing the format, reading within limits, and writing atomically."""

import json
import os
import pathlib
import secrets
import shutil
import tomllib
from typing import Any

from jinit._apply.plan import Plan
from jinit._config import limits
from jinit._config.fields import FileEntry, FileMapping, PlacedError
from jinit._config.plans import rules_of_plan
from jinit._config.rules import read_rules, write_rules
from jinit._rules.rules import Rule, as_rules

_WRITABLE = (".yaml", ".yml", ".json")
_READABLE = (*_WRITABLE, ".toml")


def _checked_suffix(path: Any, allowed: tuple[str, ...]) -> str:
    """The path's suffix in lower case, which must be one of `allowed`."""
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


def _json_mapping(pairs: list[tuple[str, Any]]) -> FileMapping:
    """Builds a JSON object, keeping its duplicate keys for the error message."""
    return FileMapping([FileEntry(key, value) for key, value in pairs])


def _parse(content: bytes, suffix: str) -> Any:
    """The lists, mappings and values in a file of the format that `suffix` names."""
    try:
        if suffix == ".json":
            return json.loads(content, object_pairs_hook=_json_mapping)
        if suffix == ".toml":
            return tomllib.loads(content.decode("utf-8-sig"))
        # Imported late, so that `import jinit` doesn't wait for PyYAML.
        from jinit._config import yaml_format

        return yaml_format.parse(content)
    except RecursionError:
        raise ValueError(limits.TOO_DEEP) from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{error}. Save the file as UTF-8.") from None
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        raise ValueError(
            f"Invalid {suffix[1:].upper()}: {error}. Check the quotes and commas "
            "there, and that no key is a duplicate."
        ) from None


def _rules_in(content: bytes, suffix: str) -> list[Rule]:
    """The rules in a file's content, if it is within the limits."""
    if len(content) > limits.MAX_BYTES:
        raise ValueError(limits.TOO_LARGE)
    data = _parse(content, suffix)
    limits.check_depth(data)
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
    suffix = _checked_suffix(path, _READABLE)
    with open(path, "rb") as file:
        content = file.read(limits.MAX_BYTES + 1)
    try:
        return _rules_in(content, suffix)
    except (TypeError, ValueError) as error:
        # A place follows the file's name after a comma: "rules.yaml, line 4: ...".
        is_placed = isinstance(error, PlacedError) and bool(error.line or error.place)
        separator = "," if is_placed else ":"
        raise ValueError(f"{os.fspath(path)}{separator} {error}") from None


def _write_atomically(path: pathlib.Path, content: bytes) -> None:
    """Writes a draft beside the file and renames it, so a failure loses nothing."""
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
        error.filename = os.fspath(path)  # the user never named the draft
        raise
    finally:
        draft.unlink(missing_ok=True)


def save_rules(rules: Any, path: str | os.PathLike[str]) -> None:
    """Writes rules to a YAML or JSON file, atomically. A recipe is saved as its call.

    A plan is saved as what it chose, with no recipe in it. That file gives the same
    weights for the same model and key in every later release.

    What can't be saved, such as a lambda, is an error that leaves the old file whole.

    Args:
        rules: Rules in any form that `reinit` takes, or a `Plan`.
        path: A file whose name ends in .yaml, .yml or .json.

    Examples:
        >>> rules = jinit.recipes.torch_default()
        >>> jinit.save_rules(rules, "rules.json")
        >>> jinit.load_rules("rules.json") == rules
        True
    """
    suffix = _checked_suffix(path, _WRITABLE)
    rules = rules_of_plan(rules) if isinstance(rules, Plan) else as_rules(rules)
    data = write_rules(rules)
    if suffix == ".json":
        text = json.dumps(data, indent=2, ensure_ascii=False) + "\n"
    else:
        from jinit._config import yaml_format

        text = yaml_format.render(data)
    content = text.encode()
    if _rules_in(content, suffix) != rules:
        raise ValueError(
            f"{os.fspath(path)}: These rules would not read back the same, "
            "so nothing was written."
        )
    # Resolved, so that a link stays a link.
    _write_atomically(pathlib.Path(path).resolve(), content)
