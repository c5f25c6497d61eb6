import os
import pathlib
import re

import numpy as np
import pytest

import jinit
from jinit import Rule, recipes, where

# Files as format version 1 has them. They must open in every release: never edit one.
RELEASED = pathlib.Path(__file__).with_name("version_1")
TEXT = (RELEASED / "rules.yaml").read_text()
RULES = [
    Rule("encoder/**", jinit.keep),
    Rule("head/kernel", jinit.normal(1e-3)),
    Rule(where(role="bias", gate="forget"), jinit.ones, optional=True),
    *recipes.espnet("xavier_uniform"),
]
EVERY_KIND = [
    Rule(
        re.compile(r"dense_\d+", re.IGNORECASE),
        jinit.blend(jinit.he_normal(mode="fan_out"), 0.5, 1e-5),
    ),
    Rule(
        (where("größe/**", role=["bias", "scale"]) | "1") & ~where(layer="norm"),
        "zeros",
        fallback=True,
    ),
    Rule(
        "embed/*",
        jinit.with_rows(jinit.truncated_normal(1, upper=float("inf")), {0: jinit.keep}),
    ),
    Rule("**/qkv/kernel", jinit.blocks([jinit.compat.torch.xavier_uniform(2.0)] * 3)),
    *recipes.torch_default(),
    *recipes.keras_default(),
    *recipes.bert(0.01, truncated=True),
    *recipes.bert()[1:],
    *recipes.gpt2(12, residual=["**/out/*", "**/down/*"]),
    *recipes.llama(residual=re.compile("w[o2]"), head=None),
    *recipes.resnet(last_norm=where("**/bn3/*")),
    *recipes.mup({"name": {"kernel": np.ones((2, 3), "f4")}}, readout="name/*"),
    *recipes.forget_bias(2),
    *recipes.espnet("chainer", forget_bias=2, quirks=True),
]


@pytest.fixture
def load(tmp_path):
    def load(content, name="rules.yaml"):
        (tmp_path / name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return jinit.load_rules(tmp_path / name)

    return load


@pytest.mark.parametrize("file", sorted(RELEASED.iterdir()), ids=lambda file: file.name)
def test_released_files_open(file):
    assert jinit.load_rules(file) == (RULES if file.stem == "rules" else EVERY_KIND)


@pytest.mark.parametrize("name", ["rules.yaml", "rules.YML", "rules.json"])
@pytest.mark.parametrize("rules", [[], EVERY_KIND], ids=["none", "all"])
def test_round_trip(rules, name, tmp_path):
    jinit.save_rules(rules, tmp_path / name)
    assert jinit.load_rules(str(tmp_path / name)) == rules
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("xavier_uniform", "XavierUniform"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("version: 1\n", ""),
        TEXT.replace("1e-3", '"0.001"')
        .replace("version: 1", 'version: "1"')
        .replace("true", "'Yes'"),
        re.sub(r'(?<![\w"/])[a-z_]+', lambda word: word[0].upper(), TEXT),
        TEXT.replace("{name: normal,", "{<<: &base {name: normal, stddev: 5},"),
    ],
)
def test_files_as_people_save_them(content, load):
    assert load(content) == RULES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "rules:\n  - match: **/kernel\n    init: zeros",
            r"line 2, column \d+: .*needs quotes",
        ),
        ("rules:\n  - {match: *bias, init: zeros}", "line 2.*needs quotes"),
        ("rules:\n  - match: {a,b}\n    init: zeros", "line 2.*Put it in quotes"),
        (
            TEXT.replace("stddev", "stdev"),
            r"line 4, rules\[1\].init: Unknown key 'stdev'. Did you mean 'stddev'",
        ),
        (
            TEXT.replace("init: keep", "init: keep, Init: ones"),
            r"line 3, rules\[0\]: Duplicate key 'Init'",
        ),
        (TEXT + "rules: []", "line 7: Duplicate key 'rules'"),
        (
            TEXT.replace("forget", "forgot"),
            r"line 5, rules\[2\].where.gate.*Did you mean 'forget'",
        ),
        (TEXT.replace("1e-3", "-1"), "line 4.*0 or more"),
        (TEXT.replace(", init: keep", ""), "'init' is missing"),
        (TEXT.replace("espnet", "espnett"), "Did you mean 'espnet'"),
        ("version: 2\nnew_key: 1", "upgrade jinit"),
        ('rules: [{regex: "\\bhead", init: zeros}]', "single quotes"),
        ("rules: [{match: “head”, init: zeros}]", "typographic"),
        (TEXT.replace("1e-3", "0,02"), "line 4.*with a point"),
        (TEXT.replace("1e-3", "1:30"), "line 4.*real number"),
        (TEXT.replace("  - {where", " - {where"), "line 5.*indentation"),
        ("", "Expected a mapping"),
        ("rules: !!python/object/apply:os.getcwd []", "Tags are not supported"),
        ("rules: [{match: a, init: jax.nn.initializers.zeros}]", "no scheme named"),
        ("rules: [{regex: '(', init: zeros}]", "Bad regular expression"),
        ("rules: [{match: größe, init: zeros}]".encode("latin-1"), "UTF-8"),
    ],
)
def test_a_fault_is_reported_with_file_place_and_fix(content, message, load):
    with pytest.raises(ValueError, match=rf"rules\.yaml.*{message}"):
        load(content)


def test_duplicates_in_json_and_toml(load):
    with pytest.raises(ValueError, match=r"a\.json, rules\[0\]: Duplicate key 'match'"):
        load('{"rules": [{"match": "a", "match": "b", "init": "ones"}]}', "a.json")
    with pytest.raises(ValueError, match=r"a\.toml.*line 2.*duplicate"):
        load("version = 1\nversion = 1\n", "a.toml")


BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", TEXT + "#" * 2**20, "larger than 1 MiB"),
        ("a.yaml", BOMB, "aliases"),
        ("a.yaml", "rules: &loop [*loop]", "aliases"),
        ("a.yaml", "[" * 100_000, "32 deep"),
        (
            "a.yaml",
            "a0: &a0 x\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40)),
            "32 deep",
        ),
        ("a.json", "[" * 33 + "]" * 33, "32 deep"),
        ("a.json", "[" * 500_000, "32 deep"),
        ("a.toml", "a = " + "[" * 100_000, "32 deep"),
    ],
    ids=lambda value: value[:12],
)
def test_limits(name, content, message, load):
    with pytest.raises(ValueError, match=message):
        load(content, name)


@pytest.mark.parametrize(
    "rules",
    [
        {"a": lambda *_: 0},
        {(lambda param: True): "zeros"},
        {"a": jinit.per_param(repr)},
        {"a": jinit.copy_from({"a": np.ones(1)})},
        {"a": jinit.constant(np.arange(50_000) / 7)},
        recipes.torch_default()[:-1],
        recipes.gpt2(1, residual=lambda param: True),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file_whole(rules, tmp_path):
    file = tmp_path / "rules.json"
    file.write_text("old")
    with pytest.raises((TypeError, ValueError), match=r"saved|1 MiB"):
        jinit.save_rules(rules, file)
    assert (file.read_text(), os.listdir(tmp_path)) == ("old", [file.name])


def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    file = tmp_path / "rules.yaml"
    file.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*rules\.yaml"):
        jinit.save_rules(RULES, file)
    assert (file.read_text(), os.listdir(tmp_path)) == ("old", [file.name])


def test_saving_keeps_a_link_and_permissions(tmp_path):
    file, link = tmp_path / "real.yaml", tmp_path / "link.yaml"
    file.touch(0o640)
    link.symlink_to(file)
    jinit.save_rules(RULES, link)
    assert jinit.load_rules(file) == RULES
    assert file.stat().st_mode & 0o777 == 0o640


def test_leading_zeros_are_not_octal(load):
    assert load("- {match: 010, init: {name: constant, value: 010}}") == [
        Rule("010", jinit.constant(10))
    ]
