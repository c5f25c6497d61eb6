"""Pairs of equal models in random spellings, with shuffled and misleading names."""

import pytest

import jinit
from tests.port.decoders import LENGTH, PlainDecoder, Spelling, TorchDecoder
from tests.port.helpers import KEY, assert_ports, tokens, trained

SEEDS = [
    1,
    2,
    3,
    *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 25)),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_equal_decoders_port(seed):
    reference = TorchDecoder(Spelling.random(seed))
    if seed % 2:  # In a fresh one, all norms are equal.
        trained(reference)
    net = PlainDecoder(Spelling.random(1000 + seed), is_scanned=seed % 3 == 0)
    port = jinit.port(
        KEY,
        net.init,
        inputs=(tokens(2, LENGTH),),
        forward=net.apply,
        reference=reference,
    )
    assert_ports(port, reference, net.apply, tokens(2, LENGTH, seed=1))
