#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2 -c2
for flags in '' -n1 -n2 -n3 -N1 '-N1 -n1' '-n1 -w n1' --ntasks-per-node=1 '-n2 --ntasks-per-node=1' '-x n0 -N1 -n1' \
    '-r1 -N1 -n1' '-m cyclic' -n5 '-n10 -O' -n9 -N3 '-n4 -c4' '-w n7' --bogus; do
    # shellcheck disable=SC2086
    echo "$flags: $(srun $flags -l hostname 2>/dev/null | sort | xargs)"
done
