"""Every example in the manual and in the docstrings runs."""

import doctest
import pathlib
import re
import sys
import types

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

import jinit

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SLOW_PAGES = ["diagnostics.md", "mup.md", "redrawing.md"]
BLOCK = re.compile(r"^```(\w+)([^\n]*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def public_objects(module=jinit):
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, types.ModuleType):
            yield from public_objects(value)
        elif ">>>" in (value.__doc__ or ""):
            yield pytest.param(value, id=f"{module.__name__}.{name}")


@pytest.mark.parametrize("documented", list(public_objects()))
def test_docstring(documented, key, tmp_path, monkeypatch):
    if "import torch" in documented.__doc__:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    names = {**globals(), "key": key, "jax": jax, "jnp": jnp, "nn": nn, "nnx": nnx}
    test = doctest.DocTestParser().get_doctest(
        documented.__doc__, names, "example", None, 0
    )
    result = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test)
    assert result.attempted
    assert not result.failed


def pages():
    for page in PAGES:
        marks = [pytest.mark.slow] if page.name in SLOW_PAGES else []
        yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(pages()))
def test_page(page, tmp_path, monkeypatch, capsys):
    """Runs a page's Python in order. A text block is what the one before prints."""
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link
    monkeypatch.chdir(tmp_path)
    module, printed = types.ModuleType("example"), ""
    monkeypatch.setitem(sys.modules, "example", module)
    for language, options, body in BLOCK.findall(page.read_text()):
        if name := re.search(r'title="(.+)"', options):
            (tmp_path / name[1]).write_text(body)
        elif language == "python":
            if "import torch" in body:  # What came before it has run by now.
                pytest.importorskip("torch")
            exec(compile(body, str(page), "exec"), vars(module))
            printed = capsys.readouterr().out
        elif language == "text":
            assert (
                re.sub("─+", "─", body).split() == re.sub("─+", "─", printed).split()
            ), printed
