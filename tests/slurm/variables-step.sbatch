#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2
show='echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $SLURMD_NODENAME step $SLURM_STEP_ID $SLURM_STEP_NODELIST $SLURM_STEP_NUM_NODES $SLURM_STEP_NUM_TASKS of $SLURM_NTASKS $SLURM_NNODES $SLURM_TASKS_PER_NODE in $SLURM_NODELIST $SLURM_JOB_NUM_NODES ${RANK-none}'
srun sh -c "$show" | sort
srun -N1 -n2 -w n1 sh -c "$show" | sort
srun -E -N1 -n1 sh -c "$show"
