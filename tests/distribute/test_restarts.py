"""When a job starts again, and on which devices. The processes are real, but train nothing."""

import contextlib
import functools
import json
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from official_ext.common.errors import DivergedError, ReportedError, UserError
from official_ext.distribute import cluster_env, launcher, process_main
from official_ext.distribute.failures import RankFailedError
from official_ext.distribute.launcher import RestartPolicy
from tests.distribute.ranks import wait_for

ERRORS = {"mistake": UserError, "diverged": DivergedError, "disk": ReportedError}


def wait_for_end(folder, gpu):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(Path(folder, f"pid-{gpu}").read_text()))
        wait_for(lambda: process.status() == psutil.STATUS_ZOMBIE)


def work(folder, policies, faults, restart=None):
    """Each attempt takes the next of `faults`: None, or what goes wrong on which GPU."""
    rank, gpu = cluster_env.local_rank(), cluster_env.gpu_index(-1)
    size = len(json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"])
    log = Path(folder, "starts")
    attempt = int(Path(folder, "attempt").read_text())
    fault, faulty_gpu = faults[attempt] or ("", None)
    if fault != "early":
        process_main.tell_launcher(policy=policies[min(attempt, len(policies) - 1)], model_dir="chosen", has_saved=True)
    Path(folder, f"pid-{gpu}").write_text(str(os.getpid()))
    with log.open("a") as file:
        print(attempt, rank, gpu, file=file)
    wait_for(lambda: sum(line.startswith(f"{attempt} ") for line in log.read_text().splitlines()) == size)
    if not fault:
        return restart and restart.model_dir
    if gpu == faulty_gpu:
        Path(folder, "attempt").write_text(str(attempt + 1))
        if fault in ERRORS:
            raise ERRORS[fault]("as it was")
        if fault == "signalled":
            signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(60)
        if fault == "late":  # Its peers notice before the launcher can.
            for peer in set(range(size)) - {gpu}:
                wait_for_end(folder, peer)
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    if fault != "late":
        wait_for_end(folder, faulty_gpu)
    if fault == "mistake":
        os._exit(6)  # As an engine does when a peer leaves before it has joined.
    raise RankFailedError("A peer went.")


def launch(folder, workers, faults, *policies):
    (folder / "attempt").write_text("0")
    arguments = {"folder": folder, "policies": policies, "faults": faults}
    return launcher.launch_with_restarts(
        "multi_worker_mirrored", workers, functools.partial(work, **arguments), lambda: policies[0]
    )


def gpus_used(folder):
    """By attempt, and then by rank."""
    starts = sorted(tuple(map(int, line.split())) for line in (folder / "starts").read_text().splitlines())
    return [[gpu for each, _, gpu in starts if each == attempt] for attempt in range(starts[-1][0] + 1)]


@pytest.mark.slow
def test_a_gpu_that_fails_twice_is_left_out_and_the_run_is_the_same(tmp_path):
    assert launch(tmp_path, 3, [("kill", 1), ("kill", 1), None], RestartPolicy(2, 1, 6)) == "chosen"
    assert gpus_used(tmp_path) == [[0, 1, 2], [0, 1, 2], [0, 2]]


@pytest.mark.slow
def test_a_death_that_shows_after_its_peers_have_failed_is_still_the_cause(tmp_path):
    with pytest.raises(RankFailedError, match=r"^Rank 1 was killed by SIGKILL") as raised:
        launch(tmp_path, 3, [("late", 1)], RestartPolicy(0))
    assert raised.value.ranks == (1,)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [0, 1])
def test_the_restarts_run_out(tmp_path, limit):
    with pytest.raises(RankFailedError, match=r"^Rank 1 was killed by SIGKILL"):
        launch(tmp_path, 2, [("kill", 1)] * 3, RestartPolicy(limit))
    assert len(gpus_used(tmp_path)) == limit + 1


@pytest.mark.slow
def test_a_chief_that_is_lost_before_it_has_read_the_config_is_restarted(tmp_path):
    assert launch(tmp_path, 1, [("early", 0), None], RestartPolicy(1)) is None
    assert gpus_used(tmp_path) == [[0], [0]]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "rank"), [("mistake", 1), ("diverged", 0), ("disk", 0)])
def test_only_a_lost_rank_is_retried(tmp_path, fault, rank):
    with pytest.raises(ERRORS[fault], match=r"^as it was$"):
        launch(tmp_path, 2, [(fault, rank), None], RestartPolicy(3))
    assert len(gpus_used(tmp_path)) == 1


@pytest.mark.slow
def test_a_job_that_was_told_to_stop_is_not_restarted(tmp_path):
    with pytest.raises(SystemExit, match="143"):
        launch(tmp_path, 1, [("signalled", 0), None], RestartPolicy(3))


@pytest.mark.slow
def test_a_gpu_that_has_gone_from_the_machine_is_done_without(tmp_path):
    launch(
        tmp_path, 2, [("kill", 1), ("mistake", 1), None], RestartPolicy(1, 1, 4, gpus=2), RestartPolicy(1, 1, 4, gpus=1)
    )
    assert gpus_used(tmp_path) == [[0, 1], [0, 1], [0]]


@pytest.mark.parametrize(
    ("min_workers", "batch", "losses", "expected"),
    [
        (1, 12, [(2, False)], [0, 1, 2, 3]),
        (1, 12, [(2, True), (1, True), (2, True)], [0, 1, 2, 3]),
        (1, 12, [(2, True), (2, True)], [0, 1, 3]),
        (1, 12, [(2, True), (0, False)], [1, 2, 3]),
        (1, 12, [(None, False), (None, False)], [0, 1, 2]),
        (1, 8, [(0, True), (0, True)], [1, 2]),
        (2, 8, [(0, True)] * 4, [2, 3]),
        (3, 8, [(0, True), (0, True)], [0, 1, 2, 3]),
        (None, 12, [(0, False)] * 3, [0, 1, 2, 3]),
    ],
)
def test_fewer_ranks_are_used_only_where_needed_and_allowed(min_workers, batch, losses, expected):
    ranks = launcher.Ranks(4)
    for rank, has_saved in losses:
        ranks.lose([] if rank is None else [rank], RestartPolicy(9, min_workers, batch), has_saved)
    assert ranks.devices == expected
