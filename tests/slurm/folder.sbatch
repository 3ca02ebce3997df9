#!/bin/bash
#SBATCH --chdir=inner
#: mkdir -p inner/deeper; sbatch -W job.sbatch
echo "${PWD##*/} ${SLURM_SUBMIT_DIR##*/}"
srun -D "$PWD/deeper" sh -c 'basename "$(pwd -P)"'
cd deeper && srun touch made-by-a-step
