"""What a user's type checker makes of the public API."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

import jinit

PROGRAM = """\
import jax
import numpy as np
from flax import linen as nn

import jinit

key = jax.random.key(0)
init: jinit.Scheme = jinit.he_normal(mode="fan_out", dtype=np.float16)
array: jax.Array = jinit.zeros(key, (2,)) + init(key, (2, 2))
nn.Dense(2, kernel_init=init, bias_init=jinit.zeros)
jinit.blocks([init, "zeros", jax.nn.initializers.ones, jinit.constant([[1.0]])])
jinit.normal(np.float32(0.1), mean=array)
jinit.he_normal(mode="fanout")  # wrong
jinit.kaiming_normal(layout="pytorch")  # wrong
jinit.variance_scaling(1.0, "fan_in", "gaussian")  # wrong
jinit.normal(std=0.1)  # wrong
jinit.normal("0.1")  # wrong
jinit.scaled(0.5, 0.5)  # wrong
jinit.gain("rleu")  # wrong
jinit.compat.torch.kaiming_normal(mode="fan_avg")  # wrong
jinit.compat.torch.kaiming_normal(nonlinearity="gelu")  # wrong
jinit.compat.mnn.xavier("fan_avg")  # wrong
"""


@pytest.mark.slow
def test_mypy_finds_the_wrong_lines_and_no_others(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(PROGRAM)
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--follow-imports=silent", "user.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(pathlib.Path(jinit.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    found = set(map(int, re.findall(r"user\.py:(\d+): error", result.stdout)))
    lines = enumerate(PROGRAM.splitlines(), 1)
    wrong = {number for number, line in lines if line.endswith("# wrong")}
    assert found == wrong, result.stdout + result.stderr
