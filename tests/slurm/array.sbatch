#!/bin/bash
#SBATCH --array=1-5:2
#: sbatch -W job.sbatch; sort -u .ids | grep -cE '^[0-9]+$'
echo "$SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT: $SLURM_ARRAY_TASK_MIN-$SLURM_ARRAY_TASK_MAX:$SLURM_ARRAY_TASK_STEP"
[ -e "slurm-${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID.out" ] && echo "the array names the file"
squeue -h -j "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" -o '%K %T'
echo "$SLURM_JOB_ID" >>.ids
