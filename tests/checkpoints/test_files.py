import json
import sys

import numpy as np
import pytest

import jinit
from tests.checkpoints.helpers import KEY, rules_for, saved, tensors

VALUES = tensors({"a.bias": (3,), "b.bias": (3,)})
MODEL = {name: {"bias": np.zeros(3, "f4")} for name in "ab"}
INDEX = "model.safetensors.index.json"


def index(folder, **shards):
    weight_map = {f"{name}.bias": file for name, file in shards.items()}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}), "utf-8-sig")
    return folder / INDEX


@pytest.fixture
def sharded(tmp_path):
    files = {
        name: f"model-0000{n + 1}-of-00002.safetensors" for n, name in enumerate("ab")
    }
    for name, file in files.items():
        saved(tmp_path, {f"{name}.bias": VALUES[f"{name}.bias"]}, file)
    index(tmp_path, **files)
    return tmp_path


def assert_loads(source):
    loaded = jinit.reinit(KEY, MODEL, rules_for(source))
    for name in "ab":
        np.testing.assert_array_equal(loaded[name]["bias"], VALUES[f"{name}.bias"])


def test_a_file_its_folder_and_mappings(tmp_path):
    file = saved(tmp_path, VALUES)
    (tmp_path / "._model.safetensors").write_text("left by macOS")
    (tmp_path / "pytorch_model.bin").write_text("beside it, as on a hub")
    nested = {name: {"bias": VALUES[f"{name}.bias"]} for name in "ab"}
    for source in (file, str(file), tmp_path, VALUES, nested):
        assert_loads(source)
    assert_loads(dict(VALUES) | {"position_ids": np.arange(4)[None]})


def test_shards_also_as_links_into_a_cache(sharded, tmp_path_factory):
    assert_loads(sharded / INDEX)
    snapshot = tmp_path_factory.mktemp("snapshot")
    for file in sharded.iterdir():
        (snapshot / file.name).symlink_to(file)
    assert_loads(snapshot)


def test_a_missing_shard_or_index(sharded):
    (sharded / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="missing: model-00002-of-00002"):
        rules_for(sharded)
    (sharded / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match="their index is missing"):
        rules_for(sharded)


def test_an_index_that_is_wrong(sharded):
    first = "model-00001-of-00002.safetensors"
    with pytest.raises(ValueError, match=r"holds 'b\.bias', but it does not"):
        rules_for(index(sharded, a=first, b=first))
    for text, complaint in (('{"weight_map"', "not JSON"), ("[]", "no index")):
        (sharded / INDEX).write_text(text)
        with pytest.raises(ValueError, match=complaint):
            rules_for(sharded)


def test_an_index_stays_in_its_folder(tmp_path):
    outside, folder = saved(tmp_path, VALUES), tmp_path / "inner"
    folder.mkdir()
    for name in (f"../{outside.name}", str(outside), f"..\\{outside.name}"):
        with pytest.raises(ValueError, match="outside its folder"):
            rules_for(index(folder, a=name, b=name))


@pytest.mark.parametrize("length", [0, 5, 20, -1])
def test_a_truncated_file(length, tmp_path):
    file = saved(tmp_path, VALUES)
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(ValueError, match="is truncated"):
        rules_for(file)


@pytest.mark.parametrize("name", ["model.safetensors", INDEX])
def test_a_git_lfs_pointer(name, tmp_path):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    with pytest.raises(ValueError, match="Git LFS pointer"):
        rules_for(tmp_path)


def test_a_lone_shard_is_named_as_the_cause_of_what_is_missing(tmp_path):
    shard = saved(tmp_path, {"a.bias": VALUES["a.bias"]}, "m-001-of-002.safetensors")
    with pytest.raises(ValueError, match="one shard of several") as caught:
        jinit.reinit(KEY, MODEL, rules_for(shard))
    assert "jinit.keep" not in str(caught.value)


def test_other_mistakes(tmp_path):
    with pytest.raises(FileNotFoundError, match="downloads nothing"):
        rules_for("openai-community/gpt2")
    with pytest.raises(FileNotFoundError, match=r"no \.safetensors file"):
        rules_for(tmp_path)
    (tmp_path / "a.safetensors").write_text("<!DOCTYPE html><title>Sign in</title>")
    with pytest.raises(ValueError, match=r"not a safetensors file.*DOCTYPE"):
        rules_for(tmp_path)
    saved(tmp_path, VALUES)
    with pytest.raises(ValueError, match="several checkpoints"):
        rules_for(tmp_path)
    with pytest.raises(ValueError, match="holds no tensors"):
        rules_for({"epoch": 3})
    with pytest.raises(TypeError, match=r"jinit\.checkpoint"):
        jinit.copy_from(tmp_path)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"layout": "pytorch"}, "Did you mean 'torch'"),
        ({"rename": {"h.*": "blocks"}}, "takes no patterns"),
        ({"rename": {"": "encoder"}}, "at=path"),
        ({"rename": {"a": None}}, "Write names"),
        ({"ignore": [3]}, "takes globs"),
        ({"convert": np.negative}, "dict from globs"),
        ({"convert": {"a.*": lambda x: x.reshape(7)}}, r"failed on 'a\.bias'"),
    ],
)
def test_bad_arguments(options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        jinit.checkpoint(VALUES, **{"layout": "torch", **options})


def test_a_file_that_changes_before_it_is_read(tmp_path):
    rules = rules_for(saved(tmp_path, VALUES))
    saved(tmp_path, {"other": np.ones(1)})
    with pytest.raises(ValueError, match="has changed"):
        jinit.reinit(KEY, MODEL, rules)


def test_only_files_need_the_extra(tmp_path, monkeypatch):
    file = saved(tmp_path, VALUES)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert_loads(VALUES)
    with pytest.raises(ImportError, match="pip install safetensors"):
        rules_for(file)


def test_the_single_file_beats_older_shards_and_their_index(sharded):
    for shard in sharded.glob("model-*"):
        saved(sharded, dict.fromkeys(["a.bias", "b.bias"], np.zeros(3)), shard.name)
    saved(sharded, VALUES)
    assert_loads(sharded)
    (sharded / "model-00002-of-00002.safetensors").unlink()
    assert_loads(sharded)
    (sharded / INDEX).unlink()
    assert_loads(sharded)


def test_the_index_of_a_variant(sharded):
    (sharded / INDEX).rename(sharded / "model.safetensors.index.fp16.json")
    assert_loads(sharded)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "files", [["m.pth"] * 2, ["m-00001-of-00002.bin", "m-00002-of-00002.bin"]]
)
def test_pytorchs_own_files(files, is_zip, tmp_path):
    torch = pytest.importorskip("torch")
    homes = dict(zip(VALUES, files, strict=True))
    for file in files:
        content = {n: torch.tensor(VALUES[n]) for n in homes if homes[n] == file}
        torch.save(content, tmp_path / file, _use_new_zipfile_serialization=is_zip)
    if len(set(files)) > 1:
        (tmp_path / "m.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_loads(tmp_path)


def test_a_pickle_of_more_than_tensors_or_without_pytorch(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    torch.save(torch.nn.Linear(1, 1), tmp_path / "model.pt")
    with pytest.raises(ValueError, match="pickle of more than tensors"):
        rules_for(tmp_path)
    (tmp_path / "model.pt").write_bytes((tmp_path / "model.pt").read_bytes()[:100])
    with pytest.raises(ValueError, match="is damaged"):
        rules_for(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ValueError, match="pip install torch"):
        rules_for(tmp_path)


@pytest.mark.parametrize("state", [None, b"bytes", {"version": 2}])
def test_an_entry_that_is_no_tensor_matters_only_unless_ignored(state):
    source = {**VALUES, "a._extra_state": state}
    with pytest.raises(ValueError, match=r"Nothing uses these tensors:\n  - a\._extra"):
        jinit.plan(MODEL, rules_for(source))
    assert len(jinit.plan(MODEL, rules_for(source, ignore="**._extra_state"))) == 2
