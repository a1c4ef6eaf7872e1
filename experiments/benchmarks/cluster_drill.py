"""Runs the manual's cluster commands for real, on a tiny task, and compares each run's weights with our launcher's.

    apt-get install openmpi-bin libopenmpi-dev slurmctld slurmd slurm-client munge iproute2
    official-ext install-horovod
    python experiments/benchmarks/cluster_drill.py FOLDER [horovodrun] [mpirun] [srun] [sbatch]

Run it as root, on Linux with two cores or more, with the environment activated. It enters namespaces of its own,
where the only network is loopback, and every daemon ends with it. It leaves the machine's own Slurm alone.
"""

import argparse
import functools
import json
import math
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
SBATCH = HERE.parent / "slurm" / "train.sbatch"
INSIDE = "CLUSTER_DRILL_INSIDE"
PROGRAMS = ("unshare", "ip", "official-ext", "horovodrun", "mpirun", "munged", "slurmctld", "slurmd", "sbatch")
TINY = {
    "task": {
        "data": {"path": "demo", "demo_examples": 20},
        "model": {"input_size": [32, 32], "width": 0.0625},
        "train_data": {"global_batch_size": 4},
    },
    "trainer": {"train_steps": 8, "steps_per_loop": 1, "checkpoint_interval": 2, "validation_interval": 0},
    "runtime": {"num_gpus": 0},
    "tracking": {"report": False, "sample_predictions": 0},
}
FLAGS = ["--experiment=vgg16_custom", "--config_file=tiny.json"]
TRAIN = [sys.executable, str(HERE.parents[1] / "train.py"), *FLAGS]
SLURM_CONF = """ClusterName=drill
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=pmi2
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
MessageTimeout=60
{node} NodeAddr=127.0.0.1
PartitionName=all Nodes=ALL Default=YES
"""


def output(*command: str) -> str:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(command)} ended with status {result.returncode}:\n{result.stdout}")
    return result.stdout


def wait_for(what: str, is_ready: Callable[[], object]) -> None:
    deadline = time.monotonic() + 900
    while not is_ready():
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting for {what}. The logs are in {Path.cwd()}.")
        time.sleep(1)


def check(what: str, holds: bool, printed: str = "") -> None:
    print(f"{'ok' if holds else 'FAILED'}: {what}", flush=True)
    if not holds:
        sys.exit(printed or 1)


def check_weights(run: str) -> None:
    import numpy as np
    import tensorflow as tf

    ours, theirs = (tf.train.load_checkpoint(each) for each in (run, "reference"))
    names = [name for name in theirs.get_variable_to_shape_map() if name.startswith(("model", "global_step"))]
    gap = max(float(np.abs(ours.get_tensor(name) - theirs.get_tensor(name)).max()) for name in names)
    check(f"{run}: {len(names)} tensors differ from the reference by at most {gap:g}", gap < 1e-6)


def horovodrun() -> None:
    for engine in ("Gloo", "MPI"):
        run, choice = f"horovodrun-{engine}", f"--{engine.lower()}"
        printed = output("horovodrun", choice, "-np", "2", "-H", "localhost:2", *TRAIN, f"--model_dir={run}")
        check(f"horovodrun {choice} trains on two ranks", f"2 Horovod ranks ({engine})" in printed, printed)
        check_weights(run)


def mpirun() -> None:
    printed = output("mpirun", "--bind-to", "none", "-np", "2", "-H", "localhost:2", *TRAIN, "--model_dir=mpirun")
    check("mpirun trains on two ranks", "2 Horovod ranks (MPI)" in printed, printed)
    check_weights("mpirun")


def start_daemon(*command: str) -> None:
    with open(f"{command[0]}.log", "w") as log:
        subprocess.Popen(command, stdout=log, stderr=log)


@functools.cache
def start_slurm() -> None:
    folder = Path.cwd()
    Path("munge.key").touch(0o600)
    Path("munge.key").write_bytes(secrets.token_bytes(128))
    places = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    start_daemon("munged", "--foreground", *(f"--{flag}={folder}/munge.{end}" for flag, end in places.items()))
    wait_for("munged", Path("munge.socket").exists)
    node = output("slurmd", "-C").splitlines()[0]
    Path("slurm.conf").write_text(SLURM_CONF.format(folder=folder, node=node))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    for name in ("state", "spool"):
        Path(name).mkdir()
    start_daemon("slurmctld", "-D")
    start_daemon("slurmd", "-D")
    wait_for("Slurm's node", lambda: "idle" in subprocess.run(["sinfo"], capture_output=True, text=True).stdout)
    # The script is the manual's, but for the GPUs, which this node does not have.
    Path("train.sbatch").write_text(re.sub(r"#SBATCH --gpus.*\n", "", SBATCH.read_text()))


def submit(run: str, *flags: str) -> str:
    resources = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", "--time=30", f"--output={run}.out"]
    return output("sbatch", "--parsable", *resources, "train.sbatch", run, *FLAGS, *flags).strip()


def field(job: str, name: str) -> str:
    return dict(re.findall(r"(\w+)=(\S*)", output("scontrol", "show", "job", job)))[name]


def has_ended(job: str) -> bool:
    return field(job, "JobState") in ("COMPLETED", "FAILED", "TIMEOUT")


def check_end(job: str, run: str, what: str, status: int, requeues: int, *messages: str) -> None:
    wait_for(f"job {job}", lambda: has_ended(job))
    printed, found = Path(f"{run}.out").read_text(), (field(job, "ExitCode"), field(job, "Restarts"))
    holds = found == (f"{status}:0", str(requeues)) and all(message in printed for message in messages)
    check(f"{what}: status {found[0]}, {found[1]} requeues", holds, printed)


def srun() -> None:
    start_slurm()
    choice = ["--mpi=pmix", "--export=ALL,HOROVOD_CONTROLLER=mpi"]
    printed = output("srun", "--ntasks=2", *choice, *TRAIN, "--model_dir=srun")
    check("srun --mpi=pmix trains on two ranks", "2 Horovod ranks (MPI)" in printed, printed)
    check_weights("srun")


def sbatch() -> None:
    start_slurm()
    job = submit("sbatch", f"--import={HERE / 'cluster_faults.py'}")
    wait_for("the second attempt", lambda: Path("waiting").exists() or has_ended(job))
    if not has_ended(job):
        # Brings the limit so near that Slurm's warning, two minutes before it, is due.
        hours, minutes, seconds = map(int, field(job, "RunTime").split(":"))
        limit = hours * 60 + minutes + math.ceil(seconds / 60 + 1.5)
        output("scontrol", "update", f"JobId={job}", f"TimeLimit={limit}")
        wait_for("the second requeue", lambda: field(job, "Restarts") == "2" or has_ended(job))
        output("scontrol", "update", f"JobId={job}", "TimeLimit=30")
    messages = ("2 Horovod ranks (Gloo)", "Rank 1 died", "Stopped by SIGTERM and saved at step 5")
    check_end(job, "sbatch", "a job under pmi2 goes on after a lost rank and the time limit", 0, 2, *messages)
    check_weights("sbatch")

    os.environ["SLURM_MPI_TYPE"] = "none"
    rate = {"type": "constant", "constant": {"learning_rate": 1e30}}
    diverging = json.dumps({"trainer": {"optimizer_config": {"learning_rate": rate}}})
    job = submit("diverged", f"--params_override={diverging}")
    check_end(job, "diverged", "divergence is not requeued", 1, 0, "training diverged")
    job = submit("mistake", "--params_override=task.train_data.global_batch_size=5")
    check_end(job, "mistake", "an error in the config is not requeued", 2, 0, "does not divide")


def main() -> None:
    drills = {drill.__name__: drill for drill in (horovodrun, mpirun, srun, sbatch)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder, for the runs and logs")
    parser.add_argument("drills", nargs="*", help=f"any of {', '.join(drills)}; all by default")
    options = parser.parse_args()
    if unknown := set(options.drills) - set(drills):
        parser.error(f"no such drill: {', '.join(unknown)}")
    if options.folder.exists():
        parser.error(f"{options.folder} exists already")
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        parser.error(f"not on PATH: {', '.join(missing)}. See --help.")
    if INSIDE not in os.environ:
        os.environ[INSIDE] = "1"
        namespaces = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        os.execvp("unshare", ["unshare", *namespaces, sys.executable, *sys.argv])
    output("hostname", "localhost")
    output("ip", "link", "set", "lo", "up")
    # With 127.0.0.1 alone, glibc takes the machine to have no IPv4, and Slurm cannot look up its own address.
    output("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    options.folder.mkdir(parents=True)
    os.chdir(options.folder)
    Path("tiny.json").write_text(json.dumps(TINY))
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1", TF_NUM_INTRAOP_THREADS="1")
    os.environ.update(OMPI_MCA_oob_tcp_if_include="lo")  # Open MPI passes over loopback unless it is named.
    output(*TRAIN, "--strategy=horovod", "--workers=2", "--model_dir=reference")
    for name in options.drills or drills:
        drills[name]()


if __name__ == "__main__":
    main()
