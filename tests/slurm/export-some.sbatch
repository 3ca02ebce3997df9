#!/bin/bash
#: export A=a B=b
#: sbatch -W -o none.txt --export=NONE job.sbatch; sbatch -W -o list.txt --export=A,C=c job.sbatch
#: sbatch -W -o more.txt --export=ALL,B=new job.sbatch
export D=d
show='echo ${A-_} ${B-_} ${C-_} ${D-_}'
/bin/sh -c "$show"
srun /bin/sh -c "$show"
srun --export=ALL,C=step,D=step /bin/sh -c "$show"
