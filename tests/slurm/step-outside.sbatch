#!/bin/bash
#: echo fed | srun -N2 -l bash job.sbatch | sort
#: srun -n2 sh -c 'exit $((SLURM_PROCID + 2))'; echo "exit $?"
#: srun -o out_%t.txt -n2 -J named sh -c 'echo $SLURM_JOB_NAME $SLURM_PROCID'
echo "$(cat) $SLURM_JOB_NAME $SLURM_NTASKS $SLURMD_NODENAME ${PWD##*/}"
