#!/bin/bash
# sbatch experiments/train.sbatch python experiments/language_model.py --out runs/lm --resume
#
# Preemption and the time limit save the run and put the job back in the queue. scancel saves it and ends the job.
# Each task is a rank: on GPUs, add --gpus-per-node, with as many tasks on each node.
# To also restart ranks that crash or hang, begin the command with `resumable run --`.
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm signals a job's steps, and not always its script, so the training must run under srun.
exec srun "$@"
