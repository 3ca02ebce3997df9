#!/bin/bash
#SBATCH -n2 -N1
exec 2>/dev/null
for flag in --exact --overlap --exclusive; do
    meet='touch .$0$1; until [ -e .$0$2 ]; do sleep 0.1; done; echo "met under $0"'
    srun -n1 $flag sh -c "$meet" $flag a b &
    srun -n1 $flag sh -c "$meet" $flag b a &
    wait
done
