#!/bin/bash
# Trains for longer than the time limit: the job saves on SLURM's warning, and goes back into the queue.
#
#   sbatch --nodes=2 --gpus-per-node=4 requeue.sbatch train.py FOLDER
#
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive

# A secret for this run alone, which srun passes on, so that the nodes need no shared home.
FASTAI_DIST_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export FASTAI_DIST_SECRET

srun fastai-dist launch "$@"
code=$?

if [ "$code" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
