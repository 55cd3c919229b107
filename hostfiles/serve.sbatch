#!/bin/bash
# A server on the first node. The job's output names that node.
#
#   export SPMD_API_KEY=...
#   sbatch --nodes=4 --cpus-per-task=16 --mem=32G hostfiles/serve.sbatch model.h5 --host 0.0.0.0
#   ssh -L 8080:NODE:8080 LOGIN_NODE
#
#SBATCH --job-name=spmd-serve
#SBATCH --ntasks-per-node=1
#SBATCH --time=8:00:00

# On a shared node, loopback is open to other users too.
: "${SPMD_API_KEY:?export a key before sbatch}"

exec spmd-launch --restarts 3 serve --model "$@"
