"""Real kills of real processes. `--kills N` sets how many the random test makes."""

import logging
import os
import random
import signal
import subprocess
import sys
import threading
import time

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from support import assert_same_model, cluster, mixed_table, wait_until

import tallywood as tw
from tallywood.io import model_file


def worker_ids(client):
    return sorted(client.run(os.getpid).values())


def when_training(client, action):
    def wait_then_act():
        wait_until(lambda: "tallywood-fit" in str(client.processing()), 100)
        time.sleep(0.5)
        action()

    threading.Thread(target=wait_then_act, daemon=True).start()


@pytest.mark.timeout(0)
def test_a_worker_killed_at_a_random_moment_changes_nothing(device, tmp_path, request):
    X, _, label = mixed_table(20_000)
    frame = X.assign(y=label > 0)
    dd.from_pandas(frame, 6).to_parquet(tmp_path)
    sources = [tmp_path, frame, dd.read_parquet(tmp_path)]
    model = tw.BoostingClassifier(n_estimators=12, max_depth=5, device=device)
    held_out = {"eval_set": [(frame[:2000], "y")]}
    expected = tw.BoostingClassifier(**model.get_params()).fit(frame, "y", **held_out)
    chance, kills = random.Random(0), 0
    with cluster(2) as client, client.as_current(), dask.config.set({"tallywood.timeout": 60}):
        while kills < request.config.getoption("--kills"):
            client.wait_for_workers(2, timeout=60)
            source = sources[kills % 3]
            for _ in range(2):  # the second fit shows how long a warm one takes
                began = time.monotonic()
                model.fit(source, "y", **held_out)
            moment = chance.uniform(0, time.monotonic() - began)
            victim, before = chance.choice(worker_ids(client)), set(client.nthreads())
            killer = threading.Timer(moment, os.kill, (victim, signal.SIGKILL))
            killer.start()
            model.fit(source, "y", **held_out)
            kills += killer.finished.is_set()  # it counts only if it came during the fit
            killer.join()
            assert_same_model(model, expected)
            assert model.evals_result() == expected.evals_result()
            wait_until(lambda before=before: not before <= set(client.nthreads()), 60)


def test_training_goes_on_from_the_finished_rounds_with_a_replacement(caplog, capsys):
    X, y, _ = mixed_table(20_000)
    model = tw.BoostingRegressor(n_estimators=1200, device="cpu")
    fit = {"eval_set": [(X[:50], y[:50])], "verbose": 1}
    with cluster(1) as client, client.as_current(), caplog.at_level(logging.INFO, "tallywood"):
        (victim,) = worker_ids(client)
        when_training(client, lambda: os.kill(victim, signal.SIGKILL))
        model.fit(X, y, **fit)
        assert worker_ids(client) != [victim]
    assert "Going on" in caplog.text
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [
        f"[{at}]" for at in range(1200)
    ]
    assert_same_model(model, tw.BoostingRegressor(**model.get_params()).fit(X, y))


def test_a_cached_dataset_follows_a_cluster_that_grows_and_shrinks():
    X, y, _ = mixed_table(2000)
    model = tw.BoostingRegressor(n_estimators=3, device="cpu")
    expected = tw.BoostingRegressor(**model.get_params()).fit(X, y)
    with cluster(1) as client, client.as_current(), tw.Dataset(X, y) as data:
        (first,) = client.nthreads()
        model.fit(data)
        client.cluster.scale(2)
        client.wait_for_workers(2, timeout=60)
        assert_same_model(model.fit(data), expected)
        client.retire_workers([first], close_workers=True)
        assert_same_model(model.fit(data), expected)


def test_a_frozen_worker_meets_the_timeout(device):
    X, y, _ = mixed_table(2000)
    with cluster(2) as client, client.as_current():
        tw.BoostingRegressor(n_estimators=1, device=device).fit(X, y)
        victim = worker_ids(client)[0]
        when_training(client, lambda: os.kill(victim, signal.SIGSTOP))
        try:
            with (
                dask.config.set({"tallywood.timeout": "4s"}),
                pytest.raises(TimeoutError, match="4 s"),
            ):
                tw.BoostingRegressor(n_estimators=10**6, device=device).fit(X, y)
        finally:
            os.kill(victim, signal.SIGCONT)
        assert tw.BoostingRegressor(n_estimators=9, device=device).fit(X, y).score(X, y) > 0.5


def test_a_worker_paused_for_memory_meets_the_timeout():
    def pause(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = 1e-6

    with cluster(1) as client, client.as_current(), dask.config.set({"tallywood.timeout": "2s"}):
        client.run(pause)
        wait_until(lambda: "paused" in str(client.run(lambda dask_worker: dask_worker.status)), 10)
        with pytest.raises(TimeoutError, match="paused"):
            tw.BoostingRegressor(device="cpu").fit([[1.0]], [1.0])


def test_a_worker_killed_just_after_its_store_is_built(tmp_path):
    def stall_or_die(victim, marker):
        from tallywood.data.store import Store

        honest = Store.__init__

        def build(*arguments):
            honest(*arguments)
            if os.getpid() == victim:
                threading.Timer(0.3, os.kill, (victim, signal.SIGKILL)).start()
            elif not marker.exists():
                marker.touch()
                time.sleep(1.5)

        Store.__init__ = build

    X, y, _ = mixed_table(500)
    expected = tw.BoostingRegressor(n_estimators=2, device="cpu").fit(X, y)
    with cluster(2) as client, client.as_current():
        client.run(stall_or_die, worker_ids(client)[0], tmp_path / "stalled")
        assert_same_model(tw.BoostingRegressor(**expected.get_params()).fit(X, y), expected)
    assert (tmp_path / "stalled").exists()


def test_retries_are_bounded():
    def lose_contact():
        from tallywood.cluster.worker import WorkerLost
        from tallywood.trees.grower import Grower

        def grow(*_):
            raise WorkerLost("planted")

        Grower.grow = grow

    with cluster(1) as client, client.as_current():
        client.run(lose_contact)
        with pytest.raises(RuntimeError, match=r"Gave up after 5 attempts.*planted"):
            tw.BoostingRegressor(device="cpu").fit([[1.0]], [1.0])


def test_rows_that_differ_after_a_loss_are_never_mixed(tmp_path):
    def rows(seed):
        return pd.DataFrame(np.random.default_rng(seed).random((500, 2)), columns=["x", "y"])

    rows(0).to_parquet(tmp_path / "rows.parquet")
    with cluster(1) as client, client.as_current():
        (victim,) = worker_ids(client)

        def change_and_kill():
            rows(1).to_parquet(tmp_path / "rows.parquet")
            os.kill(victim, signal.SIGKILL)

        when_training(client, change_and_kill)
        with pytest.raises(RuntimeError, match="gave other rows"):
            tw.BoostingRegressor(n_estimators=10**6, device="cpu").fit(tmp_path, "y")


SCRIPT = """
import sys, tallywood as tw
model = tw.BoostingRegressor(n_estimators=1500, device=sys.argv[1])
model.fit("rows.parquet", "y", eval_set=[("rows.parquet", "y")], checkpoint="saved", verbose=1)
model.save("model.tw")
"""


def test_a_script_killed_outright_resumes_to_the_same_model(device, tmp_path):
    X, y, _ = mixed_table(3000)
    X.assign(y=y).to_parquet(tmp_path / "rows.parquet")
    command = [sys.executable, "-c", SCRIPT, device]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as first:
        try:
            wait_until((tmp_path / "saved/checkpoint.tw").exists, 100)
        finally:
            first.kill()
    assert not (tmp_path / "model.tw").exists()
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert 0 < len(output.splitlines()) < 1500
    expected = tw.BoostingRegressor(n_estimators=1500, device=device).fit(X, y, eval_set=[(X, y)])
    assert_same_model(tw.load(tmp_path / "model.tw"), expected)
    assert tw.load(tmp_path / "model.tw").evals_result() == expected.evals_result()


def test_a_checkpoint_of_other_data_or_settings_is_refused_by_name(tmp_path):
    X, y, _ = mixed_table(400)
    model = tw.BoostingRegressor(n_estimators=3)
    expected = tw.BoostingRegressor(n_estimators=3).fit(X, y, checkpoint=tmp_path)
    saved = (tmp_path / "checkpoint.tw").read_bytes()
    with pytest.raises(ValueError, match="max_depth=6, not 4"):
        tw.BoostingRegressor(n_estimators=3, max_depth=4).fit(X, y, checkpoint=tmp_path)
    for other in ((X, y.where(y.index != 7, 0)), (X.replace("red", "pink"), y), (X[::-1], y[::-1])):
        with pytest.raises(ValueError, match="other training data"):
            model.fit(*other, checkpoint=tmp_path)
    with pytest.raises(ValueError, match=r"other eval_set\[0\]"):
        model.fit(X, y, eval_set=[(X, y)], checkpoint=tmp_path)
    assert (tmp_path / "checkpoint.tw").read_bytes() == saved
    # Another layout of the same rows, or other threads, is the same fit.
    model.set_params(n_jobs=1).fit(dd.from_pandas(X, 3), y, checkpoint=tmp_path)
    assert_same_model(model, expected)


def test_a_full_disk_leaves_the_last_checkpoint_intact(tmp_path, monkeypatch):
    X, y, _ = mixed_table(400)
    honest, calls = os.fsync, iter(range(10**6))

    def fill_after_the_first(descriptor):
        if next(calls):
            raise OSError(28, "No space left on device")
        honest(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_after_the_first)
        with pytest.raises(OSError, match="Cannot write the checkpoint"):
            tw.BoostingRegressor(n_estimators=40).fit(X, y, checkpoint=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.tw"]
    assert 0 < len(model_file.read(tmp_path / "checkpoint.tw").arrays["history"]) < 40
    resumed = tw.BoostingRegressor(n_estimators=40).fit(X, y, checkpoint=tmp_path)
    assert_same_model(resumed, tw.BoostingRegressor(n_estimators=40).fit(X, y))
