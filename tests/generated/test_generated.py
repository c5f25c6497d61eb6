"""A quick sample of generated models. `python -m tests.generated` runs any number."""

import pytest

from tests.generated import properties

SEEDS = range(24)
# Running a model compiles its operations, so it costs far more than reading it.
RUN_SEEDS = SEEDS[:8]


@pytest.fixture(scope="module")
def cases():
    """The tests share these, so that each model is read once."""
    return {seed: properties.Case(seed) for seed in SEEDS}


@pytest.mark.parametrize("seed", SEEDS)
def test_spellings_are_read_alike(cases, seed):
    failures = properties.spellings_are_read_alike(cases[seed])
    assert not failures, cases[seed].report(failures)


@pytest.mark.parametrize("seed", RUN_SEEDS)
def test_sizes_are_as_planned(cases, seed):
    failures = properties.sizes_are_as_planned(cases[seed])
    assert not failures, cases[seed].report(failures)


def test_plans_with_unknowns_are_rare(cases):
    unknown_seeds = [seed for seed in SEEDS if cases[seed].usual_reading.has_unknowns]
    assert len(unknown_seeds) <= properties.MAX_UNKNOWN_SHARE * len(SEEDS)
