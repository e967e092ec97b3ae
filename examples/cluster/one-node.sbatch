#!/usr/bin/env bash
# sbatch examples/cluster/one-node.sbatch FLAGS, with fsdpqlora on the PATH. It saves and requeues at its time limit.
#SBATCH --job-name=fsdpqlora
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

if [[ $* == *--overwrite* ]]; then
  echo "error: --overwrite would delete the run at every requeue. Remove it." >&2
  exit 2
fi
# The one task starts a rank for each GPU. It runs under srun, since the signal reaches only srun's tasks.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" fsdpqlora train "$@"
status=$?
# 138 is that signal, before there was anything to save.
if ((status == 75 || status == 138)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
