#!/bin/bash
#: greet() { echo "a function"; }; export -f greet
#: ODD=$'two\nlines "quoted" $HOME é' MASTER_PORT=1234 PATH=$PATH:/added sbatch -W job.sbatch
echo "$ODD $MASTER_PORT ${PATH##*:}"
greet
export LATER=yes
srun bash -c 'greet; echo "$ODD $LATER"'
