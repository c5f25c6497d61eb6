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
