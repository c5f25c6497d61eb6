import jax
import numpy as np
from safetensors.numpy import save_file

import jinit

KEY = jax.random.key(0)


def tensors(shapes, seed=0):
    """Random values for these names and shapes. A variance is positive."""
    rng = np.random.default_rng(seed)
    drawn = {
        name: rng.normal(0, 0.5, shape).astype("f4") for name, shape in shapes.items()
    }
    return {n: abs(x) + 0.5 if n.endswith("var") else x for n, x in drawn.items()}


def saved(folder, values, name="model.safetensors"):
    save_file(values, folder / name)
    return folder / name


def rules_for(source, layout="torch", **options):
    names = options.keys() & {"at", "grow", "resize", "head_size"}
    for_copy = {name: options.pop(name) for name in names}
    checkpoint = jinit.checkpoint(source, layout=layout, **options)
    return {"**": jinit.copy_from(checkpoint, **for_copy)}


def zeros(*shape):
    return np.zeros(shape, "f4")


def dense(*shape):
    return {"kernel": zeros(*shape), "bias": zeros(shape[-1])}
