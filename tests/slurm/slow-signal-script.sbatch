#!/bin/bash
#SBATCH --time=2 --signal=B:USR1@110
#: ending "$(submit job.sbatch)"
trap 'echo "the script was warned"; exit 0' USR1
sleep 200 &
wait
