#!/bin/bash
#SBATCH -N2
#: id=$(submit job.sbatch); await test -e .up0 -a -e .up1; scancel "$id"; ending "$id" | cut -d' ' -f1
trap 'echo "the script got TERM" >script.txt; wait; exit 0' TERM
srun bash -c 'trap "echo TERM >task_$SLURM_PROCID.txt; exit" TERM; touch .up$SLURM_PROCID; sleep 200 & wait' 2>/dev/null &
wait
