#!/bin/bash
#SBATCH -N2
#: id=$(submit job.sbatch); ending "$id"
srun sh -c 'touch .up$SLURM_PROCID; sleep 200 && echo survived' 2>/dev/null &
until [ -e .up0 ] && [ -e .up1 ]; do sleep 0.1; done
echo "the script is done"
