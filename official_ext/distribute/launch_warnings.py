"""Ways of starting a job that work, but not as the user would expect. It does not load TensorFlow."""

import os

from official_ext.common import environment
from official_ext.distribute import cluster_env

# One core is two of the system's CPUs where it has two threads.
_ONE_CORE = 2


def of_binding() -> list[str]:
    """Warnings about the cores and GPUs that Slurm or mpirun has given this process."""
    warnings = []
    cores, ranks = environment.usable_cores(), cluster_env.local_size()
    share = (os.cpu_count() or 1) // ranks
    if cores <= _ONE_CORE and share >= 2 * cores and (fix := _how_to_get_cores(cores, share)):
        warnings.append(
            f"This process may use {cores} of the machine's {os.cpu_count()} CPUs, too few to keep a GPU fed. {fix}"
        )
    if cluster_env.is_bound_to_a_gpu() and ranks > 1:
        warnings.append(
            "--gpus-per-task hides the other ranks' GPUs, which can make NCCL fail or hang."
            f" Ask Slurm for --gpus-per-node={ranks} instead."
        )
    return warnings


def _how_to_get_cores(cores: int, share: int) -> str:
    if cluster_env.local_rank() is not None:
        return ""
    if cluster_env.mpi_size():
        return "Start mpirun with --bind-to none."
    if "SLURM_JOB_ID" in os.environ and not 0 < cluster_env.number("SLURM_CPUS_PER_TASK") <= cores:
        return f"Give --cpus-per-task={share} to both sbatch and srun."
    return ""


def of_restarts(strategy: str, max_restarts: int, min_workers: int | None) -> list[str]:
    """Warnings about restart settings that cannot act in this job."""
    if max_restarts and cluster_env.local_rank() is None:
        return [
            "runtime.max_restarts has no effect: only processes that --workers starts are restarted, under"
            f" {', '.join(cluster_env.MULTI_PROCESS_STRATEGIES)}. Under Slurm, requeue the job."
        ]
    if min_workers and not max_restarts:
        return ["runtime.min_workers has no effect while runtime.max_restarts is 0."]
    if min_workers and strategy == "parameter_server":
        return ["runtime.min_workers has no effect under parameter_server, which goes on while any worker is left."]
    return []
