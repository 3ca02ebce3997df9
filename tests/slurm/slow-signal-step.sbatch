#!/bin/bash
#SBATCH --time=2 --signal=USR2@110
#: ending "$(submit job.sbatch)"
trap 'echo "the script was warned"' USR2
srun bash -c 'trap "echo the step was warned; exit 0" USR2; sleep 200 & wait' 2>/dev/null
echo "the script goes on"
