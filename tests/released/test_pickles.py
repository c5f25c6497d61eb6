"""Pickles that a release wrote, by the source of what they hold."""

import base64
import json
import pathlib
import pickle
import subprocess
import sys

import jax
import pytest
from flax import nnx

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
        *catalogue.RULES,
    ],
)
def test_initializers_and_rules(source):
    build = schemes.build if source in schemes.SOURCES else catalogue.build
    assert load(source) == build(source)


@pytest.mark.parametrize("source", catalogue.RECIPES)
def test_recipes(source):
    model = nnx.eval_shape(lambda: catalogue.EveryLayer(jax.random.key(0)))
    loaded, built = (
        {path: [part.std for part in parts] for path, parts in plan.items()}
        for plan in (
            jinit.plan(model, rules)
            for rules in (load(source), catalogue.build(source))
        )
    )
    assert loaded == built


def test_params():
    for path, param in load("described()").items():
        # The release read no computation, and so knew no head.
        assert repr(param) == repr(catalogue.described()[path].replace(head=False))


def test_loading_needs_no_import_first():
    script = "import pickle, sys; print(pickle.loads(sys.stdin.buffer.read()))"
    printed = subprocess.check_output(
        [sys.executable, "-c", script],
        input=base64.b64decode(PICKLES[catalogue.RULES[0]]),
        cwd=pathlib.Path(jinit.__file__).parents[1],
    )
    assert printed.strip() == b"Rule('**/kernel', he_normal(), optional=True)"
