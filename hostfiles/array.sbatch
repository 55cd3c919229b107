#!/bin/bash
# A file of requests, dealt among the tasks of an array. Each has a node and a copy of the model.
#
#   sbatch --array=1-8 --cpus-per-task=16 --mem=32G hostfiles/array.sbatch model.h5 in.jsonl out
#   cat out.*.jsonl > results.jsonl
#
# If some tasks do not finish, submit the whole array again: finished parts end at once.
#
#SBATCH --job-name=spmd-array
#SBATCH --ntasks=1
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

exec python -m spmd.infer --model "$1" --input "$2" --output "$3.$SLURM_ARRAY_TASK_ID.jsonl" \
  --part "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" "${@:4}"
