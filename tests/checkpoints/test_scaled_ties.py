"""An 8-bit table keeps its scale, also if the file holds it twice."""

import ml_dtypes
import numpy as np
import pytest

import jinit
from tests.checkpoints.helpers import KEY, tensors, zeros

TABLE = tensors({"table": (6, 4)})["table"].astype(ml_dtypes.float8_e4m3fn)


def copied_table(head_scale, glob, **options):
    stored = {
        "embed.weight": TABLE,
        "embed.weight_scale": np.float32(3),
        "lm_head.weight": TABLE.copy(),
        "lm_head.weight_scale": np.float32(head_scale),
    }
    source = jinit.checkpoint(stored, layout="torch", **options)
    model = {"embed": {"embedding": zeros(6, 4)}}
    copied = jinit.reinit(KEY, model, {glob: jinit.copy_from(source)})
    return copied["embed"]["embedding"]


@pytest.mark.parametrize(
    ("glob", "ignore"), [("embed/**", ()), ("**", "lm_head.weight_scale")]
)
def test_a_table_beside_its_tied_head_is_scaled(glob, ignore):
    expected = 3 * TABLE.astype("f4")
    np.testing.assert_array_equal(copied_table(3, glob, ignore=ignore), expected)


def test_a_head_with_another_scale_is_no_copy_of_the_table():
    with pytest.raises(ValueError, match=r"Nothing uses lm_head\.weight"):
        copied_table(2, "**", ignore="lm_head.weight_scale")
