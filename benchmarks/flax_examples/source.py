"""Imports the examples in Flax's source distribution, which is fetched once."""

import importlib
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

FLAX_VERSION = "0.12.8"


def examples_folder():
    """Flax's `examples`, in the user's cache. It is downloaded if it isn't there."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jinit"
    source = cache / f"flax-{FLAX_VERSION}"
    if source.exists():
        return source / "examples"

    cache.mkdir(parents=True, exist_ok=True)
    # Unpacking aside keeps an interrupted download from passing for a whole one.
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        command += ["--no-binary", "flax", "--dest", scratch, f"flax=={FLAX_VERSION}"]
        subprocess.run(command, check=True)
        with tarfile.open(Path(scratch, f"{source.name}.tar.gz")) as archive:
            archive.extractall(scratch, filter="data")
        Path(scratch, source.name).rename(source)
    return source / "examples"


def import_example(example, module="models"):
    """Imports a module of one example, as a package's, since many share a name."""
    examples = examples_folder()
    # An example imports its own modules by their bare names.
    folders = [str(examples), str(examples / example)]
    sys.path[:0] = folders
    try:
        return importlib.import_module(f"{example}.{module}")
    finally:
        del sys.path[: len(folders)]
