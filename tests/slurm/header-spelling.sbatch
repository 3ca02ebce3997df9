#!/bin/bash
# A comment, and then a blank line.

#SBATCH --job "two words"   # a prefix, and quotes
#SBATCH --out=first.txt --tasks-per-node 3
#SBATCH -olast$HOME\#1.txt#comment
 #SBATCH --nodes=2
#SBATCH --mail-type=END --mail-user=nobody@example.org --wckey=key --hint=nomultithread
echo "$SLURM_JOB_NAME, $SLURM_NTASKS tasks, $SLURM_NNODES node"
#SBATCH --job-name=late
