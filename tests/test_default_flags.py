"""Values that are promised to the last bits also hold under XLA's default flags.

conftest.py turns XLA's optimizations off, but users have them on, and they change how
a program rounds. XLA reads its flags once, so these tests run again in a new process.
"""

import os
import pathlib
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
TESTS = [
    "tests/released",
    "tests/random_",
    "tests/schemes/test_contract.py::TestVariants",
    "tests/schemes/test_drop_in.py::test_values_are_those_of_jax",
    "tests/schemes/test_precision.py",
    "tests/apply/test_drawing.py",
    "tests/engine/test_interpreter.py",
    "tests/engine/test_runner.py::test_a_leaf_that_spans_many_chunks",
    "tests/engine/test_runner.py::test_large_chunks_keep_every_bit",
    "tests/plans/test_saving.py::test_a_file_that_was_saved_earlier_gives_its_values",
]


@pytest.mark.slow
def test_exact_values_hold_in_optimized_programs():
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *TESTS],
        cwd=ROOT,
        env=os.environ | {"XLA_FLAGS": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
