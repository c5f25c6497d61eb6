"""Each network with each of its starts, and a label that comes from training it.

`python -m benchmarks.study.cases [architecture ...]` trains the cases that labels.json
lacks, and all those of the architectures that are named.
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from benchmarks.study.architectures import ARCHITECTURES
from benchmarks.study.initializations import INITIALIZATIONS
from benchmarks.study.protocol import batch, outcome

LABELS = Path(__file__).with_name("labels.json")


def cases_of(architectures, initializations, seed=0):
    for name, net in architectures.items():
        shapes = jax.eval_shape(net.init, jax.random.key(0), batch()[0])
        leaves = flatten_dict(shapes, sep="/")
        ends = np.cumsum([leaf.size for leaf in leaves.values()])
        noise = jax.random.normal(jax.random.key(seed), (2**18,))
        pieces = np.split(np.asarray(noise), ends)
        for init, draw in initializations[name].items():
            values = {
                path: draw(path, piece.reshape(leaf.shape))
                if path.startswith("params")
                else jnp.full(leaf.shape, path.endswith("var"), np.float32)
                for (path, leaf), piece in zip(leaves.items(), pieces, strict=False)
            }
            yield name, init, net, unflatten_dict(values, sep="/")


def cases(seed=0):
    """Yields (architecture's name, initialization's name, net, variables)."""
    return cases_of(ARCHITECTURES, INITIALIZATIONS, seed)


def write_labels(cases, path, again=()):
    labels = json.loads(path.read_text()) if path.exists() else {}
    labels.update({name: {} for name in again})
    for name, init, net, variables in cases:
        if init not in labels.setdefault(name, {}):
            labels[name][init] = result = outcome(net, variables)
            path.write_text(json.dumps(labels, indent=1) + "\n")
            print(name, init, *result.values(), flush=True)


if __name__ == "__main__":
    write_labels(cases(), LABELS, sys.argv[1:])
