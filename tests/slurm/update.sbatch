#!/bin/bash
#SBATCH --hold --time=10
#: id=$(submit job.sbatch); show() { squeue -h -j "$id" -o '%j %l %r'; }
#: scontrol update JobId="$id" TimeLimit=1:00:00 JobName=renamed; show
#: scontrol update job="$id" timelimit=-15; show; scontrol update jobid="$id" TimeLimit+=5; show
#: scontrol update JobId="$id" Bogus=1 &>/dev/null || echo refused; scancel "$id"
true
