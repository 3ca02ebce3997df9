#!/bin/bash
#SBATCH -J a-long-listed-name --hold -t 1-2:03 -N2 --comment=why
#: id=$(submit job.sbatch); plain() { sed "s/^ *$id /ID /; s/ *$(squeue -h -j "$id" -o %u) / USER /"; }
#: squeue -j "$id" | plain; squeue -l -j "$id" | sed 1d | plain; squeue --start -j "$id" | plain
#: squeue -n a-long-listed-name -u "$(id -un)" -o '%.12P|%5j|%T|%L|%M|%S|%k|%N|%C'; squeue --me -j "$id" -O name:.20,state,timelimit:
#: scontrol show job "$id" | grep -oE '\<(JobName|JobState|Reason|TimeLimit|Partition|NumTasks|Requeue|Command|WorkDir|StdOut)=[^ ]*' | sed "s|$PWD|.|"
#: scancel --name=a-long-listed-name; await is_gone "$id"; squeue -h -j "$id"; echo "just ended $?"
#: squeue -h -t all -j "$id" -o '%t %T'; squeue -h -j 99999; echo "unknown $?"; scancel 99999; echo "cancel unknown $?"
#: scontrol show job 99999 >/dev/null
true
