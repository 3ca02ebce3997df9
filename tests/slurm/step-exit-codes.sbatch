#!/bin/bash
#SBATCH -n3 -N1
exec 2>/dev/null
srun sh -c 'exit $((SLURM_PROCID == 1 ? 9 : 2))'; echo "highest $?"
srun -n1 sh -c 'kill -TERM $$'; echo "signal $?"
srun -n1 no-such-program; echo "missing $?"
srun sh -c '[ $SLURM_PROCID != 0 ] || { touch .failed; exit 5; }; until [ -e .failed ]; do sleep 0.1; done; sleep 1; echo ran on'
echo "one failed $?"
