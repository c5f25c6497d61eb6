import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jinit
from jinit import where
from jinit._rules.globs import compile_glob

TREE = {
    "encoder": {
        name: {"kernel": np.ones((2, 2), "f4"), "bias": np.ones(2, "f4")}
        for name in ("a1", "b2")
    },
    "norm": {"scale": np.ones(2, "f4")},
    "kernel": np.ones((2, 2), "f4"),
}
NAMES = st.text("ab.[]?!\\", max_size=2)


@pytest.mark.parametrize(
    ("selector", "paths"),
    [
        ("kernel", "kernel"),
        ("**/kernel", "encoder/a1/kernel encoder/b2/kernel kernel"),
        ("*/*", "norm/scale"),
        ("encoder/{a*,c}/**", "encoder/a1/bias encoder/a1/kernel"),
        ("{norm/**,encoder/*2/{bias,x}}", "encoder/b2/bias norm/scale"),
        ("{norm, other}/{scale}/**", "norm/scale"),
        (re.compile(r"1/b"), "encoder/a1/bias"),
        (lambda param: param.fan_in is None, "norm/scale"),
        (where(role="bias") & ~where("**/a1/*"), "encoder/b2/bias"),
        ("kernel" | where(layer="norm"), "kernel norm/scale"),
        (where("**/b2/*", role=["bias", "scale"]), "encoder/b2/bias"),
    ],
)
def test_what_a_selector_matches(selector, paths):
    plan = jinit.plan(TREE, [(selector, "zeros")])
    assert sorted(path for path, (part,) in plan.items() if part.rule) == paths.split()


def by_definition(pattern, path):
    if not pattern:
        return not path
    if pattern[0] == "**":
        return any(
            by_definition(pattern[1:], path[skip:]) for skip in range(len(path) + 1)
        )
    segment = re.escape(pattern[0]).replace(r"\*", ".*")
    return bool(path and re.fullmatch(segment, path[0])) and by_definition(
        pattern[1:], path[1:]
    )


@given(
    pattern=st.lists(
        NAMES | st.sampled_from(["*", "**", "**", "a*", "*b"]), min_size=1, max_size=4
    ),
    paths=st.lists(st.lists(NAMES, min_size=1, max_size=5), min_size=10, max_size=10),
)
def test_globs_follow_their_definition(pattern, paths):
    for path in paths:
        assert compile_glob("/".join(pattern))("/".join(path)) == by_definition(
            pattern, path
        )


@pytest.mark.parametrize(
    ("pattern", "path"),
    [("*a" * 20 + "*c*b", "a" * 80 + "b"), ("**/a/" * 20 + "c/**/b", "a/" * 80 + "b")],
    ids=["stars", "double stars"],
)
def test_a_glob_that_backtracking_would_never_finish(pattern, path):
    assert not compile_glob(pattern)(path)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (
            {"encoder/a1/kernal": "zeros"},
            r"rules\[0\].*nearest paths are 'encoder/a1/kernel'",
        ),
        ({"params/norm/scale": "zeros"}, "Did you mean 'norm/scale'"),
        ({"norm.scale": "zeros"}, "Did you mean 'norm/scale'"),
        ({"encoder": "zeros"}, r"Did you mean 'encoder/\*\*'"),
        ({"*/bias": "zeros"}, r"Did you mean '\*\*/bias'"),
        ({where(gate="forget"): "ones"}, "The tree has: dense bias.*optional=True"),
        ({"**": "zeros", "norm/*": "ones"}, r"rules\[1\].*shadowed by rules\[0\]"),
        ({"**": "he_normal"}, r"'norm/scale', under rules\[0\].*fan_in="),
        ({"**": "he_norml"}, "Did you mean 'he_normal'"),
        ({"**": jinit.he_normal}, r"Write he_normal\(\)"),
        ({"**": 0.0}, r"constant\(0.0\)"),
        ({"**kernel": "zeros"}, "whole segment"),
        ({"{a,b": "zeros"}, "braces"),
        ([(jinit.zeros, "**/bias")], "selector comes first"),
        ([(jinit.zeros, "bias")], "selector comes first"),
        ([[jinit.Rule("**", "zeros")]], "Unpack a recipe"),
        (jinit.zeros, "list of"),
        (
            {"**": jinit.per_param(lambda param: None)},
            "'encoder/a1/bias'.*None is not an initializer",
        ),
    ],
)
def test_a_bad_rule_is_named_with_its_fix(rules, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jinit.plan(TREE, rules)


def test_bad_selectors():
    with pytest.raises(ValueError, match="Did you mean 'kernel'"):
        where(role="kernal")
    with pytest.raises(TypeError, match="&"):
        _ = where(role="bias") and where(layer="dense")


def test_order_optional_and_unmatched():
    rules = [
        jinit.Rule("**", "ones", fallback=True),
        jinit.Rule("nothing", "ones", optional=True),
        ("kernel", "zeros"),
    ]
    plan = jinit.plan(TREE, rules, unmatched="error")
    assert (plan["kernel"][0].action, plan["norm/scale"][0].action) == (
        jinit.zeros,
        jinit.ones,
    )
    with pytest.raises(ValueError, match=r"(?s)No rule matches.*norm/scale"):
        jinit.plan(TREE, rules[1:], unmatched="error")
