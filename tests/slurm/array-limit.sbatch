#!/bin/bash
#SBATCH --array=0-5%2 -o /dev/null
#: id=$(submit job.sbatch); await test -e .up0 -a -e .up1
#: list() { squeue -h -j "$id" -o '%i %t' "$@" | sed "s/^$id/ID/" | sort | xargs; }
#: is_listed() { [ "$(list -t R)" = "$1" ]; }
#: list; list -r -t PD
#: scancel "${id}_1"; await test -e .up2; await is_listed "ID_0 R ID_2 R"; list
#: scancel "$id"; await is_gone "$id"; ls -A | xargs
touch ".up$SLURM_ARRAY_TASK_ID"
sleep 200
