"""The launcher and the hub, with real processes."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from official_ext.common.errors import UserError
from official_ext.distribute import launcher
from official_ext.distribute.failures import RankFailedError
from tests.distribute import ranks


def survivors(folder):
    pids = [int(path.read_text()) for path in folder.glob("pid-*")]
    assert len(pids) == 3
    statuses = {each.pid: each.info["status"] for each in psutil.process_iter(["status"])}
    return [pid for pid in pids if statuses.get(pid, psutil.STATUS_ZOMBIE) != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_the_chief_gives_the_result_the_console_and_the_events(tmp_path, capfd):
    received = []
    assert ranks.launch(tmp_path, [received.append]) == [0, 1, 2]
    assert received == [ranks.Event(7, None)]
    assert capfd.readouterr().err == "rank 0 is here\n"
    assert not survivors(tmp_path)


@pytest.mark.slow
def test_a_listeners_own_error_comes_out(tmp_path):
    with pytest.raises(ZeroDivisionError):
        ranks.launch(tmp_path, [lambda event: 1 / 0])
    assert not survivors(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "faulty_rank", "message"),
    [
        ("crash", 2, r"(?s)^Rank 2 failed:\nThe plug-in \S+ranks.py failed in .*ZeroDivisionError: a bug in the task$"),
        ("exit", 1, r"(?s)^Rank 1 ended with status 3.*out of disk$"),
        ("abort", 1, r"(?s)^Rank 1 was killed by SIGABRT.*invalid pointer\n  Fatal Python error.*_abort_from_depth$"),
        ("stuck", 2, r"^Rank 2 got stuck: no progress for 3 s"),
        ("frozen", 1, r"^Rank 1 got stuck"),
        ("frozen", 0, r"^Rank 0 got stuck"),
    ],
)
def test_a_fault_ends_the_job_and_names_the_rank(tmp_path, fault, faulty_rank, message):
    with pytest.raises(RankFailedError, match=message) as caught:
        ranks.launch(tmp_path, fault=fault, faulty_rank=faulty_rank, stall_timeout_s=3 if "stuck" in message else 60)
    assert caught.value.exit_status == 1
    assert not survivors(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("faulty_rank", [0, 2])
def test_one_ranks_user_error_is_the_jobs(tmp_path, capfd, faulty_rank):
    with pytest.raises(UserError, match=r"^task\.seed: fix it\.$"):
        ranks.launch(tmp_path, fault="mistake", faulty_rank=faulty_rank)
    assert "fix it" not in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_no_process_outlives_the_launcher(tmp_path, request, number, status):
    with subprocess.Popen([sys.executable, "-m", ranks.__name__, tmp_path], cwd=request.config.rootpath) as started:
        ranks.wait_for(lambda: len(list(tmp_path.glob("ready-*"))) == 3)
        os.kill(int((tmp_path / "pid-2").read_text()), signal.SIGSTOP)
        started.send_signal(number)
    assert started.returncode == status
    ranks.wait_for(lambda: not survivors(tmp_path))


@pytest.mark.slow
def test_the_launcher_does_not_load_tensorflow():
    program = (
        "import sys, official_ext; from official_ext.distribute import launcher; official_ext.train\n"
        "with launcher.process_specs('horovod', 2) as specs:\n"
        "    print(specs[1].environment['HOROVOD_GLOO_RENDEZVOUS_ADDR'])\n"
        "print('tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["127.0.0.1", "False"]


def test_cores_are_shared_equally():
    assert [launcher.cores_for([0, 1, 4, 5, 6], index, 2) for index in range(2)] == [(0, 1), (4, 5)]
    assert launcher.cores_for([0, 1], 2, 3) == ()
