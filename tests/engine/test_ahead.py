import pathlib
import subprocess
import sys

import pytest

SCRIPT = """
import threading, jax, numpy
from flax import linen as nn
import jinit
from jinit._engine import ahead
from tests.helpers import assert_same_tree, compilations

class Slow(nn.Module):
    @nn.compact
    def __call__(self, x):
        for thread in threading.enumerate():  # a trace that outlasts the compilation
            if isinstance(thread, threading.Timer):
                thread.join()
        during_trace[:] = compiled
        return nn.Dense(700, use_bias=False)(x)

ahead.worker_count = lambda: 2
net, x, key = Slow(), numpy.ones((1, 300), "f4"), jax.random.key(0)
during_trace, rules = [], RULES
with compilations() as compiled:
    ours = jinit.init(key, net, x, rules=rules)
assert len(during_trace) == len(compiled) == 1, (during_trace, compiled)
assert threading.active_count() == 1
assert_same_tree(ours, jinit.reinit(key, net.init(key, x), rules))
"""


@pytest.mark.slow
@pytest.mark.parametrize("rules", ["()", "jinit.recipes.bert()"])
def test_the_likeliest_kernel_is_compiled_while_the_model_is_traced(rules):
    on_cpu = "import jax; jax.config.update('jax_platforms', 'cpu')"
    root = pathlib.Path(__file__).parents[2]
    script = on_cpu + SCRIPT.replace("RULES", rules)
    subprocess.run([sys.executable, "-c", script], cwd=root, check=True)
