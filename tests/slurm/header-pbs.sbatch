#!/bin/bash
#PBS -N old -o pbs.txt
#PBS -l walltime=00:07:00
echo "$SLURM_JOB_NAME $(squeue -h -j "$SLURM_JOB_ID" -o %l)"
