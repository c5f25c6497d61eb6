import jax
import numpy as np
from scipy import special

from jinit._random import sampling


def test_the_central_inverse_error_function_is_exact_to_rounding():
    x = np.linspace(-1, 1, 200_000, dtype="f4") * np.float32(
        special.erf(sampling.CENTRAL_LIMIT / 2**0.5)
    )
    ours = jax.jit(lambda x: sampling.erf_inv(x, central=True))(x)
    np.testing.assert_allclose(ours, special.erfinv(x.astype(float)), rtol=5e-7)


def test_the_whole_inverse_error_function_is_jaxs_for_every_uniform_variate():
    x = np.arange(2**23, dtype="f4") * np.float32(2**-22) + np.float32(2**-24 - 1)
    ours, theirs = (jax.jit(f)(x) for f in (sampling.erf_inv, jax.lax.erf_inv))
    np.testing.assert_allclose(ours, theirs, rtol=7e-7)
    np.testing.assert_allclose(ours[::101], special.erfinv(x[::101]), rtol=7e-6)
