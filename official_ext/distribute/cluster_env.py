"""What the environment says about this process's job, and warnings of odd launches. It does not load TensorFlow."""

import dataclasses
import json
import os
import socket

from official_ext.common import environment
from official_ext.common.errors import UserError

# Set by our own launcher: the process's place among those of its kind on this machine.
LOCAL_RANK = "OFFICIAL_EXT_LOCAL_RANK"
# Likewise: its GPU, which differs from its place once a restart has left one out.
GPU_INDEX = "OFFICIAL_EXT_GPU_INDEX"
MULTI_PROCESS_STRATEGIES = ("horovod", "multi_worker_mirrored", "parameter_server")

_LOCAL_SIZES = ("HOROVOD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_EXAMPLE = '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclasses.dataclass(frozen=True)
class TfConfig:
    """`TF_CONFIG`: each job's addresses, and which of them this process is."""

    jobs: dict[str, list[str]]
    job: str
    index: int

    @property
    def ranks(self) -> list[str]:
        """The addresses of the processes that train in step, the chief's first."""
        return [*self.jobs.get("chief", ()), *self.jobs.get("worker", ())]

    @property
    def address(self) -> str:
        return self.jobs[self.job][self.index]


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not 0 < int(port) < 65536:
        raise ValueError(f"'{address}' is not host:port")
    return host, int(port)


def is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError:
        return False
    return True


def tf_config() -> TfConfig | None:
    """None where `TF_CONFIG` names no cluster."""
    try:
        given = json.loads(os.environ.get("TF_CONFIG", "").strip() or "{}")
        if not given.get("cluster"):
            return None
        config = TfConfig(dict(given["cluster"]), given["task"]["type"], int(given["task"].get("index", 0)))
        addresses = [host_and_port(address) for job in config.jobs.values() for address in job]
        if len(set(addresses)) < len(addresses):
            raise ValueError("an address is given twice")
        if not 0 <= config.index < len(config.jobs.get(config.job, ())):
            raise ValueError(f"the cluster has no {config.job} {config.index}")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        what = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"TF_CONFIG: {what}. It should look like {_EXAMPLE}") from None
    if config.job not in ("chief", "worker", "ps"):
        raise UserError(
            f"TF_CONFIG: the task type is '{config.job}'; use chief, worker or ps."
            " For an evaluator, run --mode=continuous_eval."
        )
    return config


def int_variable(name: str) -> int:
    """A variable's value; 0 if it is not set, or is no number."""
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def local_rank() -> int | None:
    """None unless our own launcher started this process."""
    return int_variable(LOCAL_RANK) if LOCAL_RANK in os.environ else None


def gpu_index(default: int) -> int:
    return int_variable(GPU_INDEX) if GPU_INDEX in os.environ else default


def local_size() -> int:
    """The ranks on this machine, where a launcher has said."""
    return max(1, *map(int_variable, _LOCAL_SIZES))


def mpi_size() -> int:
    """The ranks that mpirun started. `srun --mpi=pmi2` sets PMI's variables too, but to its own tasks' numbers."""
    is_from_srun = (int_variable("PMI_SIZE"), int_variable("PMI_RANK")) == (slurm_size(), int_variable("SLURM_PROCID"))
    return int_variable("OMPI_COMM_WORLD_SIZE") or (0 if is_from_srun else int_variable("PMI_SIZE"))


def slurm_size() -> int:
    """The tasks that `srun` started. A batch script itself is none."""
    return int_variable("SLURM_STEP_NUM_TASKS")


def is_bound_to_a_gpu() -> bool:
    """Whether `srun --gpus-per-task` has hidden the other tasks' GPUs from this one."""
    return local_rank() is None and "SLURM_GPUS_PER_TASK" in os.environ


def is_launched_process(strategy: str) -> bool:
    """Whether a launcher has started this process as one of the strategy's."""
    if strategy == "horovod":
        return bool(int_variable("HOROVOD_SIZE") or mpi_size() or slurm_size() > 1)
    return strategy in MULTI_PROCESS_STRATEGIES and tf_config() is not None


def strategy_for(asked: str) -> str:
    """The strategy to use. The default one gives way to a launcher's, or each process would train alone."""
    if asked == "one_device" or is_launched_process(asked):
        return asked
    config, found, starter = tf_config(), None, ""
    if config and sum(map(len, config.jobs.values())) > 1:
        found, starter = "parameter_server" if config.jobs.get("ps") else "multi_worker_mirrored", "TF_CONFIG"
    elif max(int_variable("HOROVOD_SIZE"), mpi_size(), slurm_size()) > 1:
        found, starter = "horovod", "horovodrun, mpirun or srun"
    if found and asked != "mirrored":
        raise UserError(f"--strategy={asked}: this process is one of several, by {starter}. Use --strategy={found}.")
    return found or asked


# One core is two of the system's CPUs where it has two threads.
_ONE_CORE = 2


def binding_warnings() -> list[str]:
    """Warnings about the cores and GPUs that Slurm or mpirun has given this process."""
    warnings = []
    cores, ranks = environment.usable_cores(), local_size()
    share = (os.cpu_count() or 1) // ranks
    if cores <= _ONE_CORE and share >= 2 * cores and (fix := _how_to_get_cores(cores, share)):
        warnings.append(
            f"This process may use {cores} of the machine's {os.cpu_count()} CPUs, too few to keep a GPU fed. {fix}"
        )
    if is_bound_to_a_gpu() and ranks > 1:
        warnings.append(
            "--gpus-per-task hides the other ranks' GPUs, which can make NCCL fail or hang."
            f" Ask Slurm for --gpus-per-node={ranks} instead."
        )
    return warnings


def _how_to_get_cores(cores: int, share: int) -> str:
    if local_rank() is not None:
        return ""
    if mpi_size():
        return "Start mpirun with --bind-to none."
    if "SLURM_JOB_ID" in os.environ and not 0 < int_variable("SLURM_CPUS_PER_TASK") <= cores:
        return f"Give --cpus-per-task={share} to both sbatch and srun."
    return ""


def restart_warnings(strategy: str, max_restarts: int, min_workers: int | None) -> list[str]:
    """Warnings about restart settings that cannot act in this job."""
    if max_restarts and local_rank() is None:
        return [
            "runtime.max_restarts has no effect: only processes that --workers starts are restarted, under"
            f" {', '.join(MULTI_PROCESS_STRATEGIES)}. Under Slurm, requeue the job."
        ]
    if min_workers and not max_restarts:
        return ["runtime.min_workers has no effect while runtime.max_restarts is 0."]
    if min_workers and strategy == "parameter_server":
        return ["runtime.min_workers has no effect under parameter_server, which goes on while any worker is left."]
    return []
