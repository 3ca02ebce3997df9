#!/bin/bash
#SBATCH --job-name=hello
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=5
#SBATCH --output=%x-%j.out

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export head
# shellcheck disable=SC2016 # Each task's own shell expands these.
srun --label sh -c 'echo "task $SLURM_PROCID of $SLURM_NTASKS on $SLURMD_NODENAME; the head is $head"'
