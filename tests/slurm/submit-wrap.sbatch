#!/bin/bash
#: sbatch -W -o wrap.txt --wrap 'echo "$SLURM_JOB_NAME"; exit 3'; echo "exit $?"
#: sbatch -W -o stdin.txt <job.sbatch
#: sbatch -W -Q -o quiet.txt job.sbatch
#: sbatch -W --parsable -o /dev/null job.sbatch | tr -s 0-9 '[9*]'
echo "it ran"
