"""Schemes that a release pickled, by the source of what they hold."""

import base64
import json
import pathlib
import pickle
import subprocess
import sys

import numpy as np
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


@pytest.mark.slow
def test_loading_needs_no_import_first():
    script = "import pickle, sys; print(pickle.loads(sys.stdin.buffer.read()))"
    printed = subprocess.check_output(
        [sys.executable, "-c", script],
        input=base64.b64decode(PICKLES["for_haiku(he_normal())"]),
        cwd=pathlib.Path(jinit.__file__).parents[1],
    )
    assert printed.strip() == b"for_haiku(he_normal())"


def halves(key, shape, dtype):
    return np.full(shape, 0.5, dtype)


def test_a_plain_function_inside_a_scheme_survives(key):
    for_haiku = pickle.loads(pickle.dumps(jinit.for_haiku(halves)))
    assert for_haiku == jinit.for_haiku(halves)
    scaled = pickle.loads(pickle.dumps(jinit.scaled(for_haiku.init, 2)))
    assert scaled(key, (2,)).tolist() == [1, 1]
