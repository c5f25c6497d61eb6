import ast
import re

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


def rules_for(source, layout="torch", *, grow=None, resize=None, **options):
    checkpoint = jinit.checkpoint(source, layout=layout, **options)
    return {"**": jinit.copy_from(checkpoint, grow=grow, resize=resize)}


def pasted(error):
    """The arguments that a message offers, as a user would copy them."""
    patterns = {
        "rename": r"\nrename=(\{.*\})\Z",
        "ignore": r"pass ignore=(\[.*\])",
        "layout": r"(?:write|suggest) layout=('\w+'|\{.*\})",
    }
    found = {name: re.search(each, str(error)) for name, each in patterns.items()}
    return {name: ast.literal_eval(each[1]) for name, each in found.items() if each}
