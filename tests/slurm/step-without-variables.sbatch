#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2
for name in $(compgen -e | grep ^SLURM_ | grep -vE 'JOB_ID|CONF'); do unset "$name"; done
srun -n1 --cpu-bind=q --cpus-per-task=1 --nodes=1 sh -c 'echo $SLURM_NTASKS $SLURM_NODELIST' 2>/dev/null
