#!/bin/bash
#: held=$(submit --hold job.sbatch held); free=$(submit job.sbatch free)
#: ending "$(submit -d "afterok:$held?afterok:$free" job.sbatch either)"; scancel "$held"
#SBATCH -o order.txt --open-mode=append
echo "$1"
