#!/bin/bash
# A file of requests. Before the time limit it saves, and goes back into the queue.
#
#   sbatch --nodes=4 --cpus-per-task=16 --mem=32G hostfiles/batch.sbatch model.h5 in.jsonl out.jsonl
#
#SBATCH --job-name=spmd-batch
#SBATCH --ntasks-per-node=1
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm 22.05 does not hand this on to srun.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

srun --mpi=pmix python -m spmd.infer --model "$1" --input "$2" --output "$3" "${@:4}"
status=$?

# 138 is an exit on SIGUSR1. After preemption, Slurm requeues the job by itself.
if ((status == 138)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
