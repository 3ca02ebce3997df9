#!/bin/bash
#SBATCH -n10
echo "$SLURM_NNODES nodes for $SLURM_NTASKS tasks"
srun true && srun printenv SLURM_PROCID | sort -n | xargs
