"""What a key gives, and what pickles hold, for recipes that read the computation."""

import base64
import json
import pickle

import jax
import pytest

import jinit
from tests.helpers import by_path
from tests.released import catalogue
from tests.released.test_golden import GOLDEN, summary
from tests.released.test_pickles import PICKLES


def values(rules):
    drawn = jinit.init(
        jax.random.key(7), catalogue.Agent(), catalogue.PATCHES, rules=rules
    )
    return {path: summary(array)[-1] for path, array in by_path(drawn).items()}


@pytest.mark.parametrize("source", catalogue.COMPUTED_RECIPES)
def test_values_and_pickles(source):
    rules = catalogue.build(source)
    expected = json.loads(GOLDEN.read_text())["computed recipes"][source]
    assert values(rules) == pytest.approx(expected, abs=3e-6)
    loaded = pickle.loads(base64.b64decode(PICKLES[source]))
    assert values(loaded) == pytest.approx(expected, abs=3e-6)
