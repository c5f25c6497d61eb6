"""Runs the notebooks, which assert what they claim. `--save` keeps the outputs."""

import argparse
import pathlib
import time

import nbclient
import nbformat

FOLDER = pathlib.Path(__file__).parent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "files", nargs="*", type=pathlib.Path, default=sorted(FOLDER.glob("*.ipynb"))
)
parser.add_argument("--save", action="store_true")
options = parser.parse_args()

for file in options.files:
    notebook, start = nbformat.read(file, as_version=4), time.monotonic()
    nbclient.NotebookClient(notebook, timeout=600, record_timing=False).execute()
    print(f"{file.name} ran in {time.monotonic() - start:.0f} s", flush=True)
    if options.save:
        nbformat.write(notebook, file)
