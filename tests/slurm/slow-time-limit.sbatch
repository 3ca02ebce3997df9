#!/bin/bash
#SBATCH --time=0:01
#: ending "$(submit job.sbatch)" | cut -d' ' -f1
trap 'echo "TERM at the limit"; exit 0' TERM
sleep 200 &
wait
