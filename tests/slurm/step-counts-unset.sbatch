#!/bin/bash
#SBATCH -N2
for flags in '' -n1 -N1 -n3 --ntasks-per-node=1 --ntasks-per-node=2 '-w n1'; do
    # shellcheck disable=SC2086
    echo "$flags: $(srun $flags -l hostname 2>/dev/null | sort | xargs)"
done
