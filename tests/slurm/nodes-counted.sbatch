#!/bin/bash
#: sbatch -W -o ceiling.txt -n4 --ntasks-per-node=2 job.sbatch; sbatch -W -o fewer.txt -N2 -n1 job.sbatch
#: sbatch -W -o each.txt -N2 -c3 job.sbatch; sbatch -W -o over.txt -N1 -n3 --overcommit job.sbatch
echo "$SLURM_NNODES ${SLURM_NTASKS-unset} $SLURM_TASKS_PER_NODE $SLURM_CPUS_ON_NODE: $(srun echo task 2>/dev/null | wc -l)"
