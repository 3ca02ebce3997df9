#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2
#: echo old | tee task_0.txt node_n0.txt >joint.txt; sbatch -W job.sbatch
srun -o task_%t.txt sh -c 'echo out $SLURM_PROCID; echo err $SLURM_PROCID >&2'
srun -o node_%N.txt echo line
srun -o joint.txt -e errors.txt sh -c 'echo same; echo bad >&2'
srun -n1 -N1 -o job%J_%s.txt echo named
srun -n1 -N1 -o joint.txt --open-mode=append echo more
