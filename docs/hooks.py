"""What the site needs beyond mkdocs.yml."""

import pathlib
import re

import griffe
from mkdocs.structure.files import File

ROOT = pathlib.Path(__file__).parents[1]
BARE_EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
# What a decorated function returns in the source, and what its caller gets.
PUBLISHED = {"Resolver": "Scheme", "Resolver | Scheme": "Scheme", "Pairs": "list[Rule]"}


def on_files(files, config):
    """The notebooks lie outside docs/, so the site gets copies to download."""
    for notebook in sorted(ROOT.glob("notebooks/*.ipynb")):
        name = f"notebooks/{notebook.name}"
        files.append(File.generated(config, name, abs_src_path=str(notebook)))


def on_page_markdown(markdown, **_):
    return markdown.replace("](../notebooks/", "](notebooks/")


class AsImported(griffe.Extension):
    """Shows a function as its user meets it, which decorators hide from the source."""

    def on_instance(self, *, obj, **_):
        # Outside an "Examples:" section, Markdown would read a prompt as a quotation.
        if text := obj.docstring:
            text.value = BARE_EXAMPLE.sub(r"```pycon\n\g<0>\n```", text.value)

    def on_function_instance(self, *, func, **_):
        func.returns = PUBLISHED.get(str(func.returns), func.returns)
