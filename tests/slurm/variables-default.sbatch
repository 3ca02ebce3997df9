#!/bin/bash
env | grep -E '^(SLURM_(NTASKS|NPROCS|CPUS_PER_TASK|NNODES|JOB_NUM_NODES|PROCID|LOCALID|NODEID|JOB_NAME|JOB_PARTITION|CLUSTER_NAME|CPUS_ON_NODE|TASKS_PER_NODE|JOB_CPUS_PER_NODE|RESTART_COUNT|ARRAY_.*)|RANK|WORLD_SIZE|MASTER_.*|ENVIRONMENT)=' | sort
[ "$SLURM_JOB_ID" = "$SLURM_JOBID" ] && [ -e "slurm-$SLURM_JOB_ID.out" ] && echo "the id names the file"
[ "$SLURM_JOB_USER" = "$(id -un)" ] && [ "$SLURMD_NODENAME" = "$(hostname)" ] && echo "user and node agree"
[ "$SLURM_SUBMIT_DIR" = "$PWD" ] && [ "$0" != "$PWD/job.sbatch" ] && cmp "$0" job.sbatch && echo "a copy runs here"
