#!/bin/bash
#: sbatch -W job.sbatch parent
#SBATCH -o %x.txt -J parent
echo "$1 ${HANDED_ON-unset} ${SLURM_JOB_NAME}"
if [ "$1" = parent ]; then
    HANDED_ON=yes sbatch -W -Q -J child "$0" child 2>/dev/null
    echo "the child exited with $?"
else
    srun echo "a step of the child"
    exit 4
fi
