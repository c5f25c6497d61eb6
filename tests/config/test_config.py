import inspect
import json

import jax.numpy as jnp
import numpy as np
import pytest

import jinit
from tests.schemes.catalogue import SOURCES, build


@jinit.scheme
def labelled(key, shape, dtype, *, label: str = "", base=None, loose=None):
    return jnp.zeros(shape, dtype)


def presets():
    for module in map(jinit.compat.__dict__.get, jinit.compat.__all__):
        for name in module.__all__:
            if not name.startswith(("from_", "to_", "calculate_")):
                parameters = inspect.signature(
                    getattr(module, name)
                ).parameters.values()
                yield getattr(module, name)(
                    *(0.5 for each in parameters if each.default is each.empty)
                )


@pytest.mark.parametrize(
    "init",
    [
        *map(build, SOURCES),
        *presets(),
        jinit.keep,
        jinit.blend("he_normal", 0.5, 0.1),
        jinit.constant(np.eye(2, dtype="f4") / 3, jnp.bfloat16),
        jinit.constant(1 + 2j),
        jinit.normal(np.array([1.0, 2.0])),
        jinit.he_normal((0, 1), -1, ()),
        jinit.with_rows("zeros", {-1: jinit.scaled("ones", 2)}),
        labelled(label="1E3", base=jinit.ones, loose={"a": [1, 2]}),
    ],
    ids=repr,
)
def test_round_trip_through_strict_json(init):
    assert (
        jinit.from_config(
            json.loads(json.dumps(jinit.to_config(init), allow_nan=False))
        )
        == init
    )


@pytest.mark.parametrize(
    ("config", "init"),
    [
        ("msra", jinit.he_normal()),
        ("Xavier", jinit.glorot_uniform()),
        ("XavierUniform", jinit.xavier_uniform()),
        ("GAUSSIAN", jinit.normal()),
        ("torch.Kaiming-Normal", jinit.compat.torch.kaiming_normal()),
        (
            {
                "Name": "HeNormal",
                "MODE": "FAN_OUT",
                "truncated": "False",
                "gain": " 2 ",
            },
            jinit.he_normal(mode="fan_out", truncated=False, gain=2),
        ),
        (
            {"name": "blocks", "inits": ["zeros", {"name": "ones"}], "sizes": ["1", 2]},
            jinit.blocks([jinit.zeros, jinit.ones], sizes=[1, 2]),
        ),
    ],
)
def test_spellings(config, init):
    assert jinit.from_config(config) == init


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("os.system", "no scheme named"),
        ("constant", "value"),
        ({"stddev": 1}, "without a name"),
        ({"name": "normal", "std": 1}, "Did you mean 'stddev'"),
        ({"name": "normal", "stddev": 1, "StdDev": 2}, "Duplicate"),
        ({"name": "normal", "stddev": "0,02"}, "real number"),
    ],
)
def test_bad_configs(config, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jinit.from_config(config)


@pytest.mark.parametrize(
    ("init", "message"),
    [
        (lambda *_: 0, "@jinit.scheme"),
        (labelled(loose="12"), "Annotate"),
        (labelled(loose=object()), "not data"),
    ],
)
def test_what_would_not_come_back_is_refused(init, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jinit.to_config(init)
