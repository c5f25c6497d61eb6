"""What the site needs beyond mkdocs.yml."""

import pathlib
import re

import griffe
from mkdocs.structure.files import File

ROOT = pathlib.Path(__file__).parents[1]
EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


def on_files(files, config):
    """The notebooks lie outside docs/, so the site gets copies to download."""
    for notebook in sorted(ROOT.glob("notebooks/*.ipynb")):
        name = f"notebooks/{notebook.name}"
        files.append(File.generated(config, name, abs_src_path=str(notebook)))


def on_page_markdown(markdown, **_):
    return markdown.replace("](../notebooks/", "](notebooks/")


class AsImported(griffe.Extension):
    """Shows an object as its user meets it, which decorators hide from the source."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            # Markdown would read the prompt of an example as a quotation.
            obj.docstring.value = EXAMPLE.sub(
                r"```pycon\n\g<0>\n```", obj.docstring.value
            )
