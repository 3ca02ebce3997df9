#!/bin/bash
#SBATCH -o out-%x-job%j.txt -e err-%x-job%J.txt -J apart -i in.txt
#: echo fed >in.txt; sbatch -W job.sbatch
cat
echo "to stderr" >&2
srun sh -c 'echo step out; echo step err >&2' </dev/null
