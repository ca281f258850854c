import io
import os

import pytest
import torch
from torch import nn

import instep


def loaded(content, **options):
    buffer = io.BytesIO()
    torch.save(content, buffer)
    buffer.seek(0)
    return instep.load(buffer, **options)


def test_wrappers_prefixes_are_stripped():
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    by_block = nn.Sequential(model[0], nn.ModuleDict({"_orig_mod": model[1]}))
    wrapped = nn.ModuleDict({"_orig_mod": nn.ModuleDict({"module": by_block})})
    weights = loaded({"model": wrapped.state_dict(), "epoch": 3})["model"]
    torch.testing.assert_close(weights, model.state_dict())
    assert weights._metadata == model.state_dict()._metadata


def test_names_that_only_look_like_prefixes_stay():
    for names in (["module.a", "head.a"], ["submodule.a", "my_orig_mod.a"], ["a", "_orig_mod.a"]):
        assert list(loaded(dict.fromkeys(names, 0))) == names


def test_map_location_is_torchs_but_defaults_to_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
    assert loaded(torch.ones(1)).is_cpu
    for location in ("meta", torch.device("meta"), {"cuda:0": "meta"}):
        assert loaded(torch.ones(1), map_location=location).is_meta
    assert loaded(torch.ones(1), map_location=lambda storage, _: storage).is_cpu


def test_no_code_from_the_file_runs(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(instep.InstepError, match="runs no code"):
        loaded(MakesFolder())
    assert not (tmp_path / "ran").exists()


def test_checkpoints_load_whole_or_by_file_and_are_verified(tmp_path):
    checkpoints = instep.Checkpoints(tmp_path)
    old, new = (checkpoints.save(step, {"value": step}) for step in (1, 2))
    assert instep.load(tmp_path) == {"value": 2}
    assert instep.load(old) == {"value": 1}
    assert instep.load(new / "value.pt") == 2
    torch.save(3, new / "value.pt")
    with pytest.raises(instep.InstepError, match="damaged"):
        instep.load(new / "value.pt")
    with pytest.raises(instep.InstepError, match="no whole checkpoint"):
        instep.load(new)
    with pytest.warns(UserWarning, match="damaged"):
        assert instep.load(tmp_path) == {"value": 1}
