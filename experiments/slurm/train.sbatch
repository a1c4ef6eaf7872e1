#!/bin/bash
# Trains under Horovod, and requeues itself after a lost rank or the time limit.
#
#   sbatch experiments/slurm/train.sbatch RUN --experiment=yolo_custom --recipe=gpu --data=PATH
#
# RUN must be on a file system that every node sees, because a requeued job may get other nodes.
# Change the resources here, or with sbatch's own flags.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

run=${1:?Give the directory of the run, and then the flags of official-ext train.}
shift
export HOROVOD_GLOO_IFACE=${HOROVOD_GLOO_IFACE:-eth0}  # The interface that joins the nodes.

# Some releases of srun do not take --cpus-per-task from sbatch. --wait ends ranks that are left waiting for a lost
# one; --kill-on-bad-exit would kill them at once, and its status would hide theirs.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=60 \
    official-ext train --strategy=horovod --model_dir="$run" "$@"
status=$?

# Status 2 is an error in the config or data. That and divergence would only come again.
if ((status == 0 || status == 2)) || grep -qs '"diverged"' "$run/outcome.json"; then
    exit $status
fi
if ((${SLURM_RESTART_COUNT:-0} < ${MAX_REQUEUES:-10})); then
    echo "The ranks ended with status $status. Requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
