"""The generator itself is right: a model's spellings compute one function."""

import jax.numpy as jnp
import pytest

from tests.generated.properties import Case, spellings_compute_the_same
from tests.generated.spellings import SPELLINGS


@pytest.mark.parametrize("seed", range(4))
def test_spellings_compute_the_same(seed):
    case = Case(seed)
    failures = spellings_compute_the_same(case)
    assert not failures, case.report(failures)
    assert case.respelled.respelled


def test_a_wrong_spelling_is_noticed(monkeypatch):
    case = Case(0)
    activation = case.design.activation
    monkeypatch.setitem(SPELLINGS[activation], "wrong", jnp.sin)
    case.respelled.spelling[activation] = "wrong"
    (failure,) = spellings_compute_the_same(case)
    assert f"{activation} as wrong" in failure
