"""Runs against a real MLflow server on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import mlflow
import numpy as np
import pytest
from mlflow.utils.validation import _validate_metric_name

import official_ext
from official_ext.reporting.mlflow_logging import Mirror, Server, metric_key, tracking_sweep, tracking_uri
from official_ext.reporting.sweep_summary import SweepSummary, TrialSummary
from official_ext.training import callbacks
from official_ext.training.run_directory import RunDirectory
from tests import tiny

PASSWORD = "hunter2-s3cret"


class LocalServer:
    def __init__(self, folder):
        self.folder, self.process = folder, None
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.uri = f"http://127.0.0.1:{self.port}"
        self.uri_with_login = self.uri.replace("//", f"//ada:{PASSWORD}@")

    def start(self):
        if self.process:
            return
        options = [f"--port={self.port}", "--host=127.0.0.1", "--workers=1", "--backend-store-uri=sqlite:///mlflow.db"]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "mlflow", "server", *options],
            cwd=self.folder,
            env={**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            start_new_session=True,
        )
        deadline = time.monotonic() + 300
        while True:
            assert self.process.poll() is None and time.monotonic() < deadline, "The server did not start."
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.2)

    def send(self, number):
        os.killpg(self.process.pid, number)

    def stop(self):
        if self.process:
            self.send(signal.SIGKILL)
            self.process.wait()
            self.process = None


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    server = LocalServer(tmp_path_factory.mktemp("mlflow"))
    yield server
    server.stop()


@pytest.fixture
def server(shared_server):
    shared_server.start()
    return shared_server


def train(folder, listener=None, **changes):
    options = {"listeners": [listener] if listener else []}
    changes = {"tracking__mlflow_wait": 300, "task__data__classes": ["<b>x</b>", "land"], **changes}
    return tiny.train("fcn_land_cover", folder, options, **changes)


def runs_of(server, experiment):
    client = mlflow.MlflowClient(server.uri)
    return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def assert_no_password(folder, *texts):
    assert not [path for path in folder.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]
    assert not any(PASSWORD in text for text in texts)


@pytest.mark.slow
def test_a_resumed_and_exported_run_is_read_back_as_one(server, tmp_path, monkeypatch, capfd, warned):
    def interrupt(event):
        if isinstance(event, callbacks.Summarised) and event.step == 3:
            raise KeyboardInterrupt

    folder = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        train(folder, interrupt, tracking__mlflow=server.uri_with_login)
    assert [run.info.status for run in runs_of(server, "fcn_land_cover")[1]] == ["KILLED"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri_with_login)
    train(folder, trainer__train_steps=6, tracking__report=True)
    official_ext.export(folder)

    client, (run,) = runs_of(server, "fcn_land_cover")
    assert not warned
    assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
    assert run.data.params["task.train_data.global_batch_size"] == "4"
    assert (run.data.params["trainer.train_steps"], run.data.tags["changed.trainer.train_steps"]) == ("4", "6")
    rows = RunDirectory(folder).read_metrics()
    history = client.get_metric_history(run.info.run_id, metric_key("validation/iou/<b>x</b>"))
    assert sorted((each.step, each.value) for each in history) == [
        (row["step"], row["iou/<b>x</b>"]) for row in rows if row["split"] == "validation"
    ]
    losses = client.get_metric_history(run.info.run_id, "train/training_loss")
    assert sorted(each.step for each in losses) == [1, 2, 3, 4, 5, 6]
    (artifacts,) = server.folder.rglob(f"{run.info.run_id}/artifacts")
    assert {each.path for each in client.list_artifacts(run.info.run_id)} >= {"params.yaml", "report.html", "export"}
    for name in ("params.yaml", "report.html", "export/saved_model/saved_model.pb"):
        assert (artifacts / name).read_bytes() == (folder / name).read_bytes()
    assert_no_password(folder, *capfd.readouterr())
    assert_no_password(server.folder)


@pytest.mark.slow
def test_trials_nest_under_their_sweep(server, tmp_path):
    tracking = {"tracking.mlflow": server.uri, "tracking.mlflow_experiment": "nested", "tracking.mlflow_wait": 300}
    trials = [TrialSummary(0, "complete", {}, 0.75)]
    SweepSummary("fcn_land_cover", "mean_iou", True, "tpe", "none", 1, {}, [], trials).write(tmp_path)
    with tracking_sweep(official_ext.load_config("fcn_land_cover", params_override=tracking), tmp_path, {"a": 1}):
        train(tmp_path / "trial-000", **tracking)
    runs = {run.info.run_name: run for run in runs_of(server, "nested")[1]}
    sweep, trial = runs.pop(tmp_path.name), runs.pop("trial-000")
    assert not runs
    assert trial.data.tags["mlflow.parentRunId"] == sweep.info.run_id
    assert (sweep.info.status, sweep.data.metrics) == ("FINISHED", {"best/mean_iou": 0.75})


def send_a_sweep(folder, uri, experiment):
    SweepSummary("fcn_land_cover", "mean_iou", True, "tpe", "none", 1, {}, [], []).write(folder)
    tracking = {"tracking.mlflow": uri, "tracking.mlflow_experiment": experiment, "tracking.mlflow_wait": 300}
    with tracking_sweep(official_ext.load_config("fcn_land_cover", params_override=tracking), folder, {}):
        pass


@pytest.mark.slow
def test_a_refusal_gives_its_remedy_and_no_advice_to_try_again(server, tmp_path, monkeypatch, warned):
    monkeypatch.delenv("MLFLOW_ALLOW_FILE_STORE", raising=False)
    client = mlflow.MlflowClient(server.uri)
    client.delete_experiment(number := client.create_experiment("deleted"))
    send_a_sweep(tmp_path, server.uri, "deleted")
    send_a_sweep(tmp_path, str(tmp_path / "mlruns"), "any")
    (tmp_path / "mlflow.json").write_text('{"mine": 1}')
    send_a_sweep(tmp_path, server.uri, "any")
    deleted, file_store, foreign = warned
    assert f"mlflow experiments restore --experiment-id={number}" in deleted
    assert "sqlite:///mlflow.db" in file_store and "MLFLOW_ALLOW_FILE_STORE=true" in file_store
    assert "mlflow.json was not written by" in foreign and (tmp_path / "mlflow.json").read_text() == '{"mine": 1}'
    assert not any("same command" in each for each in warned)


@pytest.mark.slow
def test_the_scores_of_very_many_classes_are_left_out(server, tmp_path):
    client = mlflow.MlflowClient(server.uri)
    mirror = Mirror(client, Server(server.uri, "classes", 1), tmp_path)
    scores = {"accuracy": 0.5, "loss/main": 2.0, **{f"accuracy/{index}": 1.0 for index in range(257)}}
    mirror.send_rows([{"step": 1, "split": "validation", "elapsed_s": 1, **scores}])
    assert client.get_run(mirror.run_id).data.metrics == {"validation/accuracy": 0.5, "validation/loss/main": 2.0}


@pytest.mark.slow
def test_a_server_that_hangs_warns_once_and_later_gets_what_it_missed(server, tmp_path, warned):
    tracking = {"tracking.mlflow": server.uri, "tracking.mlflow_experiment": "hung"}
    server.send(signal.SIGSTOP)
    try:
        assert train(tmp_path, tracking__mlflow_wait=0.2, **tracking).metrics
    finally:
        server.send(signal.SIGCONT)
    assert len(warned) == 1 and "tracking.mlflow_wait" in warned[0]
    train(tmp_path, **tracking)
    client, (run,) = runs_of(server, "hung")
    assert sorted(each.step for each in client.get_metric_history(run.info.run_id, "train/accuracy")) == [1, 2, 3, 4]


@pytest.mark.slow
def test_training_finishes_when_the_server_stops_in_mid_run(server, tmp_path, capfd, warned):
    def stop_the_server(event):
        if event == callbacks.Saved(2):
            while not ((tmp_path / "mlflow.json").exists() and '"train"' in (tmp_path / "mlflow.json").read_text()):
                assert not warned
                time.sleep(0.05)
            server.stop()

    train(tmp_path, stop_the_server, tracking__mlflow=server.uri_with_login, tracking__mlflow_experiment="stopped")
    assert RunDirectory(tmp_path).read_metrics()[-1]["step"] == 4
    assert len(warned) == 1 and f"MLflow at {server.uri} " in warned[0]
    assert_no_password(tmp_path, *warned, *capfd.readouterr())


def test_the_environment_supplies_the_credentials_that_a_config_lacks(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://a:b@127.0.0.1:1")
    config = official_ext.load_config("fcn_land_cover")
    for configured in ("", "http://127.0.0.1:1", "http://127.0.0.1:2"):
        config.tracking.mlflow = configured
        assert tracking_uri(config) == (configured if configured.endswith("2") else "http://a:b@127.0.0.1:1")


def test_an_error_is_described_without_the_secrets_of_the_uri():
    server = Server(f"postgresql://ada:{PASSWORD}@127.0.0.1/db?token=t0ken", "e", 1)
    described = server.describe(ValueError(f"{server.uri} refused the password {PASSWORD}"))
    assert "refused" in described
    assert not any(secret in f"{described} {server} {server!r}" for secret in (PASSWORD, "t0ken", "ada"))


def test_any_name_becomes_a_distinct_key_that_mlflow_accepts():
    rng = np.random.default_rng(0)
    names = {"".join(rng.choice(list("a./<> _é\n:"), rng.integers(1, 7))) for _ in range(2000)} | {"a" * 400}
    keys = {metric_key(f"train/{name}") for name in names}
    assert len(keys) == len(names)
    for key in keys:
        _validate_metric_name(key)
    assert metric_key("validation/iou/traffic light") == "validation/iou/traffic light"
