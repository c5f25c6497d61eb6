"""What the site needs beyond mkdocs.yml."""

import pathlib
import re

import griffe
from mkdocs.structure.files import File, InclusionLevel

ROOT = pathlib.Path(__file__).parents[1]
BARE_EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
# What a decorated function returns in the source, and what its caller gets.
PUBLISHED = {"Resolver": "Scheme", "Resolver | Scheme": "Scheme", "Pairs": "list[Rule]"}


def on_files(files, config):
    """Notebooks and examples lie outside docs/, so the site gets copies to download."""
    for file in (*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("examples/*.py")):
        name = f"{file.parent.name}/{file.name}"
        source = {"abs_src_path": str(file), "inclusion": InclusionLevel.NOT_IN_NAV}
        files.append(File.generated(config, name, **source))


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\(\.\./(?=notebooks/|examples/)", "](", markdown)


class AsImported(griffe.Extension):
    """Shows a function as its user meets it, which decorators hide from the source."""

    def on_instance(self, *, obj, **_):
        # Outside an "Examples:" section, Markdown would read a prompt as a quotation.
        if text := obj.docstring:
            text.value = BARE_EXAMPLE.sub(r"```pycon\n\g<0>\n```", text.value)

    def on_function_instance(self, *, func, **_):
        func.returns = PUBLISHED.get(str(func.returns), func.returns)
