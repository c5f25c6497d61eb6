"""What is read, when, and into how much memory."""

import math
import sys
import tracemalloc

import jax
import numpy as np
import pytest
import safetensors
from flax import linen as nn
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jinit
from jinit._display import progress
from tests.checkpoints.helpers import KEY, rules_for, saved, tensors

VALUES = tensors({f"h.{n}.weight": (8, 16) for n in range(4)})
EXPECTED = np.stack([each.T for each in VALUES.values()])
SHAPES = {"h": {"kernel": jax.ShapeDtypeStruct((4, 16, 8), np.float32)}}


@pytest.fixture
def reads(monkeypatch):
    """The name and the size of each piece that is read from a file."""
    found, real = [], safetensors.safe_open

    class Watched:
        def __init__(self, inner, name=None):
            self.inner, self.name = inner, name

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def __getattr__(self, name):
            assert not name.startswith("get_tensor")
            return getattr(self.inner, name)

        def get_slice(self, name):
            return Watched(self.inner.get_slice(name), name)

        def __getitem__(self, index):
            piece = self.inner[index]
            found.append((self.name, piece.size))
            return piece

    monkeypatch.setattr(safetensors, "safe_open", lambda *args: Watched(real(*args)))
    return found


def test_a_plan_and_an_error_read_nothing(reads, tmp_path):
    rules = rules_for(saved(tmp_path, VALUES), convert={"h.0.*": np.copy})
    plan = jinit.plan(SHAPES, rules)
    assert "h.{0..3}.weight" in str(plan)
    with pytest.raises(ValueError, match="no source"):
        jinit.reinit(KEY, {**SHAPES, "extra": np.zeros(1, "f4")}, rules)
    assert not reads
    np.testing.assert_array_equal(plan.apply(KEY, SHAPES)["h"]["kernel"], EXPECTED)
    assert reads == [(name, 128) for name in VALUES]


def test_a_copied_leaf_is_never_drawn():
    def draw():
        raise AssertionError("drawn")

    def init(key):
        return {"h": {"kernel": jax.pure_callback(draw, SHAPES["h"]["kernel"])}}

    loaded = jinit.init(KEY, init, rules=rules_for(VALUES))
    np.testing.assert_array_equal(loaded["h"]["kernel"], EXPECTED)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize(
    "spec", [P("a", "b"), P(None, "b", "a"), P(None, None, "b"), P()]
)
def test_each_shard_is_read_once_and_by_itself(spec, kind, reads, tmp_path):
    mesh = jax.make_mesh(
        (2, 4),
        ("a", "b"),
        (jax.sharding.AxisType[kind],) * 2,
        devices=jax.devices("cpu"),
    )
    sharding, rules = NamedSharding(mesh, spec), rules_for(saved(tmp_path, VALUES))
    with jax.set_mesh(mesh):
        kernel = jinit.reinit(KEY, SHAPES, rules, shardings=spec)["h"]["kernel"]
    np.testing.assert_array_equal(kernel, EXPECTED)
    assert kernel.sharding == sharding
    share = math.prod(sharding.shard_shape(EXPECTED.shape)[1:])
    assert [size for _, size in reads] == [share] * (EXPECTED.size // share)
    buffers = {each.data.unsafe_buffer_pointer() for each in kernel.addressable_shards}
    assert len(buffers) == 8


@pytest.mark.parametrize("grow", [jinit.normal(1.0), "mean"])
def test_growing_gives_the_same_values_in_any_sharding(grow, tmp_path):
    rules = rules_for(saved(tmp_path, VALUES), grow=grow)
    shapes = {"h": {"kernel": jax.ShapeDtypeStruct((4, 24, 8), np.float32)}}
    mesh = jax.make_mesh(
        (8,), ("a",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )
    sharding = NamedSharding(mesh, P(None, "a"))
    plain, sharded = (
        jinit.reinit(KEY, shapes, rules, shardings=each)["h"]["kernel"]
        for each in (None, sharding)
    )
    assert sharded.sharding == sharding
    np.testing.assert_array_equal(plain[:, :16], EXPECTED)
    np.testing.assert_allclose(sharded, plain, atol=1e-6)


def test_a_stack_needs_no_memory_beyond_itself_and_a_tensor(tmp_path):
    values = {f"h.{n}.weight": np.full((1024, 1024), n, "f2") for n in range(8)}
    rules = rules_for(saved(tmp_path, values))
    shapes = {"h": {"kernel": jax.ShapeDtypeStruct((8, 1024, 1024), np.float32)}}
    plan = jinit.plan(shapes, rules)
    tracemalloc.start()
    kernel = plan.apply(KEY, shapes)["h"]["kernel"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert kernel.nbytes < peak < kernel.nbytes + values["h.0.weight"].nbytes
    assert np.asarray(kernel).mean((1, 2)).tolist() == list(range(8))


def test_the_result_shares_no_memory_with_its_source():
    source = {"bias": np.zeros(2**16, "f4")}
    loaded = jinit.reinit(KEY, source, rules_for(source))
    source["bias"] += 1
    assert not loaded["bias"].any()


def test_a_long_load_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    jinit.reinit(KEY, SHAPES, rules_for(VALUES))
    assert "100%" in capsys.readouterr().err


def test_a_header_is_not_parsed_again_for_each_tensor(tmp_path, monkeypatch):
    values = tensors({f"{n}.bias": (1,) for n in range(20)})
    rules, opened, real = rules_for(saved(tmp_path, values)), [], safetensors.safe_open
    monkeypatch.setattr(
        safetensors, "safe_open", lambda *a: opened.append(a) or real(*a)
    )
    jinit.reinit(KEY, values, rules)
    assert len(opened) == 1


def test_stock_layers_are_filled_without_tracing_the_forward_pass():
    def forward(variables, x):
        raise AssertionError("traced")

    rules = rules_for({"weight": VALUES["h.0.weight"]})
    net, x = nn.Dense(8, use_bias=False), np.ones(16, "f4")
    variables = jinit.init(KEY, net, x, rules=rules, forward=forward)
    np.testing.assert_array_equal(variables["params"]["kernel"], EXPECTED[0])
