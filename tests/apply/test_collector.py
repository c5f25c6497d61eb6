import gc

import jax.numpy as jnp
import pytest

import jinit


def test_young_garbage_is_collected_during_an_init(key):
    generations = set()

    def build(key):
        gc.callbacks.append(lambda _, info: generations.add(info["generation"]))
        survivors = [[] for _ in range(200_000)]
        gc.callbacks.pop()
        return {"count": jnp.full(2, len(survivors))}

    before = gc.get_threshold()
    jinit.init(key, build)
    assert 0 in generations
    assert 2 not in generations
    assert gc.get_threshold() == before


@pytest.mark.runs_as_is
def test_the_collector_is_left_as_found_after_an_error(key):
    before = gc.get_threshold()
    with pytest.raises(ZeroDivisionError):
        jinit.init(key, lambda key: 1 / 0)
    assert gc.get_threshold() == before
