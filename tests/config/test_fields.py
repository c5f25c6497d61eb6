from typing import Literal

import jax.numpy as jnp
import pytest

import jinit
from jinit import recipes
from jinit.compat import torch


def loaded(tmp_path, rule):
    (tmp_path / "rules.yaml").write_text(f"rules:\n- {rule}\n")
    return jinit.load_rules(tmp_path / "rules.yaml")


@pytest.mark.parametrize(
    ("text", "scheme"),
    [
        (
            "he_normal, groups: 2.0, in_axis: [0.0, 1], out_axis: '-1.0'",
            jinit.he_normal((0, 1), -1, groups=2),
        ),
        ("orthogonal, scale: 2.0, column_axis: 0.0", jinit.orthogonal(2.0, 0)),
        (
            "blocks, inits: [ones, ones], axis: 0.0, sizes: [1e1, 2.0]",
            jinit.blocks(["ones"] * 2, 0, [10, 2]),
        ),
        (
            "with_rows, init: ones, rows: {0.0: zeros}",
            jinit.with_rows("ones", {0: "zeros"}),
        ),
        ("torch.dirac, groups: 2.0", torch.dirac(2)),
        ("constant, value: 1.0", jinit.constant(1.0)),
        (
            "he_normal, mode: FanOut, layout: Torch",
            jinit.he_normal(mode="fan_out", layout="torch"),
        ),
        (
            "scaled, init: XavierUniform, factor: 2.0",
            jinit.scaled("xavier_uniform", 2.0),
        ),
    ],
)
def test_arguments_are_read_by_their_type(text, scheme, tmp_path):
    (rule,) = loaded(tmp_path, f"{{match: w, init: {{name: {text}}}}}")
    assert repr(rule.action) == repr(scheme)


def test_whole_numbers_of_recipes(tmp_path):
    gpt2 = "recipe: {{name: gpt2, num_layers: {}, residual: out}}"
    assert loaded(tmp_path, gpt2.format("12.0")) == recipes.gpt2(12, residual="out")
    with pytest.raises(ValueError, match="whole number"):
        loaded(tmp_path, gpt2.format("12.5"))
    mup = "recipe: {{name: mup, base: {{w: {}}}, readout: w}}"
    assert loaded(tmp_path, mup.format("[4.0, 8.0]")) == loaded(
        tmp_path, mup.format("[4, 8]")
    )


def test_a_users_annotations_count_too():
    @jinit.scheme
    def annotated(
        key, shape, dtype, *, a: Literal["1"] | None, b: "Literal['1']", c: "int | None"
    ):
        return jnp.zeros(shape, dtype)

    read = jinit.from_config({"name": "annotated", "a": "1", "b": "1", "c": 2.0})
    assert repr(read) == "annotated(a='1', b='1', c=2)"


def test_types_inside_a_mapping_are_not_the_arguments_own():
    @jinit.scheme
    def switched(key, shape, dtype, *, on: dict[str, bool], sizes: dict[str, int]):
        return jnp.zeros(shape, dtype)

    config = {"name": "switched", "on": {"a": True}, "sizes": {"a": 2}}
    assert jinit.to_config(jinit.from_config(config)) == config
