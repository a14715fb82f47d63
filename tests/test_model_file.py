import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_model, mixed_table

import tallywood as tw
from tallywood.io import model_file

FIXTURES = Path(__file__).parent / "fixtures"
ROWS = pd.DataFrame(
    {
        "size": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0] * 4,
        "colour": ["red", "red", "blue", None] * 6,
        "kind": ["a", "b", "c"] * 8,
    }
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    X, _, label = mixed_table(400)
    model = tw.BoostingClassifier(
        n_estimators=9, max_depth=2, max_bin=8, early_stopping_rounds=2, missing=-1
    )
    model.fit(X, np.array(["é", "b", "c"])[label], eval_set=[(X, np.array(["é", "b", "c"])[label])])
    path = tmp_path_factory.mktemp("models") / "model.tw"
    model.save(path)
    return X, model, path


def test_a_loaded_model_is_the_saved_one(saved, tmp_path):
    X, model, path = saved
    loaded = tw.load(path)
    assert_same_model(loaded, model)
    assert loaded.get_params() == model.get_params()
    assert loaded.evals_result() == model.evals_result()
    assert loaded.best_iteration == model.best_iteration
    assert loaded.feature_names_in_.tolist() == list(X)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    loaded.save(tmp_path / "again.tw")
    assert (tmp_path / "again.tw").read_bytes() == path.read_bytes()


@given(st.data())
def test_damage_is_an_error_or_harmless(saved, data):
    _, model, path = saved
    content = bytearray(path.read_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        content[at] ^= data.draw(st.integers(1, 255))
    else:
        del content[at:]
    damaged = path.with_name("damaged.tw")
    damaged.write_bytes(content)
    try:
        outcome = tw.load(damaged)
    except ValueError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert "damaged.tw is damaged" in outcome
    else:
        assert_same_model(outcome, model)  # the byte was one of the archive's unused fields


def rewritten(path, folder, change):
    header, arrays = model_file.read(path)
    change(header, arrays)
    model_file.write(folder / "changed.tw", header, arrays)
    return folder / "changed.tw"


def test_a_newer_file_asks_for_an_upgrade(saved, tmp_path):
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        tw.load(rewritten(saved[2], tmp_path, lambda header, _: header.update(version=99)))


@pytest.mark.parametrize("field", ["left", "feature"])
def test_trees_that_point_outside_themselves_are_refused(saved, tmp_path, field):
    with pytest.raises(ValueError, match="malformed"):
        tw.load(
            rewritten(saved[2], tmp_path, lambda _, arrays: arrays["nodes"][field].put(0, 10**6))
        )


def test_the_file_is_json_and_plain_arrays(saved):
    with zipfile.ZipFile(saved[2]) as archive:
        header = json.loads(archive.read("header.json"))
        assert header["schema"]["classes"] == ["b", "c", "é"]
        for name in header["arrays"]:
            assert np.load(archive.open(f"{name}.npy"), allow_pickle=False).dtype != object


def test_a_model_from_a_gpu_opens_where_there_is_none(saved, tmp_path):
    path = rewritten(
        saved[2], tmp_path, lambda header, _: header["settings"].update(device="cuda:63")
    )
    np.testing.assert_array_equal(tw.load(path).predict(saved[0]), saved[1].predict(saved[0]))


def test_a_failed_save_leaves_the_old_file(saved, tmp_path, monkeypatch):
    (tmp_path / "model.tw").write_text("old")
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        saved[1].save(tmp_path / "model.tw")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model.tw", "old")]


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("*/*.tw")), ids=lambda p: p.parent.name + p.stem
)
def test_files_of_every_released_format_open_and_predict_as_they_did(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    model = tw.load(path)
    assert model.classes_.tolist() == ["a", "b", "c"]
    np.testing.assert_allclose(model.predict_proba(ROWS[:6]), expected, rtol=1e-12)


@pytest.mark.parametrize(
    "folder", sorted(FIXTURES.glob("*/half-done")), ids=lambda p: p.parent.name
)
def test_checkpoints_of_every_released_format_resume(folder, tmp_path, capsys):
    shutil.copytree(folder, tmp_path / "saved")
    model, fit = tw.BoostingRegressor(n_estimators=4), {"eval_set": [(ROWS, "size")]}
    model.fit(ROWS, "size", checkpoint=tmp_path / "saved", verbose=1, **fit)
    assert capsys.readouterr().out.startswith("[1]")
    assert_same_model(model, tw.BoostingRegressor(n_estimators=4).fit(ROWS, "size", **fit))
