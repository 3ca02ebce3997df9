#!/bin/bash
#: id=$(submit -N3 job.sbatch); squeue -h -j "$id" -o '%T %D'; scancel "$id"; ending "$id"
true
