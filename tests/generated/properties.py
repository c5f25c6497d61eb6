"""What must hold for every generated model. Each check returns a list of failures.

Models run operation by operation, loops included. They all have the same few shapes, so
that reuses JAX's compiled operations, where a `jit` would compile each model anew.
"""

import functools
import math
import re

import jax
import numpy as np

import jinit
from tests.generated.designs import JOIN_FACTORS, VOCABULARY, WIDTH, draw_design
from tests.generated.networks import Network, example_inputs
from tests.generated.spellings import draw_spelling

READ_FIELDS = """role in_axis out_axis batch_axis fan_in fan_out projection residual
    depth head offset""".split()
HEAD_SIZE = 0.35
SIZE_TOLERANCE = 3
MAX_UNKNOWN_SHARE = 0.2


class Case:
    """The design of a seed, in the usual spelling and in a random one."""

    def __init__(self, seed):
        self.seed = seed
        self.design = draw_design(seed)
        self.inputs = example_inputs(self.design)
        self.usual = Network(self.design)
        self.respelled = Network(self.design, draw_spelling(seed))

    @functools.cached_property
    def usual_reading(self):
        return Reading(self.usual, self.inputs)

    def report(self, failures):
        return "\n    ".join([f"seed {self.seed}: {self.design}", *failures])


class Reading:
    """What `describe` and `auto` make of a network."""

    def __init__(self, network, inputs):
        self.labels = network.labels
        shapes = jax.eval_shape(network.init, jax.random.key(0))
        self.layers = jinit.describe(shapes, *inputs, forward=network.forward)
        self.plan = jinit.plan(shapes, jinit.recipes.auto(), layers=self.layers)

    @property
    def has_unknowns(self):
        """Whether the plan says of any part that it doesn't know."""
        for parts in self.plan.values():
            if any("unknown" in part.reason for part in parts):
                return True
        return False

    def facts(self):
        """All that two spellings must agree on, by a phrase that names the fact."""
        facts = {}
        for name, label in self.labels.items():
            for field in READ_FIELDS:
                facts[f"{field} of {label}"] = getattr(self.layers[name], field)
        for name, label in self.labels.items():
            facts[f"number of parts of {label}"] = len(self.plan[name])
            for number, part in enumerate(self.plan[name]):
                place = f"{label}, part {number}"
                for field in READ_FIELDS:
                    facts[f"{field} of {place}"] = getattr(part.param, field)
                facts[f"std of {place}"] = part.std
                facts[f"scheme of {place}"] = _without_numbers(repr(part.action))
                facts[f"reason of {place}"] = _without_numbers(part.reason)
        return facts


def _without_numbers(text):
    """Gains are found numerically, so their last digits may differ."""
    return re.sub(r"\d+\.\d+(e-?\d+)?", "#", text)


def _agree(first, second):
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=0.02)
    return first == second


def _run(network, params, inputs):
    with jax.disable_jit():
        signals = network.signals(params, *inputs)
    return {name: np.asarray(signal) for name, signal in signals.items()}


def _size(signal):
    """The root mean square."""
    return math.sqrt(np.mean(np.square(signal, dtype=np.float64)))


def _list_spelling(spelling):
    return ", ".join(f"{operation} as {name}" for operation, name in spelling.items())


def spellings_compute_the_same(case):
    """Checks the generator itself, at weights where every bias and scale counts."""
    rng = np.random.default_rng(case.seed)
    params = {}
    for name, label in case.usual.labels.items():
        # Small kernels keep a deep model without norms finite.
        std = 0.5 if label.endswith(".scale") else 0.06
        values = rng.normal(0, std, case.usual.shapes[label]).astype(np.float32)
        params[name] = jax.device_put(values)
    expected = _run(case.usual, params, case.inputs)
    actual = _run(case.respelled, params, case.inputs)
    for name in expected:
        error = _size(actual[name] - expected[name]) / _size(expected[name])
        if not error < 1e-3:
            spelling = _list_spelling(case.respelled.respelled)
            return [f"{name} differs by {error:.2g} with {spelling}"]
    return []


def _first_difference(case, network):
    """How a spelling is read otherwise than the usual one, or None."""
    actual = Reading(network, case.inputs).facts()
    for fact, expected in case.usual_reading.facts().items():
        if not _agree(actual[fact], expected):
            return f"{fact} is {actual[fact]!r}, but usually {expected!r}"
    return None


def spellings_are_read_alike(case):
    """Where they are not, it names each operation whose spelling is enough alone."""
    difference = _first_difference(case, case.respelled)
    if difference is None:
        return []
    failures = []
    for operation, name in case.respelled.respelled.items():
        alone = _first_difference(case, Network(case.design, {operation: name}))
        if alone is not None:
            failures.append(f"{operation} as {name}: {alone}")
    return failures or [f"{_list_spelling(case.respelled.respelled)}: {difference}"]


def _promised_sizes(design, start_size):
    """The least and the greatest size that the manual allows, for each signal."""
    promises = {"logits": (HEAD_SIZE, HEAD_SIZE)}
    if design.tied:
        tied_size = math.log(1 + VOCABULARY / 8) / math.sqrt(WIDTH)
        promises["logits"] = (min(tied_size, HEAD_SIZE), HEAD_SIZE)
    if design.join is None:
        # A plain stack has no stream. Its activation decides the size of its signal.
        return promises
    if not design.tied:
        promises["start"] = (1, 1)
    if design.norm_place == "after":
        promises["end"] = (1, 1)
    elif design.join == "highway":
        # A gate lets through about half of the stream or more, and the rest has size 1.
        least = start_size * 0.5 ** (design.depth * len(design.branches))
        promises["end"] = (least, max(start_size, 1))
    else:
        # The branches may make up for what the model's factor takes from the stream.
        stream_factor, _ = JOIN_FACTORS[design.join]
        least = start_size * stream_factor ** (design.depth * len(design.branches))
        promises["end"] = (least, start_size)
    return promises


def sizes_are_as_planned(case):
    """Runs the model from `auto`'s start, unless the plan says that it doesn't know."""
    if case.usual_reading.has_unknowns:
        return []
    params = jinit.init(
        jax.random.key(case.seed),
        case.usual.init,
        inputs=case.inputs,
        forward=case.usual.forward,
        rules=jinit.recipes.auto(),
    )
    signals = _run(case.usual, params, case.inputs)
    promises = _promised_sizes(case.design, _size(signals["start"]))
    failures = []
    for name, (least, greatest) in promises.items():
        size = _size(signals[name])
        if not least / SIZE_TOLERANCE <= size <= greatest * SIZE_TOLERANCE:
            nearest = least if size < least else greatest
            failures.append(f"size of {name}: {size:.2g}, but planned as {nearest:.2g}")
    return failures
