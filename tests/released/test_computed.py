"""What a key gives for recipes that read the computation."""

import functools
import json

import jax
import pytest

import jinit
from tests.helpers import by_path
from tests.released import catalogue
from tests.released.test_golden import GOLDEN, summary


@functools.cache
def agent():
    """The model's own variables, and its layers."""
    model = (catalogue.Agent(), catalogue.PATCHES)
    return jinit.init(jax.random.key(7), *model), jinit.describe(*model)


def values(rules):
    variables, layers = agent()
    drawn = jinit.reinit(jax.random.key(7), variables, rules, layers=layers)
    return {path: summary(array)[-1] for path, array in by_path(drawn).items()}


@pytest.mark.parametrize("source", catalogue.COMPUTED_RECIPES)
def test_values(source):
    rules = catalogue.build(source)
    expected = json.loads(GOLDEN.read_text())["computed recipes"][source]
    assert values(rules) == pytest.approx(expected, abs=3e-6)
