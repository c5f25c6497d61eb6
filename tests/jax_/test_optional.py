"""jinit under a JAX whose less stable interfaces are gone, or have changed."""

import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest

CHANGES = {
    "removed": """
for name in ("jax.extend", "jax.extend.core", "jax.extend.random"):
    sys.modules[name] = None
""",
    "changed": """
import jax.extend
jax.extend.core.get_opaque_trace_state = lambda required: None
define = jax.extend.random.define_prng_impl
jax.extend.random.define_prng_impl = lambda random_bits, **rest: define(
    random_bits=lambda key, width, shape: random_bits(key, shape), **rest
)
# JAX itself must go on working, so only jinit's own calls fail.
from jinit._jax import jaxprs
jaxprs.bind.__code__ = (lambda primitive, params, operands: primitive.gone).__code__
""",
}


def values():
    import jinit

    def build(key):
        return {"kernel": jax.random.normal(key, (4, 4)), "scale": jax.numpy.array(0.5)}

    def redrawn(key):
        return jinit.reinit(key, own, {"kernel": jinit.uniform()})["kernel"]

    key = jax.random.key(0)
    own = jinit.init(key, build)
    assert own["scale"].weak_type
    rules = {"kernel": jinit.blend(jinit.uniform(), 0.5, 100)}
    return np.stack(
        [
            jinit.he_uniform()(key, (4, 4)),
            own["kernel"],
            jinit.init(key, build, rules=rules)["kernel"],
            redrawn(key),
            jax.jit(lambda: redrawn(key))(),
            jax.vmap(redrawn)(key[None])[0],
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_only_the_speed_is_lost_and_a_warning_says_so(change, tmp_path):
    script = f"""
import sys, jax, numpy
{CHANGES[change]}
from {__name__} import values
numpy.save(sys.argv[1], values())
"""
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "values.npy"],
        cwd=pathlib.Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("schemes draw more slowly") == 1
    assert ("each leaf is drawn whole" in process.stderr) == (change == "changed")
    np.testing.assert_allclose(np.load(tmp_path / "values.npy"), values(), atol=1e-6)
