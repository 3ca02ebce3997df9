#!/bin/bash
#: echo old | tee kept.txt >emptied.txt
#: sbatch -W -o kept.txt --open-mode=append job.sbatch; sbatch -W -o emptied.txt job.sbatch
echo new
