#!/bin/bash
#: first=$(submit --hold job.sbatch first 0); second=$(submit -d "afterok:$first" job.sbatch second 1)
#: third=$(submit -d "afternotok:$second" job.sbatch third 1); last=$(submit -d "afterany:$third,after:$first" job.sbatch last 0)
#: has_reason() { [ "$(squeue -h -j "$last" -o %r)" = Dependency ]; }; await has_reason
#: squeue -h -j "$first" -o '%t %R'; scontrol release "$first"; ending "$last"
#SBATCH -o order.txt --open-mode=append
echo "$1"
exit "$2"
