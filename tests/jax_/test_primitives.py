"""The table of primitives, against the installed JAX."""

import ast
import pathlib

import jax
import jax.extend.core.primitives as public_primitives
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jinit
from jinit._jax import primitives
from jinit._jax.primitives import FUNCTIONS, TABLE, compute, operation_of

# Each of these is in only one of the oldest and the newest supported JAX.
IN_SOME_VERSIONS = {"closed_call", "eval_jaxpr", "log2", "one_minus_square"}


def installed_names():
    names = set()
    for module in (lax, public_primitives):
        names |= {getattr(module, n).name for n in dir(module) if n.endswith("_p")}
    # These have no public object, so only a trace shows them.
    matrix, sizes = jnp.ones((2, 2)), jnp.array([2])
    equations = jax.make_jaxpr(lax.ragged_dot)(matrix, matrix[None], sizes).eqns
    with jax.set_mesh(jax.make_mesh((1,), ("a",))):
        reshard = jax.make_jaxpr(lambda x: jax.sharding.reshard(x, jax.P("a")))
        equations = [*equations, *reshard(matrix).eqns]
    return names | {equation.primitive.name for equation in equations}


def test_each_name_is_a_primitive():
    assert TABLE.keys() - installed_names() <= IN_SOME_VERSIONS


def test_each_of_the_engines_names_is_a_primitive():
    names = primitives.LOCAL | primitives.IDENTITIES | primitives.NEEDS_CONSTANT
    keyed = jax.make_jaxpr(
        lambda words: jax.random.key_data(jax.random.wrap_key_data(words))
    )
    mapped = jax.shard_map(
        jnp.sin, mesh=jax.make_mesh((1,), ("a",)), in_specs=jax.P(), out_specs=jax.P()
    )
    equations = keyed(np.zeros(2, "u4")).eqns + jax.make_jaxpr(mapped)(1.0).eqns
    traced = {equation.primitive.name for equation in equations}
    assert {*names, *primitives.Prim} <= installed_names() | traced


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - IN_SOME_VERSIONS))
def test_numpy_computes_what_jax_does(name):
    floats = [np.float32(x) for x in ([0.25, 0.75], [0.5, 0.5], [0.625, 0.625])]
    masks = [np.array([True, False]), np.array([True, True])]
    function, operands = getattr(lax, name, None), floats[:1]
    if name in ("and", "or", "not"):
        function = getattr(lax, f"bitwise_{name}")
        operands = masks[:1] if name == "not" else masks
    elif name in "atan2 div eq ge gt le lt max min mul ne pow rem".split():
        operands = floats[:2]
    elif name == "clamp":
        operands = [floats[1], floats[0], floats[2]]
    elif name == "select_n":
        operands = [masks[0], *floats[:2]]
    elif name == "convert_element_type":
        function, operands = lambda x: x.astype(int), [floats[0] * 3]
    elif name == "acosh":
        operands = [floats[0] + 1]
    elif name in ("real", "conj"):
        operands = [floats[0].astype(np.complex64)]
    operation = operation_of(jax.make_jaxpr(function)(*operands).eqns[-1])
    ours = compute(operation, [np.real(x).astype(float) for x in operands])
    np.testing.assert_allclose(ours, np.real(function(*operands)), rtol=1e-5)


def test_no_reader_names_a_primitive():
    # Plain words such as "sum" and "slice" are also the table's own kinds.
    names = {name for name in TABLE if "_" in name} | {"mul", "logistic", "rsqrt"}
    for package in ("_graph", "recipes", "_diagnostics"):
        for file in (pathlib.Path(jinit.__file__).parent / package).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(file.read_text())))
            texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
            assert not texts & names, file
            assert "primitive.name" not in file.read_text(), file
