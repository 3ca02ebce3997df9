#!/bin/bash
#SBATCH -N2
exec 2>/dev/null
srun --kill-on-bad-exit=1 sh -c '[ $SLURM_PROCID != 0 ] || exit 5; sleep 200 && echo survived' || echo "ended by the failure"
srun --wait=1 sh -c '[ $SLURM_PROCID != 0 ] || exit 0; sleep 200 && echo survived'
echo "ended by --wait"
