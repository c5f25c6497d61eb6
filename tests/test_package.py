import ast
import functools
import inspect
import pathlib
import re
import subprocess
import sys
import tomllib

import pytest

import jinit

PACKAGE = pathlib.Path(jinit.__file__).parent
# Each may import only those after it.
LEVELS = [
    "_port",
    "_diagnostics",
    "_config",
    "recipes",
    "compat",
    "_apply",
    "_checkpoints",
    "_rules",
    "_model",
    "_graph",
    "_frameworks",
    "_params",
    "_schemes",
    "_engine",
    "_core",
    "_random",
    "_jax",
    "_display",
]


@functools.cache
def nodes_of(file):
    """Every node of a file's syntax tree."""
    return list(ast.walk(ast.parse(file.read_text())))


def imports(file):
    for node in nodes_of(file):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("level", LEVELS)
def test_imports_point_down_and_to_public_modules(level):
    for file in (PACKAGE / level).rglob("*.py"):
        for name in imports(file):
            top, *rest = name.split(".")
            if top == "jinit":
                assert rest[0] in LEVELS[LEVELS.index(level) :], (
                    f"{file} imports {name}"
                )
            else:
                assert not any(part.startswith("_") for part in rest), (
                    f"{file} imports {name}"
                )


def test_only_one_room_uses_the_unstable_parts_of_jax():
    unstable = re.compile(
        r"jax\.(extend|core|interpreters|experimental|_src)\b|lax\.\w+_p\b"
        r"|.*(primitive|_p)\.(bind|get_bind_params)\b"
    )
    for file in set(PACKAGE.rglob("*.py")) - set((PACKAGE / "_jax").iterdir()):
        nodes = nodes_of(file)
        dotted = [ast.unparse(n) for n in nodes if isinstance(n, ast.Attribute)]
        assert not list(filter(unstable.match, [*imports(file), *dotted])), file


def test_only_one_room_knows_the_libraries_of_layers():
    library = re.compile(r"(flax|equinox|haiku|optax)(\.\w+)*")
    adapter = re.compile(r"jinit\._frameworks\.(linen|nnx|flax|equinox|haiku).*")
    for file in set(PACKAGE.rglob("*.py")) - set((PACKAGE / "_frameworks").iterdir()):
        nodes = nodes_of(file)
        texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
        # "flax" alone is also the name of a layout.
        names = [*imports(file), *(text for text in texts if text != "flax")]
        assert not [n for n in names if library.fullmatch(n) or adapter.match(n)], file


@pytest.mark.slow
def test_importing_loads_and_changes_nothing():
    script = """
import sys, jax
before = dict(jax.config.values)
import jinit
jinit.he_normal(), jinit.truncated_normal(1, corrected=True), jinit.where(role="bias")
heavy = set("flax matplotlib rich equinox haiku torch optax google.protobuf".split())
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
assert dict(jax.config.values) == before
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
assert len(jax.devices("cpu")) == 3
"""
    subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, check=True)


def test_every_public_name_is_exported_and_documented():
    assert sorted(name for name in vars(jinit) if not name.startswith("_")) == sorted(
        jinit.__all__
    )
    assert [name for name in jinit.__all__ if not getattr(jinit, name).__doc__] == []


def public_functions(module=jinit):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_functions(value)
        elif inspect.isfunction(value):
            yield pytest.param(value, id=f"{module.__name__}.{name}")


@pytest.mark.parametrize("function", list(public_functions()))
def test_the_source_documents_arguments_result_and_an_example(function):
    # Editors read the source, so a docstring that is set at run time doesn't count.
    text = ast.get_docstring(ast.parse(inspect.getsource(function)).body[0]) or ""
    signature = inspect.signature(function)
    section = re.search(r"^Args:\n((?: .*\n)+)", text, re.MULTILINE)
    listed = re.findall(r"^    \**(\w+):", section[1] if section else "", re.MULTILINE)
    assert sorted(listed) == sorted(signature.parameters)
    assert "\nReturns:\n" in text or signature.return_annotation in (None, "None")
    assert ">>> " in text


def test_the_version_is_what_gets_packaged():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())
    source = PACKAGE.parent / project["tool"]["hatch"]["version"]["path"]
    assert f'__version__ = "{jinit.__version__}"' in source.read_text()


@pytest.mark.parametrize("level", LEVELS)
def test_no_module_reads_the_private_fields_of_another(level):
    for file in (PACKAGE / level).rglob("*.py"):
        defined, read = {"_replace", "_fields", "_asdict"}, set()
        for node in nodes_of(file):
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                is_self = getattr(node.value, "id", "") in ("self", "cls")
                (defined if is_self else read).add(node.attr)
            elif isinstance(node, ast.Name | ast.FunctionDef):
                defined.add(getattr(node, "id", None) or node.name)
        assert read <= defined, file


def test_the_tests_meshes_need_no_more_than_one_accelerator():
    for file in (PACKAGE.parent / "tests").rglob("test_*.py"):
        for node in nodes_of(file):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "jax.make_mesh":
                names_devices = "devices" in [keyword.arg for keyword in node.keywords]
                assert names_devices or ast.unparse(node.args[0]) == "(1,)", (
                    f"{file}:{node.lineno} needs devices=jax.devices('cpu')"
                )
