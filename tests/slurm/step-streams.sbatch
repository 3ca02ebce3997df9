#!/bin/bash
#SBATCH -N2 --ntasks-per-node=1
echo fed | srun -l cat | sort
echo fed | srun -l --input=1 cat
srun --input none cat <job.sbatch
echo filed >.in && srun -i .in cat
echo "<$(srun -n1 -N1 printf 'no newline')>"
srun -O -n11 -l true </dev/null 2>/dev/null
srun -O -n11 -l echo wide </dev/null 2>/dev/null | sort | sed -n '1p;$p'
srun -n1 -N1 printf '<%s>\n' 'a b' '' '$HOME' --label
