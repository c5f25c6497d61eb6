"""Schemes that a release pickled, by the source of what they hold."""

import base64
import json
import pathlib
import pickle
import subprocess
import sys

import pytest

import jinit
from tests.released import catalogue
from tests.schemes import catalogue as schemes

PICKLES = json.loads(pathlib.Path(__file__).with_name("pickles.json").read_text())


def load(source):
    return pickle.loads(base64.b64decode(PICKLES[source]))


@pytest.mark.parametrize(
    "source",
    [
        *schemes.SOURCES,
        *catalogue.PRESETS,
        *catalogue.OTHER_INITIALIZERS,
    ],
)
def test_initializers(source):
    build = schemes.build if source in schemes.SOURCES else catalogue.build
    assert load(source) == build(source)


def test_loading_needs_no_import_first():
    script = "import pickle, sys; print(pickle.loads(sys.stdin.buffer.read()))"
    printed = subprocess.check_output(
        [sys.executable, "-c", script],
        input=base64.b64decode(PICKLES["for_haiku(he_normal())"]),
        cwd=pathlib.Path(jinit.__file__).parents[1],
    )
    assert printed.strip() == b"for_haiku(he_normal())"
