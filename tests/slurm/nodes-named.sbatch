#!/bin/bash
#: sbatch -W -o named.txt -w n1 job.sbatch; sbatch -W -o excluded.txt -x n0 job.sbatch; sbatch -W -o both.txt -w 'n[0-1]' job.sbatch
echo "$SLURM_JOB_NODELIST"
