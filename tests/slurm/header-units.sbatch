#!/bin/bash
#: for flags in -t90 -t1:30 -t1:30:00 -t2-12 -t2-12:30 -t0:10 -t0 -tUNLIMITED --mem=100 --mem=2048K --mem=1gb '-N3 -n2'; do
#:     id=$(submit --hold $flags job.sbatch)
#:     echo "$flags: $(squeue -h -j "$id" -o '%l %m %D')"
#:     scancel "$id"
#: done
true
