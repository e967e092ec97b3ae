#!/usr/bin/env bash
# sbatch examples/cluster/many-nodes.sbatch FLAGS, with fsdpqlora on the PATH. Request one task per GPU.
#SBATCH --job-name=fsdpqlora
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --mem=128G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

if [[ $* == *--overwrite* ]]; then
  echo "error: --overwrite would delete the run at every requeue. Remove it." >&2
  exit 2
fi
# Weights are sharded within each node, so only the adapters' gradients cross the network.
srun --wait=60 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" fsdpqlora train --sharding_strategy hybrid_full_shard "$@"
status=$?
# 138 is the signal for the time limit, before there was anything to save.
if ((status == 75 || status == 138)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
