#!/bin/bash
#SBATCH --open-mode=append
#: ending "$(submit job.sbatch)"; ending "$(submit --no-requeue -o refused.txt job.sbatch)"
echo "restart ${SLURM_RESTART_COUNT-unset}"
if [ -z "$SLURM_RESTART_COUNT" ]; then
    echo "$SLURM_JOB_ID" >.id
    scontrol requeue "$SLURM_JOB_ID" &>/dev/null || { echo "it cannot be requeued" && exit 3; }
    exec sleep 200
fi
[ "$(cat .id)" = "$SLURM_JOB_ID" ] && echo "the same id"
