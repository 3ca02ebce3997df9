#!/bin/bash
#SBATCH -J alone --dependency=singleton -o order.txt --open-mode=append
#: submit job.sbatch 1 >/dev/null; ending "$(submit job.sbatch 2)"
echo "start $1"
sleep 1
echo "end $1"
