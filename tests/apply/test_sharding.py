import json
import os
import pathlib
import socket
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jinit
from benchmarks.llama_on_paper import compile_only
from tests.apply.two_processes import RULES, Partitioned, X
from tests.helpers import Mlp, by_path

ROOT = pathlib.Path(__file__).parents[2]
AXIS_TYPES = pytest.mark.parametrize(
    "axes", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)


def mesh_of(shape, axes=AxisType.Auto):
    return jax.make_mesh(
        shape, ("a", "b"), (axes, axes), devices=jax.devices("cpu")[: np.prod(shape)]
    )


def specs(tree):
    leaves = jax.tree.leaves_with_path(nn.unbox(tree))
    return {
        jax.tree_util.keystr(path[1:], simple=True, separator="/"): x.sharding.spec
        for path, x in leaves
    }


@pytest.fixture(scope="module")
def unsharded(key):
    return [
        by_path(jinit.init(key, Partitioned(), X, rules=rules)) for rules in ((), RULES)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1, 1), AxisType.Auto),
        ((2, 4), AxisType.Auto),
        ((2, 4), AxisType.Explicit),
        ((8, 1), AxisType.Explicit),
    ],
)
def test_linen_metadata_is_honoured_and_values_do_not_depend_on_the_mesh(
    shape, axes, unsharded, key
):
    mesh = mesh_of(shape, axes)
    for rules, expected in zip(((), RULES), unsharded, strict=True):
        with jax.set_mesh(mesh), nn.logical_axis_rules([("hidden", "b")]):
            x = jax.device_put(X, P("a"))
            variables = jinit.init(jax.random.key(0), Partitioned(), x, rules=rules)
        assert specs(variables) == {
            "plain/kernel": P("a", "b"),
            "plain/bias": P(),
            "logical/kernel": P(None, "b"),
            "stack/Dense_0/kernel": P("a", None, "b"),
        }
        assert all(leaf.sharding.mesh == mesh for leaf in jax.tree.leaves(variables))
        chex.assert_trees_all_close(by_path(variables), expected, rtol=0, atol=2e-7)


@pytest.mark.slow
@AXIS_TYPES
def test_nnx_metadata(axes, key):
    def build(key, names=("a", "b")):
        rngs = nnx.Rngs(key)
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), names)
        return nnx.Sequential(
            nnx.Linear(8, 8, kernel_init=init, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )

    with jax.set_mesh(mesh := mesh_of((2, 4), axes)):
        ours, theirs = jinit.init(key, build), build(key)
        assert ours.layers[0].kernel[...].sharding == NamedSharding(mesh, P("a", "b"))
        chex.assert_trees_all_close(by_path(ours), by_path(theirs), atol=1e-6)
        np.testing.assert_array_equal(
            ours.layers[1](jnp.ones(8)), theirs.layers[1](jnp.ones(8))
        )


def test_a_sharding_that_the_init_asks_for_itself(key):
    def init(key):
        return {
            "w": jax.random.normal(key, (8, 8), out_sharding=P("b")),
            "b": jnp.zeros(8),
        }

    with jax.set_mesh(mesh_of((2, 4), AxisType.Explicit)):
        ours, theirs = jinit.init(key, init), init(key)
        assert (
            jinit.init(key, init, rules={"w": "ones"})["w"].sharding
            == ours["w"].sharding
        )
    for name in theirs:
        assert ours[name].sharding.is_equivalent_to(
            theirs[name].sharding, theirs[name].ndim
        )
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6)


def test_shardings_as_a_tree_or_a_prefix(key):
    mesh, net = mesh_of((2, 4)), Mlp(1)
    rows, whole = NamedSharding(mesh, P("a")), NamedSharding(mesh, P())
    full = jax.tree.map(lambda _: rows, jax.eval_shape(net.init, key, X))
    for shardings in (rows, full, full["params"], {"params": rows}):
        assert set(specs(jinit.init(key, net, X, shardings=shardings)).values()) == {
            P("a")
        }
    with jax.set_mesh(mesh):
        mixed = jinit.init(
            key, net, X, shardings={"params": {"Dense_0": P("b"), "head": None}}
        )
    assert (
        mixed["params"]["Dense_0"]["bias"].sharding.spec,
        mixed["params"]["head"]["bias"].sharding,
    ) == (P("b"), whole)
    kept = jinit.reinit(key, mixed, {"head/bias": "ones"}, shardings=rows)
    assert set(specs(kept).values()) == {P("a")}


def test_shardings_from_flax(key):
    def build(key):
        return nnx.Linear(8, 8, rngs=nnx.Rngs(key))

    rows = NamedSharding(mesh_of((2, 4)), P("a"))
    shardings = jax.tree.map(lambda _: rows, nnx.state(nnx.eval_shape(build, key)))
    assert jinit.init(key, build, shardings=shardings).kernel[...].sharding == rows
    net = nn.Dense(8, kernel_init=nn.with_partitioning(jinit.he_normal(), (None, "b")))
    shardings = nn.get_sharding(jax.eval_shape(net.init, key, X), rows.mesh)
    assert specs(jinit.init(key, net, X, shardings=shardings))["kernel"] == P(None, "b")


@pytest.mark.parametrize(
    ("shardings", "message"),
    [
        (lambda mesh: NamedSharding(mesh, P("b")), r"'head/bias', of shape \(10,\)"),
        (
            lambda mesh: {"params": {"haed": NamedSharding(mesh, P())}},
            "entry at 'params/haed'",
        ),
        (lambda mesh: P("a"), "no mesh is set"),
        (lambda mesh: mesh, "not a jax.sharding.Sharding"),
    ],
)
def test_bad_shardings(shardings, message, key):
    with pytest.raises((TypeError, ValueError), match=message):
        jinit.init(key, Mlp(), X, shardings=shardings(mesh_of((2, 4))))


def heads(key):
    return nnx.LinearGeneral(512, (8, 96), use_bias=False, rngs=nnx.Rngs(key))


def cells(key):
    cell = nnx.vmap(lambda key: nnx.GRUCell(512, 512, rngs=nnx.Rngs(key)))(
        jax.random.split(key, 4)
    )
    del cell.dense_h, cell.dense_i.bias
    return cell


@pytest.mark.parametrize(
    ("build", "init"),
    [
        (heads, None),
        (heads, jinit.he_normal()),
        (heads, jax.nn.initializers.he_uniform()),
        (heads, jinit.with_rows(jinit.truncated_normal(), {0: jinit.zeros})),
        (heads, jinit.blocks([jinit.normal(), jinit.zeros, jinit.uniform()], axis=-1)),
        (
            heads,
            jinit.blocks(
                [
                    jinit.blocks(["normal", "uniform"], 0),
                    jinit.blocks(["ones", "normal"], 2),
                ],
                2,
            ),
        ),
        (heads, jinit.identity()),
        (cells, None),
        (
            cells,
            jinit.per_param(
                lambda part: jinit.normal(1 + part.index) if part.index else jinit.ones
            ),
        ),
    ],
)
def test_each_device_draws_only_its_own_shard(build, init, key):
    sharding = NamedSharding(mesh_of((2, 4)), P("a", None, "b"))
    rules = [] if init is None else [jinit.Rule("**/kernel", init)]
    found = compile_only(build, rules=rules, shardings=sharding)
    assert not found["collectives"]
    assert found["peak"] <= 1.05 * found["share"]
    sharded, plain = (
        by_path(jinit.init(key, build, rules=rules, shardings=s))
        for s in (sharding, None)
    )
    chex.assert_trees_all_close(sharded, plain, rtol=1e-6)


@pytest.mark.slow
def test_llama_70b_on_64_devices():
    command = [sys.executable, "-m", "benchmarks.llama_on_paper"]
    results = json.loads(
        subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    )
    assert len(results) == 6
    for name, found in results.items():
        assert 70e9 < found["parameters"] < 71e9, name
        assert found["share"] <= found["peak"] <= 1.1 * found["share"], name
        assert not found["collectives"], name


@pytest.mark.slow
def test_two_processes(unsharded, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        sys.executable,
        "-m",
        "tests.apply.two_processes",
        address,
        str(tmp_path),
    ]
    environment = {
        name: v for name, v in os.environ.items() if not name.lower().endswith("_proxy")
    }
    workers = [
        subprocess.Popen([*command, str(rank)], cwd=ROOT, env=environment)
        for rank in range(2)
    ]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for rank in range(2):
        for number, expected in enumerate(unsharded):
            with np.load(tmp_path / f"{rank}_{number}.npz") as saved:
                chex.assert_trees_all_close(dict(saved), expected, rtol=0, atol=2e-7)


@AXIS_TYPES
def test_an_nnx_stack_whose_metadata_names_one_layers_axes(axes, key):
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("a", "b"))
    stack = nnx.vmap(lambda key: nnx.Linear(8, 8, kernel_init=init, rngs=nnx.Rngs(key)))
    with jax.set_mesh(mesh_of((2, 4), axes)):
        model = jinit.init(key, lambda key: stack(jax.random.split(key, 3)))
    assert model.kernel[...].sharding.spec == P(None, "a", "b")


@pytest.mark.slow
def test_a_requested_sharding_is_followed_to_its_leaf(key):
    mesh = mesh_of((2, 4))
    rows, columns = (
        jax.device_put(np.ones((8, 16), "f4"), NamedSharding(mesh, spec))
        for spec in (P("a"), P(None, "b"))
    )

    def drawn(key):
        return jax.lax.with_sharding_constraint(
            jax.random.normal(key, (8, 16)), rows.sharding
        )

    def init(key):
        return [
            0.02 * drawn(key).astype("bfloat16").T,
            jax.lax.map(drawn, jax.random.split(key, 3)),
            jax.jit(
                lambda key: jax.random.normal(key, (8, 16)),
                out_shardings=columns.sharding,
            )(key),
            rows.astype("bfloat16"),
            columns.astype("bfloat16"),
            jax.device_put(jax.random.normal(key, (3,)), jax.devices("cpu")[3]),
        ]

    for ours, theirs in zip(jinit.init(key, init), init(key), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, theirs.ndim)
        np.testing.assert_allclose(
            np.asarray(ours, "f4"), np.asarray(theirs, "f4"), rtol=0.01
        )


def test_shardings_with_entries_for_python_leaves(key):
    def init(key):
        return {"w": jax.random.normal(key, (8,)), "activation": jax.nn.relu}

    rows = NamedSharding(mesh_of((2, 4)), P("a"))
    assert (
        jinit.init(key, init, shardings={"w": rows, "activation": rows})["w"].sharding
        == rows
    )


@pytest.mark.slow
def test_linen_on_explicit_axes_when_it_cannot_be_split(unsharded, key):
    def init(key):
        jax.debug.callback(lambda: None)
        return Partitioned().init(key, X)

    with (
        jax.set_mesh(mesh_of((2, 4), AxisType.Explicit)),
        nn.logical_axis_rules([("hidden", "b")]),
    ):
        assert jinit.describe(Partitioned(), X)["plain/kernel"].fan_in == 16
        with pytest.warns(UserWarning, match="init as it is"):
            variables = jinit.init(key, init)
    assert specs(variables)["plain/kernel"] == P("a", "b")
    chex.assert_trees_all_close(by_path(variables), unsharded[0], atol=1e-6)
