#!/bin/bash
#SBATCH -N2
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address=$(srun --nodes=1 --ntasks=1 -w "${nodes[1]}" hostname --ip-address)
srun echo "${nodes[*]} $address"
scontrol show hostname
scontrol show hostnames 'r[1-2]n[09-10],head' | xargs
scontrol show hostlist n1,n2,n3,n9,n10,a,g08,g09
scontrol show hostlistsorted n3,n10,n1,n2
