#!/bin/bash
#SBATCH -n2 -N1
exec 2>/dev/null
srun -n1 sh -c 'touch .first; sleep 2; echo first' &
until [ -e .first ]; do sleep 0.1; done
srun -n1 echo second
wait
