#!/bin/bash
#SBATCH --array=0,2,2,1 -o task_%2a.txt
echo "$SLURM_ARRAY_TASK_COUNT tasks"
exit $((SLURM_ARRAY_TASK_ID == 1 ? 6 : SLURM_ARRAY_TASK_ID))
