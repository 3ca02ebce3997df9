#!/bin/bash
#SBATCH -J header -A header -o header.txt --mem=10
#: SBATCH_JOB_NAME=variable SBATCH_ACCOUNT=variable sbatch -W -J flag --mem=20 job.sbatch one "two three" -N7
echo "$SLURM_JOB_NAME $SLURM_JOB_ACCOUNT $SLURM_MEM_PER_NODE"
printf '<%s>\n' "$@"
