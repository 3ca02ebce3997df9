#!/bin/bash
#: id=$(submit -o live.txt job.sbatch); await grep early live.txt; squeue -h -j "$id" -o %T; touch .go; ending "$id"
echo early
until [ -e .go ]; do sleep 0.1; done
echo late
