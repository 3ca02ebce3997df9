#!/bin/bash
#SBATCH -N2 --exclusive
echo "$SLURM_CPUS_ON_NODE $SLURM_JOB_CPUS_PER_NODE $SLURM_TASKS_PER_NODE ${SLURM_NTASKS-unset}"
srun hostname | sort | xargs
srun --ntasks-per-node=3 hostname | sort | xargs
sinfo -p work -o '%R %a %l %D %t %T %N %c %C %F'
sinfo -p work -N -h -o '%.4N|%n'
scontrol show nodes "$SLURM_JOB_NODELIST" | grep -oE '(NodeName|NodeHostName|NodeAddr|CPUTot|State|Partitions)=[^ ]*' | xargs
