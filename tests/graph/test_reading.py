import pytest

import jinit
from tests.graph import zoo

MISLEADING = ("bias", "kernel", "embedding", "scale", "w", "b", "weight", "gamma")


def mistakes(net, inputs, options, truths):
    layers = jinit.describe(net, *inputs, **options)
    assert len(layers) == len(truths)
    shapes = {
        path: zoo.jax.ShapeDtypeStruct(p.shape, p.dtype) for path, p in layers.items()
    }
    plan = jinit.plan(shapes, {"**": jinit.keep}, layers=layers)
    assert "*" not in str(plan)
    wrong = []
    for path, param in layers.items():
        name, (_, truth) = truths[path.rpartition("/")[2]]
        of_parts = {
            "parts": [part.param.projection for part in plan[path]],
            "depths": [part.param.depth for part in plan[path]],
        }
        for field, expected in truth.items():
            found = of_parts[field] if field in of_parts else getattr(param, field)
            if found != expected:
                wrong.append(f"{name}.{field} is {found!r}, not {expected!r}")
    return wrong


@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_plain_function_of_a_list(name):
    assert not mistakes(*zoo.built(name, zoo.in_list))


@pytest.mark.parametrize("name", ["gemma", "vit", "scanned"])
@pytest.mark.parametrize("library", [zoo.in_nnx, zoo.in_equinox, zoo.in_haiku])
def test_every_library(name, library):
    assert not mistakes(*zoo.built(name, library))


@pytest.mark.parametrize("name", zoo.MODELS)
def test_names_make_no_difference(name):
    def read(rename):
        net, inputs, _, truths = zoo.built(name, rename=rename)
        fields = [
            each
            for each in dir(jinit.Param)
            if each[0] != "_" and each not in ("replace", "parts")
        ]
        return {
            truths[path][0]: [getattr(param, field) for field in fields]
            for path, param in jinit.describe(net, *inputs).items()
        }

    def misleading(number, _):
        return MISLEADING[number] if number < len(MISLEADING) else f"x{number}"

    named = read(lambda _, name: name)
    assert read(lambda number, _: f"zq{997 * number % 101}") == named
    assert read(misleading) == named
