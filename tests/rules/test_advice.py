import difflib

import numpy as np
import pytest

import jinit

LAYER = {"kernel": np.zeros((2, 2), "f4"), "bias": np.zeros(2, "f4")}
TREE = {f"layer_{index}": LAYER for index in range(1000)}


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        (
            [(f"layer_{index}/kernal", "zeros") for index in range(100)],
            "(?s)'layer_17/kernal'[^\\n]*nearest paths are 'layer_17/kernel'.*80 more",
        ),
        pytest.param(
            {"**": jinit.copy_from({f"layers_{n}": LAYER for n in range(1000)})},
            r"no source:\n  - layer_\{0\.\.",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["rules", "copies"],
)
def test_advice_on_a_large_tree_compares_few_paths(rules, expected, monkeypatch):
    compared, ratio = [], difflib.SequenceMatcher.ratio
    monkeypatch.setattr(
        difflib.SequenceMatcher, "ratio", lambda self: compared.append(1) or ratio(self)
    )
    with pytest.raises(ValueError, match=expected):
        jinit.plan(TREE, rules)
    assert len(compared) < 2000
