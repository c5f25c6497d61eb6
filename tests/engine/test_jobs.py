import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jinit

OLD = np.arange(24, dtype="f4").reshape(4, 6)


def needs_a_real_key(key, shape, dtype):
    np.asarray(jax.random.key_data(key))
    return np.ones(shape, dtype)


def shardings():
    yield jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
    for axes in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("a",), (axes,), devices=jax.devices("cpu")[:2])
        yield jax.NamedSharding(mesh, jax.P("a"))


@pytest.mark.parametrize("sharding", list(shardings()), ids=["one", "auto", "explicit"])
@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (jinit.blend(jinit.ones, 0.5, 2), OLD / 2 + 2),
        (jinit.with_rows(jinit.keep, {0: jinit.zeros}), OLD * (OLD >= 6)),
        (jinit.blocks([jinit.keep, jinit.zeros]), OLD * (OLD % 6 < 3)),
        (jinit.blend(needs_a_real_key, 0.5, 2), OLD / 2 + 2),
    ],
    ids=["blend", "rows", "blocks", "untraceable"],
)
def test_old_values_in_host_memory(action, expected, sharding, key):
    host = sharding.with_memory_kind("pinned_host")
    tree, rules = {"kernel": jax.device_put(OLD, host)}, {"kernel": action}

    def build(key):
        return {"kernel": jnp.arange(24.0).reshape(4, 6)}

    for result in (
        jinit.reinit(key, tree, rules),
        jinit.init(key, build, rules=rules, shardings=host),
    ):
        np.testing.assert_array_equal(result["kernel"], expected)
        assert result["kernel"].sharding == host


def test_host_memory_under_jit_and_as_a_source(key):
    host = next(shardings()).with_memory_kind("pinned_host")
    tree = {"kernel": jax.device_put(OLD, host)}
    rules = {"kernel": jinit.blend(jinit.ones, 0.5, 2)}
    blend = jax.jit(lambda tree: jinit.reinit(key, tree, rules), out_shardings=host)
    np.testing.assert_array_equal(blend(tree)["kernel"], OLD / 2 + 2)

    for dtype in (jnp.float32, jnp.bfloat16):
        target = {"kernel": jnp.zeros((4, 6), dtype)}
        copied = jinit.reinit(key, target, {"kernel": jinit.copy_from(tree)})["kernel"]
        np.testing.assert_array_equal(copied, OLD)
        assert copied.sharding.memory_kind == "device"
